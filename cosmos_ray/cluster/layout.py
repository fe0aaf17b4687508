"""Which actor reserves what, and whether a cluster can ever provide it. Needs no Ray."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cosmos_ray.errors import UserError

Resources = dict[str, float]


@dataclass(frozen=True)
class Demand:
    role: str
    workers: int
    cpus: float
    on_gpu: bool
    runtime_env: dict[str, Any] = field(default_factory=dict)
    separate: bool = False  # it shares no card with another role
    together: int = 1  # if separate: each run of so many ranks is on one node


@dataclass(frozen=True)
class Slot:
    bundle: int
    cpus: float
    gpus: float
    runtime_env: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    bundles: list[Resources]
    slots: dict[str, list[Slot]]  # by role, then by rank
    separate: frozenset[str] = frozenset()  # the roles that get their weights by a broadcast

    def describe(self) -> list[str]:
        lines = []
        for role, slots in self.slots.items():
            count = f"{len(slots)} worker{'s' * (len(slots) > 1)}"
            card = ", rank i on GPU i" if slots[0].gpus else ""
            if role in self.separate:
                card = ", each on a GPU of its own" * bool(card) + ", weights by broadcast"
            lines.append(f"{role}: {count}, {slots[0].cpus:g} CPU each{card}")
        return lines


def lay_out(demands: Sequence[Demand]) -> Layout:
    """Rank i of every GPU role shares card i, unless it is separate. Others have own bundles."""
    sharing = [demand for demand in demands if demand.on_gpu and not demand.separate]
    if len({demand.workers for demand in sharing}) > 1:
        counts = ", ".join(f"{demand.role}.workers={demand.workers}" for demand in sharing)
        apart = " Or set rollout.placement=separate." * any(d.role == "rollout" for d in sharing)
        raise UserError(
            f"{counts}: these roles share their GPUs, so the counts must be equal.{apart}"
        )
    card = {"GPU": 1.0, "CPU": _reservable(sum(demand.cpus for demand in sharing))}
    bundles = [dict(card) for _ in range(sharing[0].workers if sharing else 0)]
    slots: dict[str, list[Slot]] = {}
    for demand in demands:
        if demand in sharing:
            share = 100 // len(sharing) / 100
            slots[demand.role] = [Slot(rank, demand.cpus, share) for rank in range(demand.workers)]
        else:
            first, run, gpus = len(bundles), demand.together, float(demand.on_gpu)
            own = ({"GPU": gpus * run} if gpus else {}) | {"CPU": _reservable(demand.cpus * run)}
            bundles += [dict(own) for _ in range(demand.workers // run)]
            slots[demand.role] = [
                Slot(first + rank // run, demand.cpus, gpus, demand.runtime_env)
                for rank in range(demand.workers)
            ]
    return Layout(bundles, slots, frozenset(d.role for d in demands if d.separate))


def by_node(slots: Sequence[Slot], node_of: Mapping[int, str]) -> list[Slot]:
    """Ray places bundles in any order, but neighbouring ranks exchange the most."""
    nodes = list(dict.fromkeys(node_of[slot.bundle] for slot in slots))
    return sorted(slots, key=lambda slot: nodes.index(node_of[slot.bundle]))


def _reservable(cpus: float) -> float:
    return round(cpus, 4)  # Ray counts in ten-thousandths


def shortfall(layout: Layout, nodes: Sequence[Mapping[str, float]]) -> str | None:
    """What these nodes would lack even if they were idle, and what to do about it."""
    bundles = layout.bundles
    for resource in ("GPU", "CPU"):
        needed = _reservable(sum(bundle.get(resource, 0) for bundle in bundles))
        present = sum(node.get(resource, 0) for node in nodes)
        if needed > present:
            counts = " or ".join(f"{role}.workers" for role in ("trainer", *layout.separate))
            remedy = {
                "GPU": f"Lower {counts}, set cluster.device=cpu",
                "CPU": "Lower a role's workers or cpus",
            }[resource]
            return (
                f"The cluster is short of {needed - present:g} {resource}: the run needs "
                f"{needed:g} and it has {present:g}. {remedy}, or add nodes."
            )
    for bundle in bundles:
        room = sum(
            min(int(node.get(name, 0) / size + 1e-6) for name, size in bundle.items())
            for node in nodes
        )
        if room < (needed := bundles.count(bundle)):
            shape = " and ".join(f"{size:g} {name}" for name, size in bundle.items())
            return (
                f"The cluster is short of {needed - room} places with {shape} on one node: the "
                f"run needs {needed} and it has {room}. Lower a role's workers or cpus."
            )
    return None
