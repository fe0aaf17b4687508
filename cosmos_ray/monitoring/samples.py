"""The few samples that a report shows, picked in one pass."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Sample = dict[str, Any]
MAX_SHOWN = 6  # prompts of each split
MAX_KEPT = 256  # samples of one step


@dataclass(frozen=True)
class Shown:
    held_out: list[list[Sample]]  # a prompt's first and latest answer, or only the latest
    training: list[list[Sample]]


def pick(samples: Iterable[Sample]) -> Shown:
    """By their order in the file and never by reward, so that the choice flatters no run."""
    first: list[Sample] = []
    latest: dict[str, list[Sample]] = {"train": [], "val": []}
    for sample in samples:
        kept = latest.setdefault(sample["split"], [])
        if kept and kept[0]["step"] != sample["step"]:
            if sample["split"] == "val" and not first:
                first = kept.copy()
            kept.clear()
        if len(kept) < MAX_KEPT:
            kept.append(sample)
    held_out = [[*_take_match(first, sample), sample] for sample in latest["val"][:MAX_SHOWN]]
    return Shown(held_out, [[sample] for sample in latest["train"][:MAX_SHOWN]])


def _take_match(earlier: list[Sample], sample: Sample) -> list[Sample]:
    """Equal prompts, as with different pictures, are matched in their order."""
    for index, each in enumerate(earlier):
        if all(each.get(key) == sample.get(key) for key in ("prompt", "reference")):
            return [earlier.pop(index)]
    return []
