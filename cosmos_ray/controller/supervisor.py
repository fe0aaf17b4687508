"""A run on Ray, seen from the driver: reserves its places, and restarts a failed controller."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import ray

from cosmos_ray.checkpoint.resume import newest_sound
from cosmos_ray.cluster.actors import fetch_result, send_user_classes_whole
from cosmos_ray.cluster.placement import Reservation, can_grow, choose_device, live_nodes, reserve
from cosmos_ray.config.base import Device
from cosmos_ray.controller.actor import NAME_PREFIX, THREADS, Controller
from cosmos_ray.controller.loop import RunResult, conclude
from cosmos_ray.controller.plan import Plan, layout_for
from cosmos_ray.controller.reach import needs_of, require_extras, require_reach
from cosmos_ray.controller.restarts import Restarts
from cosmos_ray.controller.signals import stop_on_signals
from cosmos_ray.errors import Fault
from cosmos_ray.monitoring.gauges import Gauges
from cosmos_ray.plugins import user_folders
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.batch import Metrics
from cosmos_ray.storage.s3_client import PATIENCE

POLL_S, NODE_CHECK_S = 0.25, 2.0


def supervise(plan: Plan, progress: Progress, stop: threading.Event | None = None) -> RunResult:
    settings = plan.recipe.cluster
    device = choose_device(settings, progress, "cluster.device=cuda")
    layout = layout_for(plan.recipe, device)
    if not can_grow():
        require_extras(plan.recipe, device == "cuda" and "GPU" in ray.cluster_resources())
    progress.say("\n".join([f"device: {device}", *layout.describe()]))
    # The driver's, since Ray would keep a dead controller's reservation until the job ends.
    with reserve(layout, settings) as reservation, stop_on_signals(stop) as stop:
        return supervise_in(reservation, device, plan, progress, stop)


def supervise_in(
    reservation: Reservation,
    device: Device,
    plan: Plan,
    progress: Progress,
    stop: threading.Event,
    logged: Callable[[Metrics], None] = lambda record: None,
) -> RunResult:
    """In places that the caller has reserved, and will release."""
    send_user_classes_whole()
    supervisor = _Supervisor(plan, device, reservation, progress, stop, logged)
    with closing(supervisor.gauges):
        return supervisor.run()


class _Supervisor:
    def __init__(
        self,
        plan: Plan,
        device: Device,
        reservation: Reservation,
        progress: Progress,
        stop: threading.Event,
        logged: Callable[[Metrics], None],
    ) -> None:
        self._plan, self._device, self._reservation = plan, device, reservation
        self._progress, self._stop, self._settings = progress, stop, plan.recipe.cluster
        self._logged = logged
        self._restarts = Restarts(self._settings.max_restarts, furthest=plan.first_step)
        self._restarts.by_role.update(dict.fromkeys([*reservation.layout.slots, "controller"], 0))
        self.gauges = Gauges(plan.recipe.job.name)
        self.gauges.restarts(self._restarts.by_role)
        self.gauges.saved(plan.first_step)
        self._here = ray.get_runtime_context().get_node_id()
        self._nodes: dict[str, str] = {}  # addresses by id
        self._checked = {self._here}

    def run(self) -> RunResult:
        progress = self._progress
        while not self._plan.complete and (nodes := self._reservation.wait(progress, self._stop)):
            self._nodes = nodes
            try:
                self._check_nodes()
                if self._stop.is_set():
                    break
                return self._attempt()
            except Fault as fault:
                fault.role = fault.role or "controller"
                self._restarts.admit(fault)
                self.gauges.restarts(self._restarts.by_role)
                progress.say(f"warning: {fault}")
                resume = newest_sound(self._plan.folder, progress) or self._plan.resume
                self._plan = replace(self._plan, resume=resume)
                progress.say(f"restarting from {resume.folder if resume else 'the beginning'}")
        return conclude(self._plan)

    def _check_nodes(self) -> None:
        check = ray.remote(require_reach)
        asked = {
            node: check.options(**self._on(node)).remote(address, *needs_of(self._plan))
            for node, address in self._nodes.items()
            if node not in self._checked
        }
        deadline = time.monotonic() + (limit := self._settings.call_timeout_s)
        for node, answer in asked.items():
            who = f"the check of the node {self._nodes[node]}"
            self._progress.doing(f"waiting for {who}")
            while not ray.wait([answer], timeout=NODE_CHECK_S)[0]:
                if self._stop.is_set():
                    return
                self._require_nodes_alive()
                if time.monotonic() > deadline:
                    raise Fault(f"{who} took over cluster.call_timeout_s={limit:g}.", "node")
            fetch_result(answer, who)
            self._checked.add(node)

    def _attempt(self) -> RunResult:
        self._progress.doing("starting the controller")
        # Beside the driver, which has the checked rows on its disk.
        options = self._on(self._here) | {"name": NAME_PREFIX + uuid.uuid4().hex[:8]}
        actor = ray.remote(Controller).options(max_concurrency=THREADS, **options)
        nodes = {self._here, *self._nodes}
        controller = actor.remote(self._settings, self._restarts, nodes, user_folders())
        try:
            running = controller.run.remote(self._plan, self._device, self._reservation)
            done, stopping, checked_at = False, False, time.monotonic()
            while not done:
                done = bool(ray.wait([running], timeout=POLL_S)[0])
                if self._stop.is_set() and not stopping:
                    self._progress.say("Saving after this step. Ctrl-C again quits at once.")
                    stopping = True
                self._relay(controller.poll.remote(stopping))
                if not done and time.monotonic() > checked_at + NODE_CHECK_S:
                    self._require_nodes_alive()
                    checked_at = time.monotonic()
                if self._plan.lease and self._plan.lease.lost:
                    self._plan.lease.require()
            return fetch_result(running, "the controller")
        finally:
            ray.kill(controller)  # its actors die with it

    def _relay(self, polled: Any) -> None:
        news, self._restarts = fetch_result(polled, "the controller", self._settings.call_timeout_s)
        for kind, content in news:
            getattr(self.gauges if kind in ("record", "saved") else self._progress, kind)(content)
            if kind == "record":
                self._logged(content)
        self.gauges.restarts(self._restarts.by_role)

    def _require_nodes_alive(self) -> None:
        """An actor bound for a lost node would wait, and so would the ranks that it left."""
        for node in self._nodes.keys() - live_nodes().keys():
            raise Fault(f"the node {self._nodes[node]} has gone.", "node")

    def _on(self, node: str) -> dict[str, Any]:
        variables = {PATIENCE: str(self._settings.storage_timeout_s)}
        variables["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # each rank's echo of one reported failure
        return {
            "num_cpus": 0,
            "scheduling_strategy": "DEFAULT",  # also where the driver is in a placement group
            "label_selector": {"ray.io/node-id": node},
            "runtime_env": {"env_vars": variables},
        }
