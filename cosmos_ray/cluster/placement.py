"""Reserve a layout's resources on the connected cluster, and keep an eye on their nodes."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cosmos_ray.cluster.actors import ActorGroup
from cosmos_ray.cluster.layout import Layout, by_node, shortfall
from cosmos_ray.cluster.session import EMBEDDED_LABEL
from cosmos_ray.config.base import Device
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress

_QUIET_S = 2.0  # that a free cluster may take to answer


def live_nodes() -> dict[str, Any]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def can_grow() -> bool:
    """Any cluster may gain nodes, by an autoscaler or by hand, but the embedded one."""
    return not any(EMBEDDED_LABEL in node["Labels"] for node in live_nodes().values())


def choose_device(settings: ClusterSettings, progress: Progress, insisting: str) -> Device:
    if settings.device != "auto":
        return settings.device
    if any(node["Resources"].get("GPU") for node in live_nodes().values()):
        return "cuda"
    if can_grow():
        progress.say(f"No node has a GPU now. To wait for one, set {insisting}.")
    return "cpu"


@dataclass(frozen=True)
class Reservation:
    layout: Layout
    settings: ClusterSettings
    group: Any

    def wait(self, progress: Progress, stop: threading.Event) -> dict[str, str] | None:
        """The addresses of its nodes by id, or None after a stop. Ray replaces lost places."""
        began, timeout_s = time.monotonic(), self.settings.placement_timeout_s
        lack: str | None = None
        tell_at = began + _QUIET_S
        while not stop.is_set():
            nodes, state = live_nodes(), placement_group_table(self.group)
            used = set(state["bundles_to_node_id"].values())
            if state["state"] == "CREATED" and used <= nodes.keys():
                return {node: nodes[node]["NodeManagerAddress"] for node in used}
            short = shortfall(self.layout, [node["Resources"] for node in nodes.values()])
            waited, asked = time.monotonic() - began, "; ".join(self.layout.describe())
            if short and not can_grow():
                raise UserError(f"{short} The run asks for {asked}.")
            if waited > timeout_s:
                raise UserError(
                    f"Waited for cluster.placement_timeout_s={timeout_s:g}. {short or _busy()} "
                    f"The run asks for {asked}."
                )
            awaited = "an autoscaler or new nodes" if short else "free resources"
            if short != lack:
                lack, tell_at = short, time.monotonic() + _QUIET_S
            if time.monotonic() > tell_at:
                progress.say(f"waiting up to {timeout_s:g} s for {awaited}. {short or _busy()}")
                progress.doing(f"waiting for {awaited}, to place {asked}")
                tell_at = math.inf
            time.sleep(min(0.02 + waited / 10, 1))
        return None

    def new_group(self, role: str, worker_class: str) -> ActorGroup:
        node_of = placement_group_table(self.group)["bundles_to_node_id"]
        slots, timeout_s = by_node(self.layout.slots[role], node_of), self.settings.call_timeout_s
        # With the controller's, which tidies up after ranks that meet through a file.
        nodes = {ray.get_runtime_context().get_node_id(), *node_of.values()}
        spread = bool(self.layout.separate) and len(nodes) > 1
        return ActorGroup(role, worker_class, slots, self.group, timeout_s, spread)

    def anywhere(self) -> dict[str, Any]:
        """Options for an actor that reserves nothing itself, and runs on one of these nodes."""
        return {"num_cpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group)}


@contextmanager
def reserve(layout: Layout, settings: ClusterSettings) -> Iterator[Reservation]:
    """The request is what makes an autoscaler add nodes."""
    group = placement_group(layout.bundles, strategy="PACK")
    try:
        yield Reservation(layout, settings, group)
    finally:
        remove_placement_group(group)


def _busy() -> str:
    free = ray.available_resources()
    return (
        f"The cluster is busy: {free.get('CPU', 0):g} CPU and {free.get('GPU', 0):g} GPU are free."
    )
