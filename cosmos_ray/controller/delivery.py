"""How a trainer's buckets reach the engines: by handles, or by a broadcast."""

import time
from pathlib import Path
from typing import Any

from cosmos_ray.cluster.group import Group
from cosmos_ray.errors import Fault

POLL_S = 0.5


class Delivery:
    """By CUDA IPC on shared cards, and else through the object store."""

    def __init__(self, engines: Group) -> None:
        self._engines = engines

    def send(self, trainers: Group, weights: str | None, version: int) -> None:
        buckets = trainers.on_all("begin_sync", weights)[0]
        self._engines.on_all("begin_sync")
        for index in range(buckets):
            self._send_bucket(trainers, index)
        self._engines.on_all("end_sync", version)

    def reset(self) -> None:
        """Some engines are new, or the run has ended."""

    def _send_bucket(self, trainers: Group, index: int) -> None:
        produced = trainers.produce_all("weight_bucket", index)
        served = [handle for _, handle in produced if handle.ids]
        handles = [(served[rank % len(served)],) for rank in range(self._engines.size)]
        self._engines.call("load_bucket", handles)


class Broadcast(Delivery):
    """No call waits for a peer. All are asked how far they are, so a lost one holds up no other."""

    def __init__(self, engines: Group, role: str, timeout_s: float) -> None:
        super().__init__(engines)
        self._role, self._timeout_s = role, timeout_s
        self._invitation: Any = None

    def send(self, trainers: Group, weights: str | None, version: int) -> None:
        try:
            if self._invitation is None:
                opening = self._role, self._engines.size, self._timeout_s
                self._invitation = trainers.on_all("open_channel", *opening)[0]
                self._engines.on_all("join_channel", self._role, self._invitation)
            super().send(trainers, weights, version)
        except Fault as fault:
            if fault.role == self._role:  # now, since it may be holding the trainer's card
                trainers.on_all("close_channel", self._role)
            self.reset()
            raise

    def reset(self) -> None:
        if self._invitation and self._invitation.rendezvous.file:
            Path(self._invitation.rendezvous.file).unlink(missing_ok=True)
        self._invitation = None

    def _send_bucket(self, trainers: Group, index: int) -> None:
        shapes, dtype = trainers.on_all("broadcast_bucket", self._role, index)[0]
        self._engines.on_all("expect_bucket", self._role, shapes, dtype)
        deadline = time.monotonic() + self._timeout_s
        while waiting := self._waiting(trainers):
            if time.monotonic() > deadline:
                raise Fault(
                    f"{self._role} rank {', '.join(map(str, waiting))} did not get the weights "
                    f"within cluster.call_timeout_s={self._timeout_s:g}.",
                    self._role,
                    waiting,
                )
        self._engines.on_all("load_arrived")

    def _waiting(self, trainers: Group) -> list[int]:
        outcomes = self._engines.on_all("channel_outcome", self._role, POLL_S)
        if waiting := [rank for rank, outcome in enumerate(outcomes) if outcome is not True]:
            outcomes += trainers.on_all("channel_outcome", self._role, 0)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            self._engines.on_all("close_channel", self._role)  # a dead one is named by this
            raise Fault(f"The broadcast to the {self._role} failed: {errors[0]}.", self._role)
        return waiting
