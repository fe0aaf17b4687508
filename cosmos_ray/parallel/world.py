"""The process group of one role's ranks: NCCL on GPUs, gloo on CPUs."""

import os
import socket
import tempfile
import uuid
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from cosmos_ray.config.base import Device
from cosmos_ray.errors import Fault, UserError

# The controller's deadline comes first, and names the rank.
COLLECTIVE_TIMEOUT = timedelta(hours=24)
CONNECT_TIMEOUT_S = 30


@dataclass(frozen=True)
class Rendezvous:
    file: str | None = None
    host: str | None = None
    port: int | None = None


def claim_device(device: Device, threads: int | None, sharing: int) -> torch.device:
    """Set this process up to compute. Roles take turns, so only `sharing` ranks split the cores."""
    if device == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2**16
        cores = min(cores, psutil.cpu_count(logical=False) or cores)
        torch.set_num_threads(threads or max(cores // sharing, 1))
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            "The cluster has a GPU, but torch cannot use it. Run `cosmos-ray doctor`, or set "
            "cluster.device=cpu."
        )
    torch.set_num_threads(threads or 1)  # waiting threads spin, and slow the one that launches
    # An actor sees only its own card, and Ray Train has chosen one among the node's.
    torch.cuda.set_device(index := torch.cuda.current_device())
    return torch.device("cuda", index)


def backend_for(device: torch.device) -> str:
    """NCCL refuses two ranks on one card, so a check on one card sets the variable to gloo."""
    return os.environ.get("COSMOS_RAY_GPU_BACKEND", "nccl") if device.type == "cuda" else "gloo"


class World:
    def __init__(
        self, rank: int, size: int, device: torch.device, address: str = "127.0.0.1"
    ) -> None:
        self.rank, self.size, self.device, self._address = rank, size, device, address
        self.storage_group: dist.ProcessGroup | None = None
        self._store: dist.Store | None = None

    def host(self, address: str | None) -> Rendezvous:
        """On rank 0: open the meeting point, by file on one node and at `address` otherwise."""
        if address is None:
            return Rendezvous(file=os.path.join(tempfile.gettempdir(), f"ranks-{uuid.uuid4().hex}"))
        # Port 0 binds and chooses in one act, so no other group can take the port in between.
        store = self._store = dist.TCPStore(address, 0, self.size, True, wait_for_workers=False)
        return Rendezvous(host=address, port=store.port)

    def meet(self, rendezvous: Rendezvous) -> dist.Store:
        if self.size == 1:
            self._store = dist.HashStore()
        elif rendezvous.file is not None:
            self._store = dist.FileStore(rendezvous.file, self.size)
        elif self._store is None:
            assert rendezvous.host is not None and rendezvous.port is not None
            self._store = _connect(rendezvous.host, rendezvous.port, self.size)
        return self._store

    def join(self, rendezvous: Rendezvous) -> None:
        if self.size == 1 or rendezvous.file is not None:
            keep_to_loopback()
        elif interface := interface_with(self._address):
            # Gloo would go by the host's name, which other nodes may be unable to reach.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if not dist.is_initialized():  # in-process roles of one rank share a group
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if backend_for(self.device) == "nccl" else "gloo",
                store=self.meet(rendezvous),
                rank=self.rank,
                world_size=self.size,
                timeout=COLLECTIVE_TIMEOUT,
            )
        # Saving runs beside training, so its collectives need a group of their own.
        self.storage_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


def _connect(host: str, port: int, size: int) -> dist.Store:
    """The host listens already, so only the network can be in the way."""
    try:
        socket.create_connection((host, port), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise Fault(
            f"A rank cannot reach its group's first rank at {host}:{port} ({error}). The nodes "
            "must reach each other on all ports, at the addresses that Ray has for them."
        ) from None
    return dist.TCPStore(host, port, size)


def keep_to_loopback() -> None:
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface_with("127.0.0.1"))


def interface_with(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), "")
