"""Further sets of a rank's trained weights: an EMA, a lagged policy, the starting ones."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from cosmos_ray.parallel.sharding import local
from cosmos_ray.protocols.roles import LIVE


class Copies:
    """Each starts equal to the live weights, and is sharded as they are."""

    def __init__(self, live: Mapping[str, Tensor], names: Sequence[str]) -> None:
        self._sets = {name: {k: t.detach().clone() for k, t in live.items()} for name in names}
        self._sets[LIVE] = dict(live)

    def __getitem__(self, name: str) -> dict[str, Tensor]:
        return self._sets[name]

    @torch.no_grad()
    def blend(self, into: str, decay: float) -> None:
        for copy, live in self._pairs(into):
            copy.lerp_(live, 1 - decay) if decay else copy.copy_(live)

    @contextmanager
    def in_use(self, name: str) -> Iterator[None]:
        """The model computes with that set. FSDP must hold no gathered weights at either end."""
        self._exchange(name)
        try:
            yield
        finally:
            self._exchange(name)

    @torch.no_grad()
    def _exchange(self, name: str) -> None:
        for copy, live in self._pairs(name) if name != LIVE else ():
            aside = live.clone()
            live.copy_(copy)
            copy.copy_(aside)

    def _pairs(self, name: str) -> list[tuple[Tensor, Tensor]]:
        return [(local(copy), local(self[LIVE][key])) for key, copy in self[name].items()]
