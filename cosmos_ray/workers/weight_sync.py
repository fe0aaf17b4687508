"""Weights travel to engines in buckets: by CUDA IPC on a shared card, else by the object store."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor

from cosmos_ray.budget import runs_within
from cosmos_ray.models.tuning import Tuning, plain_name
from cosmos_ray.parallel.sharding import weights_of, whole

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


class WeightSender:
    """Gathers whole tensors one bucket at a time, always into the same buffer."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        finish: Callable[[str, Tensor], Tensor] = lambda name, weight: weight,
    ) -> None:
        self._weights, self._dtype, self._device, self._finish = weights, dtype, device, finish
        sizes = {name: tensor.numel() * dtype.itemsize for name, tensor in weights.items()}
        self._buckets = list(runs_within(BUCKET_BYTES, sizes, sizes.__getitem__))
        self._sizes = [sum(sizes[name] for name in bucket) for bucket in self._buckets]
        self._buffer = torch.empty(max(self._sizes), dtype=torch.uint8, device=device)

    @classmethod
    def merging(
        cls, library: nn.Module, tuning: Tuning, dtype: torch.dtype, device: torch.device
    ) -> Self:
        """For engines that know no adapter: all the base model's tensors, with it folded in."""
        live = weights_of(library)
        weights = {plain_name(name): t for name, t in live.items() if not tuning.is_added(name)}
        return cls(weights, dtype, device, partial(tuning.merged, own=lambda n: whole(live[n])))

    def __len__(self) -> int:
        return len(self._buckets)

    @torch.no_grad()
    def gather(self, index: int) -> Bucket:
        """A collective: every rank must ask for the same bucket."""
        shapes = {name: tuple(self._weights[name].shape) for name in self._buckets[index]}
        flat = self._buffer[: self._sizes[index]]
        for name, view in _views(flat.view(self._dtype), shapes):
            view.copy_(self._finish(name, whole(self._weights[name].to(self._dtype))))
        if self._device.type == "cpu":
            return Bucket(shapes, self._dtype, flat.numpy())
        torch.cuda.synchronize()
        return Bucket(shapes, self._dtype, reduce_tensor(flat))


def _views(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
    pieces = flat.split([torch.Size(shape).numel() for shape in shapes.values()])
    for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
        yield name, piece.view(shape)
