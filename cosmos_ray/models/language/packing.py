"""Lay rows end to end, storing once every prefix that they have in common.

Sorted rows form a prefix tree. Each row adds one segment, the tokens in which it departs from the
row before. A segment's queries attend to the whole of its row's path through the pack.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cosmos_ray.protocols.tokens import Ids, common_prefix


@dataclass(frozen=True)
class Pack:
    tokens: Ids
    positions: Ids
    key_index: Ids  # the segments' paths, end to end
    query_lengths: list[int]
    key_lengths: list[int]
    paths: list[Ids]  # for each sequence, as given: where its tokens are in the pack

    def padded(self, multiple: int) -> "Pack":
        """With one more segment, which belongs to no sequence."""
        if not (added := -len(self.tokens) % multiple):
            return self
        return Pack(
            np.pad(self.tokens, (0, added)),
            np.pad(self.positions, (0, added)),
            np.concatenate([self.key_index, len(self.tokens) + np.arange(added)]),
            [*self.query_lengths, added],
            [*self.key_lengths, added],
            self.paths,
        )


def pack(sequences: Sequence[Ids], share_prefixes: bool = True) -> Pack:
    order = list(range(len(sequences)))
    if share_prefixes:
        order.sort(key=lambda row: sequences[row].astype(">u4").tobytes())
    paths: dict[int, Ids] = {}
    tokens, positions, keys = [], [], []
    previous = path = np.zeros(0, np.int64)
    size = 0
    for row in order:
        sequence = sequences[row]
        common = common_prefix(previous, sequence) if share_prefixes else 0
        added = len(sequence) - common
        path = paths[row] = np.concatenate([path[:common], np.arange(size, size + added)])
        if added:
            tokens.append(sequence[common:])
            positions.append(np.arange(common, len(sequence)))
            keys.append(path)
        previous, size = sequence, size + added
    return Pack(
        tokens=np.concatenate(tokens),
        positions=np.concatenate(positions),
        key_index=np.concatenate(keys),
        query_lengths=[len(segment) for segment in tokens],
        key_lengths=[len(segment) for segment in keys],
        paths=[paths[row] for row in range(len(sequences))],
    )
