"""A trainer's side of the weight sync."""

import torch

from cosmos_ray.cluster.group import Member
from cosmos_ray.protocols.batch import Payload
from cosmos_ray.workers.weight_sync import Gatherable, Party, WeightSender


class Publisher(Party):
    def __init__(self, member: Member, dtype: torch.dtype, device: torch.device) -> None:
        self._member, self._dtype, self._device = member, dtype, device
        self._senders: dict[str | None, WeightSender] = {}

    def gatherable(self, weights: str | None) -> Gatherable:
        """One set of trained weights, or else the whole model with any adapter folded in."""
        raise NotImplementedError

    def begin_sync(self, weights: str | None = None) -> int:
        """Returns how many buckets there are."""
        if weights not in self._senders:
            source = self.gatherable(weights)
            self._senders[weights] = WeightSender(source, self._dtype, self._device)
        self._sender = self._senders[weights]
        return len(self._sender)

    def weight_bucket(self, index: int) -> tuple[None, Payload]:
        """On GPUs each rank serves the engine on its card; on CPUs rank 0 serves all."""
        bucket = self._sender.gather(index)
        serves = self._device.type == "cuda" or self._member.rank == 0
        return None, {index: {"bucket": bucket}} if serves else {}
