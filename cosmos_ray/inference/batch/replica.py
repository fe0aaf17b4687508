"""Ray Data's actor around a worker. Ray restarts it when it dies, and sends the batch again."""

import faulthandler
import os
import pickle
import time
from contextlib import closing
from typing import Any

import ray

from cosmos_ray.config.base import Device
from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.inference.batch.jobs import Failure, Job, Shift
from cosmos_ray.inference.batch.records import Record
from cosmos_ray.plugins import search_in
from cosmos_ray.storage import locate

MAX_ATTEMPTS = 3
SETTLE_S = 10.0  # a network file system may show a new file late
_DIED = "was killed, perhaps for lack of memory, or crashed or got stuck"


class Replica:
    def __init__(self, shift: Shift, device: Device, sharing: int, board: str, probe: str) -> None:
        self._shift, self._placement, self._probe = shift, (device, None, sharing), probe
        self._board = ray.get_actor(board)  # Ray warns of a handle among a restart's arguments
        self._worker: Any = None
        self._id = (context := ray.get_runtime_context()).get_actor_id()
        search_in(shift.folders)
        self._ask("join", self._id, context.get_node_id(), context.current_actor)

    def __call__(self, item: dict[str, Any]) -> dict[str, bool]:
        self.doing("importing libraries")
        try:
            self._run(pickle.loads(item["jobs"]))
        except Fault as fault:
            self._ask("post", f"warning: a replica restarts, as {fault}")
            os._exit(1)
        except Exception as error:  # noqa: BLE001
            failure = Failure.of(error)
            debug = f"\n{failure.stack_trace}" * self._shift.setup.settings.debug
            self._ask("post", (UserError if failure.by_user else RunError)(failure.message + debug))
        faulthandler.cancel_dump_traceback_later()
        self._ask("doing", self._id, None)
        return {"done": True}

    def say(self, text: str) -> None:
        self._ask("post", text)

    def doing(self, activity: str) -> None:
        """A replica that reports nothing for too long prints where it is, and dies."""
        limit = self._shift.setup.settings.cluster.call_timeout_s
        faulthandler.dump_traceback_later(limit, exit=True, file=2)
        self._board.doing.remote(self._id, activity)

    def _run(self, jobs: list[Job]) -> None:
        worker = self._loaded()
        if self._ask("attempt", "\n".join(["batch", *(job.label for job in jobs)])) == 1:
            for outcome in worker.run(jobs):
                self._ask("post", outcome)
            return
        self.say(f"warning: a replica {_DIED}. Its samples are tried again, one by one.")
        for job in jobs:
            attempt = self._ask("attempt", job.label)
            if attempt >= MAX_ATTEMPTS:
                with closing(Record(job)) as record:
                    why = f"On each of {MAX_ATTEMPTS} attempts at this sample, the replica {_DIED}."
                    self._ask("post", record.fail(Failure(why, by_user=False)))
            for outcome in worker.run([job]) if 0 < attempt < MAX_ATTEMPTS else ():
                self._ask("post", outcome)

    def _loaded(self) -> Any:
        if self._worker is None:
            if self._ask("attempt", loading := f"load\n{self._id}") > MAX_ATTEMPTS:
                raise RunError(
                    f"While it loaded the model, a replica {_DIED}, {MAX_ATTEMPTS} times."
                )
            self._require_shared_output()
            from cosmos_ray.inference.batch.worker import Worker
            from cosmos_ray.parallel.world import claim_device

            self._worker = Worker(self._shift, claim_device(*self._placement), self)
            self._ask("forget", loading)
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

    def _ask(self, method: str, *arguments: Any) -> Any:
        return ray.get(getattr(self._board, method).remote(*arguments))
