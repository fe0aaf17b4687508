"""Ray Data's actor around a worker. It tells the driver all that happens, through a queue."""

import faulthandler
import os
import pickle
import time
from typing import Any

import ray
from ray.util.queue import Queue

from cosmos_ray.config.base import Device
from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.inference.jobs import Failure, Shift
from cosmos_ray.plugins import search_in
from cosmos_ray.storage import locate

SETTLE_S = 10.0  # a network file system may show a new file late


class Replica:
    def __init__(self, shift: Shift, device: Device, sharing: int, news: Queue, probe: str) -> None:
        self._shift, self._placement, self._probe = shift, (device, None, sharing), probe
        self._news, self._id = news, ray.get_runtime_context().get_actor_id()
        self._worker: Any = None
        search_in(shift.folders)
        self._tell("joins", ray.get_runtime_context().current_actor)
        if group := shift.layout.ranks > 1 and ray.util.get_current_placement_group():
            self._tell("occupies", group)

    def __call__(self, item: dict[str, Any]) -> dict[str, bool]:
        self.doing("starting")
        try:
            worker, jobs = self._loaded(), pickle.loads(item["jobs"])
            self._tell("holds", [job.label for job in jobs])
            for outcome in worker.run(jobs):
                self._tell("outcome", outcome)
        except Fault as fault:
            self._tell("ends", str(fault))
            os._exit(1)
        except Exception as error:  # noqa: BLE001
            failure = Failure.of(error)
            trace = f"\n{failure.stack_trace}" * self._shift.setup.settings.debug
            self._tell(
                "fatal", (UserError if failure.by_user else RunError)(failure.message + trace)
            )
        faulthandler.cancel_dump_traceback_later()
        self._tell("doing", None)
        return {"done": True}

    def say(self, text: str) -> None:
        self._tell("says", text)

    def doing(self, activity: str) -> None:
        """A replica that reports nothing for too long prints where it is, and dies."""
        limit = self._shift.setup.settings.cluster.call_timeout_s
        faulthandler.dump_traceback_later(limit, exit=True, file=2)
        self._tell("doing", activity)

    def _loaded(self) -> Any:
        if self._worker is None:
            self._require_shared_output()
            from cosmos_ray.inference.batch.worker import Worker
            from cosmos_ray.parallel.world import claim_device

            self._worker = Worker(self._shift, claim_device(*self._placement), self)
        return self._worker

    def _require_shared_output(self) -> None:
        deadline, probe = time.monotonic() + SETTLE_S, locate(self._probe)
        while not probe.is_file():
            if time.monotonic() > deadline:
                raise UserError(
                    f"--output-dir: the node {ray.util.get_node_ip_address()} does not see "
                    f"{probe.parent}. Use an s3:// URL, or a file system that all nodes share."
                )
            time.sleep(0.5)

    def _tell(self, kind: str, what: Any) -> None:
        self._news.put((self._id, kind, what))
