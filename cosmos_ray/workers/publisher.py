"""A trainer's side of the weight sync."""

import torch

from cosmos_ray.cluster.group import Member
from cosmos_ray.parallel.world import World, backend_for
from cosmos_ray.protocols.batch import Payload
from cosmos_ray.workers.channel import Channel, Invitation
from cosmos_ray.workers.weight_sync import Gatherable, Party, Shapes, WeightSender


class Publisher(Party):
    def __init__(self, member: Member, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(member, device)
        self._dtype = dtype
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
        return None, {index: {"bucket": bucket.portable()}} if serves else {}

    def open_channel(self, name: str, engines: int, timeout_s: float) -> Invitation | None:
        self.close_channel(name)
        if self._member.rank > 0:
            return None
        world = World(0, engines + 1, self._device)
        rendezvous = world.host(self._member.address if self._member.spread else None)
        # The controller's deadline comes first, and names the rank.
        invitation = Invitation(rendezvous, world.size, backend_for(self._device), 3 * timeout_s)
        self._channels[name] = Channel(world, invitation)
        return invitation

    def broadcast_bucket(self, name: str, index: int) -> tuple[Shapes, torch.dtype]:
        """Rank 0 only begins to send it. The buffer is free again once every engine has it."""
        bucket = self._sender.gather(index)
        if self._member.rank == 0:
            self._channels[name].broadcast(bucket.data)
        return bucket.shapes, bucket.dtype
