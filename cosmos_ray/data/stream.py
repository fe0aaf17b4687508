"""The training rows of each step. Their order follows from the seed and the epoch alone."""

import logging
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cosmos_ray.cluster.layout import DATA_CPUS
from cosmos_ray.data.rows import RowSet
from cosmos_ray.protocols.batch import Batch
from cosmos_ray.protocols.seeds import seed_for

ROWS_PER_TASK = 4096


@dataclass(frozen=True)
class Stream:
    """An endless sequence of epochs. A row's id is its position in that sequence."""

    rows: RowSet
    seed: int
    shuffle: bool
    rows_per_step: int

    def indices(self, start: int, count: int) -> list[int]:
        size = len(self.rows)
        epochs = range(start // size, (start + count - 1) // size + 1)
        order = np.concatenate([self._order(epoch) for epoch in epochs])
        return order[start % size :][:count].tolist()

    def spare(self, count: int, seed: int) -> Batch:
        size = len(self.rows)
        indices = np.random.default_rng(seed).choice(size, count, replace=count > size)
        return self.rows.batch(indices.tolist(), [seed_for(seed, n) for n in range(count)])

    def read(self, start: int, steps: int) -> Iterator[Batch]:
        """In this process."""
        size = self.rows_per_step
        for first, count in self._tasks(start, steps):
            indices = self.indices(first, count * size)
            for at in range(0, len(indices), size):
                yield self.rows.batch(indices[at : at + size], range(first + at, first + at + size))

    def prefetch(self, start: int, steps: int) -> Iterator[Batch]:
        """The same batches, loaded ahead of their steps by Ray Data."""
        import ray.data

        if not (tasks := self._tasks(start, steps)):
            return
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        items = [{"start": first, "steps": count} for first, count in tasks]
        dataset = ray.data.from_items(items, override_num_blocks=len(items))
        dataset.context.enable_progress_bars = False
        dataset.context.execution_options.preserve_order = True
        loaded = dataset.flat_map(
            self._load, num_cpus=DATA_CPUS, compute=ray.data.TaskPoolStrategy(size=1)
        )
        for row in loaded.iter_rows():
            yield pickle.loads(row["batch"])

    def _load(self, task: dict[str, Any]) -> Iterator[dict[str, bytes]]:
        for batch in self.read(int(task["start"]), int(task["steps"])):
            yield {"batch": pickle.dumps(batch)}

    def _tasks(self, start: int, steps: int) -> list[tuple[int, int]]:
        most = max(ROWS_PER_TASK // self.rows_per_step, 1)
        return [
            (start + done * self.rows_per_step, min(most, steps - done))
            for done in range(0, steps, most)
        ]

    def _order(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(len(self.rows))
        return np.random.default_rng(seed_for(self.seed, "order", epoch)).permutation(
            len(self.rows)
        )
