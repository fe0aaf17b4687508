"""What a sampling engine does."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from cosmos_ray.config.sampling import Sampling
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.protocols.tokens import Media

_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512, 768, 1024)
_WORKSPACE_BYTES = 3 * 2**30  # activations, logits and CUDA graphs


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    sampling: Sampling
    seed: int
    media: Media | None = None


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with the stop token, if it came
    logprobs: list[float]  # under the distribution that was really sampled


class Engine(Protocol):
    """Starts without weights. Each sync is `begin_sync`, `load` for each bucket, `end_sync`."""

    def generate(self, requests: Sequence[Request], stop_ids: Set[int]) -> list[Completion]: ...

    def sleep(self) -> None:
        """Free the card for the trainer, until the next sync."""

    def begin_sync(self) -> None: ...

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...

    def end_sync(self) -> None: ...


class StreamingEngine(Engine, Protocol):
    def add(self, key: str, request: Request, stop_ids: Set[int]) -> None:
        """Start on a request beside the others. It goes on by `step`."""

    def step(self) -> dict[str, list[int]]:
        """The next tokens, by key. A request ends with a stop token or at `max_tokens`."""

    def abort(self, key: str) -> None:
        """Forget a request, finished or not."""


class KeepsWeights:
    """The sync of an engine whose weights stay on its device. `loaders` set them, by name."""

    def __init__(self, loaders: Mapping[str, Callable[[Tensor], object]], device: torch.device):
        self._loaders, self._missing, self._device = loaders, set(loaders), device

    def sleep(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def begin_sync(self) -> None:
        self._missing = set(self._loaders)

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            self._loaders[name](tensor)
            self._missing.discard(name)
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # the trainer reuses the bucket as soon as this returns

    def end_sync(self) -> None:
        require_complete(self._missing)


def require_complete(missing: Set[str]) -> None:
    if missing:
        raise RunError(
            f"The weight sync left {len(missing)} of the engine's tensors unset, "
            f"such as {min(missing)}."
        )


def graph_sizes(sequences: int) -> list[int]:
    """The batches to record CUDA graphs for. The last is the most that runs at once."""
    return list(_GRAPH_SIZES[: sum(size < sequences for size in _GRAPH_SIZES) + 1])


def cache_bytes(library: Any, dtype: torch.dtype, ways: int, utilization: float, key: str) -> int:
    """Worked out, not profiled: the trainer is filling the same card while an engine starts."""
    weights = sum(p.numel() for p in library.parameters()) * dtype.itemsize // ways
    share = int(torch.cuda.get_device_properties(0).total_memory * utilization)
    if share <= weights + _WORKSPACE_BYTES:
        raise UserError(
            f"The engine gets {share / 2**30:.1f} GiB of the card, but its weights and workspace "
            f"take {(weights + _WORKSPACE_BYTES) / 2**30:.1f}. Raise {key}."
        )
    return share - weights - _WORKSPACE_BYTES
