"""A process group of its own, over which the trainer's rank 0 broadcasts to every engine.

Whatever could wait for another process happens in the channel's thread. So its owner always
answers the controller, which alone decides that a peer is lost, and closing it never blocks.
"""

import os
import queue
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cosmos_ray.cluster.group import Member
from cosmos_ray.parallel.world import Rendezvous, World, interface_with, keep_to_loopback
from cosmos_ray.processes import environment


@dataclass(frozen=True)
class Invitation:
    rendezvous: Rendezvous
    size: int  # the sender, and then each engine's rank
    backend: str
    timeout_s: float


def prepare_process(member: Member) -> None:
    """Before any process group, since the first one fixes these for the whole process."""
    # After any group's error, torch's monitor would end the process some minutes later.
    os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
    if member.spread:  # a role on one node would keep to loopback
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "^docker,lo")  # NCCL's own choice
        if interface := interface_with(member.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class Channel:
    def __init__(self, world: World, invitation: Invitation) -> None:
        if invitation.rendezvous.file:
            keep_to_loopback()
        self._world, self._store = world, world.meet(invitation.rendezvous)
        self._timeout = timedelta(seconds=invitation.timeout_s)
        self._nccl = self._new_nccl() if invitation.backend == "nccl" else None
        self._jobs: queue.SimpleQueue[tuple[Tensor, Future[None]] | None] = queue.SimpleQueue()
        self._latest: Future[None] = Future()
        threading.Thread(target=self._work, name="channel", daemon=True).start()

    def broadcast(self, flat: Tensor) -> None:
        """Begin to send it from rank 0, or to fill it."""
        self._latest = Future()
        self._jobs.put((flat, self._latest))

    def outcome(self, wait_s: float) -> bool | str:
        """Whether the latest broadcast is done, or why it failed."""
        if not wait([self._latest], wait_s).done:
            return False
        return True if (error := self._latest.exception()) is None else f"{error!s:.300}"

    def close(self) -> None:
        """Gloo's calls end when the lost peer is killed. NCCL's kernels would spin on the card."""
        self._jobs.put(None)
        if self._nccl:
            threading.Thread(target=self._nccl.abort, name="channel-abort", daemon=True).start()

    def _new_nccl(self) -> Any:
        """It connects at its first call."""
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking = 0  # so that `abort` can cut a call short
        options._timeout = self._timeout
        # By default, torch's watchdog ends the process when a peer fails.
        with environment({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}):
            return dist.ProcessGroupNCCL(self._store, self._world.rank, self._world.size, options)

    def _work(self) -> None:
        world, stream = self._world, None
        group: Any = self._nccl
        while job := self._jobs.get():
            flat, done = job
            try:
                if flat.is_cuda and stream is None:
                    torch.cuda.set_stream(stream := torch.cuda.Stream(world.device))
                if group is None:
                    group = dist.ProcessGroupGloo(
                        self._store, world.rank, world.size, self._timeout
                    )
                group.broadcast(flat, 0).wait()
                if stream is not None:
                    stream.synchronize()
                done.set_result(None)
            except Exception as error:  # noqa: BLE001  # `outcome` reports it
                done.set_exception(error)
            del job, flat
