"""What a sampling engine does."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from cosmos_ray.config.sampling import Sampling
from cosmos_ray.errors import RunError
from cosmos_ray.protocols.tokens import Media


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

    def add(self, key: str, request: Request, stop_ids: Set[int]) -> None:
        """Start on a request beside the others. It goes on by `step`."""

    def step(self) -> dict[str, list[int]]:
        """The next tokens, by key. A request ends with a stop token or at `max_tokens`."""

    def abort(self, key: str) -> None:
        """Forget a request, finished or not."""

    def sleep(self) -> None:
        """Free the card for the trainer, until the next sync."""

    def begin_sync(self) -> None: ...

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...

    def end_sync(self) -> None: ...


def require_complete(missing: Set[str]) -> None:
    if missing:
        raise RunError(
            f"The weight sync left {len(missing)} of the engine's tensors unset, "
            f"such as {min(missing)}."
        )
