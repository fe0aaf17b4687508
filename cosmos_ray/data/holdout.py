"""Keep validation rows apart from training rows, by their hashes and in bounded memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from cosmos_ray.data.rows import ENTRY, RowSet


def choose(rows: RowSet, at_most: int) -> np.ndarray:
    """The entries of a tenth of the distinct questions: those with the lowest hashes."""
    lowest = np.empty(0, ENTRY)
    for chunk in rows.entries():
        lowest = distinct(np.concatenate([lowest, chunk]))[: 10 * at_most]
    return lowest[: max(len(lowest) // 10, 1) if len(lowest) > 1 else 0]


def distinct(entries: np.ndarray) -> np.ndarray:
    """The first entry for each question, in the order of their hashes."""
    return entries[np.unique(entries["question"], return_index=True)[1]]


def without(rows: RowSet, held_out: np.ndarray) -> Iterator[np.ndarray]:
    """The repeats of a question leave with it."""
    for chunk in rows.entries():
        yield chunk[~np.isin(chunk["question"], held_out["question"])]


def without_clips(rows: RowSet, held_out: np.ndarray) -> Iterator[np.ndarray]:
    """For pairs, of which several may have a clip in common. Every row is read again."""

    def clips(entries: np.ndarray) -> Iterator[set[str]]:
        for example in rows.read(entries["offset"]):
            yield {clip["identity"] for clip in example.clips}

    held = set().union(*clips(held_out))
    for chunk in rows.entries():
        yield chunk[[held.isdisjoint(own) for own in clips(chunk)]]


def count_seen(validation: Sequence[RowSet], training: RowSet) -> int:
    count = 0
    for asked in (chunk["question"] for rows in validation for chunk in rows.entries()):
        seen = np.zeros(len(asked), bool)
        for chunk in training.entries():
            seen |= np.isin(asked, chunk["question"])
        count += int(seen.sum())
    return count
