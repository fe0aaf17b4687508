"""An engine that reads the frozen weights itself, and is sent the trained ones."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cosmos_ray.cluster.group import Member
from cosmos_ray.engines.base import require_complete
from cosmos_ray.models import build_model
from cosmos_ray.models.fp8 import assign
from cosmos_ray.models.source import model_folder
from cosmos_ray.models.tuning import Tuning
from cosmos_ray.parallel.sharding import freeze_as, load_shards
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.workers.receiver import Receiver


class Follower(Receiver):
    def __init__(
        self, member: Member, source: TrainerSpec, device: torch.device, home: torch.device
    ) -> None:
        """It computes on `device`. Its weights start out on `home`, an adapter's unmerged."""
        super().__init__(member, device)
        self.model = build_model(model_folder(source.model), source)
        tuning, self.library = Tuning(self.model, source), self.model.library
        dtype = getattr(torch, source.settings.precision(device.type))  # type: ignore[arg-type]
        freeze_as(self.library, dtype)
        load_shards(self.library, home, tuning.initial)
        self._trained, self._missing = set(tuning.rates), set(tuning.rates)
        self._version = 0

    def begin_sync(self) -> None:
        self._missing = set(self._trained)

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            assign(self.library, name, tensor)
            self._missing.remove(name)
        if self._device.type == "cuda":  # the trainer is about to refill the bucket
            torch.cuda.synchronize()

    def end_sync(self, version: int) -> None:
        require_complete(self._missing)
        self._version = version

    def close(self) -> None:
        self.begin_sync()
