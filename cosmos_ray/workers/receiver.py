"""An engine's side of the weight sync."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from cosmos_ray.cluster.group import Member
from cosmos_ray.parallel.world import World
from cosmos_ray.protocols.batch import Handle
from cosmos_ray.workers.channel import Channel, Invitation
from cosmos_ray.workers.weight_sync import Bucket, Party, Shapes


class Receiver(Party):
    def __init__(self, member: Member, device: torch.device) -> None:
        super().__init__(member, device)
        self._expected: Bucket | None = None

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The tensors are valid only until it returns."""
        raise NotImplementedError

    def load_bucket(self, handle: Handle) -> None:
        (fields,) = handle.get().values()
        self.load(fields["bucket"].tensors())

    def join_channel(self, name: str, invitation: Invitation) -> None:
        self.close_channel(name)
        world = World(self._member.rank + 1, invitation.size, self._device)
        self._channels[name] = Channel(world, invitation)

    def expect_bucket(self, name: str, shapes: Shapes, dtype: torch.dtype) -> None:
        # A new buffer each time, since an abandoned broadcast might still write into its own.
        size = sum(map(math.prod, shapes.values())) * dtype.itemsize
        flat = torch.empty(size, dtype=torch.uint8, device=self._device)
        if flat.is_cuda:  # its memory may have just been another tensor's
            torch.cuda.current_stream().synchronize()
        self._expected = Bucket(shapes, dtype, flat)
        self._channels[name].broadcast(flat)

    def load_arrived(self) -> None:
        bucket, self._expected = self._expected, None
        assert bucket is not None
        self.load(bucket.tensors())
