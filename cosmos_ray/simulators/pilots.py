"""A group of actors that hold a policy, as the pilot of some simulators."""

from collections.abc import Sequence
from typing import Any

from cosmos_ray.cluster.group import Group
from cosmos_ray.protocols.episodes import Answer, Look, Pilot


class GroupPilot(Pilot):
    def __init__(self, group: Group, *args: Any) -> None:
        """`args` go to each call of the workers' `decide`."""
        self._group, self._args, self.engines = group, args, group.size
        self.engine_of: dict[int, int] = {}  # by episode

    async def decide(self, cohort: int, looks: Sequence[Look]) -> list[Answer]:
        rank = cohort % self.engines
        self.engine_of |= dict.fromkeys((look.episode for look in looks), rank)
        return (await self._group.ask(rank, "decide", (looks, *self._args)))[0]
