"""Weights travel to engines in buckets: by CUDA IPC, the object store or a broadcast."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from cosmos_ray.budget import runs_within
from cosmos_ray.cluster.group import Member
from cosmos_ray.workers.channel import Channel, prepare_process

BUCKET_BYTES = 2**30
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Bucket:
    shapes: Shapes
    dtype: torch.dtype
    data: Any  # the bytes as a tensor or an array, or how to map the trainer's buffer on the card

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        if isinstance(self.data, Tensor):
            flat = self.data
        elif isinstance(self.data, tuple):
            rebuild, arguments = self.data
            flat = rebuild(*arguments)
        else:
            with warnings.catch_warnings(action="ignore"):  # it is read-only, and only read
                flat = torch.from_numpy(self.data)
        return _views(flat.view(self.dtype), self.shapes)

    def portable(self) -> "Bucket":
        """From a tensor to a form that another process can read."""
        data = reduce_tensor(self.data) if self.data.is_cuda else self.data.numpy()
        return Bucket(self.shapes, self.dtype, data)


@dataclass(frozen=True)
class Gatherable:
    shapes: Shapes
    whole: Callable[[str], Tensor]  # by name; a collective of all the trainer's ranks


class Party:
    """A worker at either end of the sync."""

    def __init__(self, member: Member, device: torch.device) -> None:
        self._member, self._device = member, device
        self._channels: dict[str, Channel] = {}  # by the name of the engines' role
        self._all_threads = torch.get_num_threads()
        prepare_process(member)

    def channel_outcome(self, name: str, wait_s: float) -> bool | str:
        return name not in self._channels or self._channels[name].outcome(wait_s)

    def close_channel(self, name: str) -> None:
        if name in self._channels:
            self._channels.pop(name).close()

    def halve_threads(self) -> None:
        """Leave half of the cores to the other end, which computes at the same time."""
        torch.set_num_threads(max(self._all_threads // 2, 1))


class WeightSender:
    """Gathers whole tensors one bucket at a time, always into the same buffer."""

    def __init__(self, weights: Gatherable, dtype: torch.dtype, device: torch.device) -> None:
        self._weights, self._dtype = weights, dtype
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
        if flat.is_cuda:
            torch.cuda.synchronize()
        return Bucket(shapes, self._dtype, flat)


def _views(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
    pieces = flat.split([torch.Size(shape).numel() for shape in shapes.values()])
    for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
        yield name, piece.view(shape)
