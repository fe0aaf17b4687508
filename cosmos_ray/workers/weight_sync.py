"""Weights travel to engines in buckets: by CUDA IPC on a shared card, else by the object store."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from cosmos_ray.budget import runs_within

BUCKET_BYTES = 2**30


@dataclass(frozen=True)
class Bucket:
    shapes: dict[str, tuple[int, ...]]
    dtype: torch.dtype
    data: Any  # the bytes as an array, or how to map the trainer's buffer on the card

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        if isinstance(self.data, tuple):
            rebuild, arguments = self.data
            flat = rebuild(*arguments)
        else:
            with warnings.catch_warnings(action="ignore"):  # it is read-only, and only read
                flat = torch.from_numpy(self.data)
        return _views(flat.view(self.dtype), self.shapes)


@dataclass(frozen=True)
class Gatherable:
    shapes: dict[str, tuple[int, ...]]
    whole: Callable[[str], Tensor]  # by name; a collective of all the trainer's ranks


class Party:
    """A worker at either end of the sync."""

    def halve_threads(self) -> None:
        """Leave half of the cores to the other end, which computes at the same time."""
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))


class WeightSender:
    """Gathers whole tensors one bucket at a time, always into the same buffer."""

    def __init__(self, weights: Gatherable, dtype: torch.dtype, device: torch.device) -> None:
        self._weights, self._dtype, self._device = weights, dtype, device
        sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in weights.shapes.items()}
        self._buckets = list(runs_within(BUCKET_BYTES, sizes, sizes.__getitem__))
        self._sizes = [sum(sizes[name] for name in bucket) for bucket in self._buckets]
        self._buffer = torch.empty(max(self._sizes), dtype=torch.uint8, device=device)

    def __len__(self) -> int:
        return len(self._buckets)

    @torch.no_grad()
    def gather(self, index: int) -> Bucket:
        """A collective: every rank must ask for the same bucket."""
        shapes = {name: self._weights.shapes[name] for name in self._buckets[index]}
        flat = self._buffer[: self._sizes[index]]
        for name, view in _views(flat.view(self._dtype), shapes):
            view.copy_(self._weights.whole(name))
        if self._device.type == "cpu":
            return Bucket(shapes, self._dtype, flat.numpy())
        torch.cuda.synchronize()
        return Bucket(shapes, self._dtype, reduce_tensor(flat))


def _views(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
    pieces = flat.split([torch.Size(shape).numel() for shape in shapes.values()])
    for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
        yield name, piece.view(shape)
