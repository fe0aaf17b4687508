"""A simulator's cases as a run's rows."""

from collections.abc import Sequence
from pathlib import Path

from cosmos_ray.data.dataset import Dataset
from cosmos_ray.data.examples import Checked
from cosmos_ray.data.rows import RowSet, append_rows
from cosmos_ray.protocols.batch import Batch, Example, Inline, Row
from cosmos_ray.protocols.simulator import Case


class CaseEncoder:
    def __init__(self, precision: str = "") -> None:
        """No model reads a case."""

    def fits(self, example: Example) -> bool:
        return True

    def encode(self, example: Example, key: int) -> Batch:
        return Batch((Row(key, key),), (Inline({key: {"case": Case(**example.columns)}}),))


def dataset_of(
    training: Sequence[Case], held_out: Sequence[Case], shuffle: bool, spool: Path
) -> Dataset:
    def written(cases: Sequence[Case], index: str) -> tuple[RowSet, str]:
        rows = (Checked(Example("", vars(c), None, str(c)), 0, f"{c};".encode()) for c in cases)
        return append_rows(rows, spool / "rows.jsonl", index)

    spool.mkdir(exist_ok=True)
    (rows, content), (checks, yardstick) = (
        written(training, "0.index"),
        written(held_out, "1.index"),
    )
    identity = {"data.tasks or data.starts": content, "data.shuffle": shuffle}
    return Dataset(rows, checks or None, yardstick, identity, shuffle, (len(rows),), (1.0,))
