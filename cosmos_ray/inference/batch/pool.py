"""Batches through Ray Data, over a pool of replicas.

Ray Data replaces a replica that dies, and drops its batch, which waits for the next round. Its own
retries would try a fatal sample for ever, and wait for ever for a node that has gone.
"""

import logging
import math
import pickle
import threading
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import ray
import ray.data
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.queue import Queue
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cosmos_ray.cluster.actors import cause_of_death
from cosmos_ray.cluster.placement import can_grow, choose_device, live_nodes
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.inference.batch.replica import Replica
from cosmos_ray.inference.batch.roster import MAX_DEATHS, Roster
from cosmos_ray.inference.jobs import Job, Outcome, Setup, Shift
from cosmos_ray.inference.layout import Layout, generator_layout, gpus_for_each, reasoner_layout
from cosmos_ray.progress import Progress
from cosmos_ray.storage import locate, write_atomically
from cosmos_ray.storage.s3_client import PATIENCE

POLL_S = 0.2
ROUND_BATCHES = 4096  # Ray Data holds them all in the object store


def with_device(setup: Setup, progress: Progress) -> Setup:
    """Chosen once, so that a run that loses its GPUs waits for others."""
    device = choose_device(setup.settings.cluster, progress, "--device cuda")
    cluster = setup.settings.cluster.model_copy(update={"device": device})
    return replace(setup, settings=setup.settings.model_copy(update={"cluster": cluster}))


def run_on_pool(
    shift: Shift, batches: Sequence[list[Job]], progress: Progress
) -> Iterator[Outcome]:
    """Each job's outcome, as it comes."""
    settings, roster, fruitless = shift.setup.settings, Roster(batches, progress), 0
    shift = replace(shift, layout=_layout_here(shift, len(batches)))
    probe = locate(settings.output_dir) / f".probe-{uuid.uuid4().hex}"
    write_atomically(probe, "")
    try:
        while before := len(roster.left):
            with closing(_Round(shift, roster, progress)) as current:
                current.start(str(probe))
                yield from current.outcomes()
            fruitless = fruitless + 1 if len(roster.left) == before else 0
            if fruitless > settings.cluster.max_restarts + MAX_DEATHS:
                raise RunError(f"The pool of replicas keeps failing. {current.trouble}")
    finally:
        probe.unlink(missing_ok=True)


def _offers(resource: str) -> list[int]:
    return [int(node["Resources"].get(resource, 0)) for node in live_nodes().values()]


def _layout_here(shift: Shift, batches: int) -> Layout:
    """CPUs share their memory and all their cores anyway, so there only the sizes add ranks."""
    settings, device = shift.setup.settings, shift.setup.settings.cluster.device
    if shift.tower == "reasoner":
        return reasoner_layout(settings, device)
    idle = int(ray.available_resources().get("GPU", 0))
    gpus = gpus_for_each(settings, batches, _offers("GPU"), idle) if device == "cuda" else 1
    return generator_layout(settings, shift.setup.card, gpus)


class _Round:
    def __init__(self, shift: Shift, roster: Roster, progress: Progress) -> None:
        self._shift, self._roster, self._progress = shift, roster, progress
        self._cluster, self.trouble = shift.setup.settings.cluster, ""
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._news = Queue(actor_options={"num_cpus": 0, "label_selector": here})
        self._replicas: dict[str, tuple[Any, Any]] = {}  # each one's handle, and a call to it
        self._causes: dict[str, str] = {}  # of the replicas that ended themselves
        self._groups: list[Any] = []  # one placement group for each replica of several ranks
        self._group_of: dict[str, Any] = {}
        self._closed = False
        self._feeder = threading.Thread(target=self._feed, daemon=True)

    def start(self, probe: str) -> None:
        device, batches = self._cluster.device, self._roster.waiting()[:ROUND_BATCHES]
        self._resource = "GPU" if device == "cuda" else "CPU"
        offers, ranks = _offers(self._resource), self._shift.layout.ranks
        nodes, asked = sum(map(bool, offers)), self._shift.setup.settings.dp_replicate_size
        if not can_grow() and sum(offers) < max(asked, 1) * ranks:
            flags = " ".join(self._sizes()) if nodes else f"--device {device}"
            raise UserError(
                f"{flags}: that takes {max(asked, 1) * ranks} {self._resource}, and this machine "
                f"has {sum(offers)} for Ray."
            )
        room = sum(offers) // ranks if device == "cuda" else min(nodes, sum(offers) // ranks)
        size = min(asked or max(room, 1), len(batches))
        kind = self._shift.layout if self._shift.tower == "generator" else f"{ranks} ranks"
        self._progress.say(
            f"{self._shift.tower}: {size} replica{'s' * (size > 1)} on {device}"
            + f", of {kind}" * (ranks > 1)
        )
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "`ray_remote_args(_fn)?` is deprecated")
        items = [{"jobs": pickle.dumps(batch)} for batch in batches]
        dataset = ray.data.from_items(items, override_num_blocks=len(items))
        dataset.context.enable_progress_bars, dataset.context.max_errored_blocks = False, -1
        if ranks > 1:  # they would call `_reserve` too, only to look at what it returns
            dataset.context.issue_detectors_config.detectors = []
        sharing = math.ceil(size * ranks / max(nodes, 1))
        variables = {PATIENCE: str(self._cluster.storage_timeout_s), "TQDM_DISABLE": "1"}
        self._dataset = dataset.map(
            Replica,
            fn_constructor_args=(self._shift, device, sharing, self._news, probe),
            compute=ray.data.ActorPoolStrategy(size=size, max_tasks_in_flight_per_actor=1),
            max_restarts=0,
            ray_remote_args_fn=self._reserve if ranks > 1 else None,
            runtime_env={"env_vars": variables},
            **{f"num_{self._resource.lower()}s": 1},
        )
        self._roster.doing("", None)
        self._feeder.start()

    def outcomes(self) -> Iterator[Outcome]:
        roster, feeding = self._roster, True
        while roster.left and (feeding or (roster.activities and self._replicas)):
            time.sleep(POLL_S)
            feeding, deaths = self._feeder.is_alive(), dict(self._deaths())
            yield from self._read_news()  # first, as the dead may have finished some samples
            for replica, cause in deaths.items():
                if group := self._group_of.pop(replica, None):
                    remove_placement_group(group)  # its successor waits for the room
                yield from roster.died(replica, self._causes.pop(replica, cause))
            self._check_silence(time.monotonic() - roster.heard_at)

    def close(self) -> None:
        self._closed = True
        self._news.shutdown(force=True)  # a replica that starts now fails, and ends Ray Data's run
        for replica, (handle, _) in self._replicas.items():
            self._roster.activities.pop(replica, None)
            if self._feeder.is_alive() and self._roster.left:
                ray.kill(handle)
        if self._feeder.is_alive():
            self._feeder.join(5)
        for handle, _ in self._replicas.values():
            ray.kill(handle)
        for group in self._groups:
            remove_placement_group(group)

    def _sizes(self) -> list[str]:
        settings = self._shift.setup.settings
        ways, replicas = settings.tensor_parallel_size, settings.dp_replicate_size
        split = [f"--tensor-parallel-size {ways}"] * (ways > 1)
        flags = settings.spread_by if self._shift.tower == "generator" else split
        return flags + [f"--dp-replicate-size {replicas}"] * (replicas > 1)

    def _reserve(self) -> dict[str, Any]:
        """All of a new replica's places or none, so that two never wait for each other's."""
        if self._closed:
            return {}
        # Ray Data gives its actor a CPU, also beside a GPU.
        bundles = [{"CPU": 1.0, self._resource: 1.0}]
        bundles += [{self._resource: 1.0}] * (self._shift.layout.ranks - 1)
        self._groups.append(group := placement_group(bundles, strategy="PACK"))
        return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0)}

    def _read_news(self) -> Iterator[Outcome]:
        for replica, kind, what in self._news.get_nowait_batch(self._news.size()):
            if kind == "fatal":
                raise what
            if kind == "joins":
                self._replicas[replica] = what, what.__ray_ready__.remote()
            elif kind == "occupies":
                self._group_of[replica] = what
            elif kind == "ends":
                self._causes[replica] = what
            elif kind == "says":
                self._progress.say(what)
            elif kind == "holds":
                self._roster.holds(replica, what)
            elif kind == "doing":
                self._roster.doing(replica, what)
            elif self._roster.settles(what):
                yield what

    def _deaths(self) -> Iterator[tuple[str, str]]:
        for replica, (handle, call) in list(self._replicas.items()):
            try:
                if ray.wait([call], timeout=0)[0]:
                    ray.get(call)
                    self._replicas[replica] = handle, handle.__ray_ready__.remote()
            except RayError as error:
                del self._replicas[replica]
                yield replica, cause_of_death(error)

    def _check_silence(self, seconds: float) -> None:
        limit = self._cluster.placement_timeout_s
        if not self._roster.activities and seconds > limit:
            raise UserError(f"No {self._resource} came free in --placement-timeout-s {limit:g}.")
        if seconds > limit + self._cluster.call_timeout_s:
            raise RunError(f"No replica has answered for {seconds:.0f} s.")

    def _feed(self) -> None:
        try:
            for _ in self._dataset.iter_batches(batch_size=None):
                pass
        except Exception as error:  # noqa: BLE001
            self.trouble = cause_of_death(error)
