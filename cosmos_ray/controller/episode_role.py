"""A policy's engines and its simulators, as the one role that an algorithm asks to play."""

from collections.abc import Sequence

from cosmos_ray.cluster.group import Group
from cosmos_ray.controller.roles import EngineRole, Role, Stage
from cosmos_ray.errors import RunError
from cosmos_ray.protocols.batch import Batch, Row
from cosmos_ray.protocols.episodes import Episode, Order, decision_id
from cosmos_ray.protocols.roles import PolicyRolloutSpec, SimulatorSpec
from cosmos_ray.simulators.arena import Arena
from cosmos_ray.simulators.pilots import GroupPilot


class SimulatorRole(Role):
    """Its arena replaces its actors, one at a time."""

    def __init__(self, name: str, group: Group, stage: Stage, spec: SimulatorSpec) -> None:
        super().__init__(name, group, stage)
        self.arena = Arena(group, spec.settings, stage.link.progress)


class PolicyRolloutRole(EngineRole):
    def __init__(
        self, name: str, group: Group, stage: Stage, spec: PolicyRolloutSpec, world: SimulatorRole
    ) -> None:
        super().__init__(name, group, stage, spec)
        self._batch_size, self._world = spec.settings.batch_size, world
        self._counted = 0  # of the simulators that were replaced

    def play(
        self, orders: Sequence[Order], noise_level: float, activity: str
    ) -> tuple[list[Episode], Batch]:
        return self._in_turn(lambda: self._play(orders, noise_level, activity))

    def _play(
        self, orders: Sequence[Order], noise_level: float, activity: str
    ) -> tuple[list[Episode], Batch]:
        link, arena, pilot = (
            self._stage.link,
            self._world.arena,
            GroupPilot(self.group, noise_level),
        )
        done: dict[int, Episode] = {}

        def finished(episode: Episode) -> None:
            done[episode.order.id] = episode
            link.progress.doing(f"{activity}: {len(done)}/{len(orders)} episodes done")

        lost = arena.play(orders, pilot, self._batch_size, finished)
        link.restarts.by_role[self._world.name] += arena.replaced - self._counted
        self._counted = arena.replaced
        if lost:
            why = f"{lost[0].order.case}: {lost[0].last.error}."
            if not done:
                raise RunError(f"The simulator finished none of {len(orders)} episodes. {why}")
            link.progress.say(f"warning: {activity}: left out {len(lost)} episodes, such as {why}")
        episodes = [done[order.id] for order in orders if order.id in done]
        return episodes, self._decisions(episodes, pilot) if noise_level else Batch()

    def _decisions(self, episodes: list[Episode], pilot: GroupPilot) -> Batch:
        lengths: list[dict[int, int]] = [{} for _ in range(self.group.size)]
        assert self.held is not None
        rows, version = [], self.held[0]
        for episode in episodes:
            key, count = episode.order.id, len(episode.rewards)
            lengths[pilot.engine_of[key]][key] = count
            rows += [
                Row(decision_id(key, turn), key, turn, cost=1, version=version)
                for turn in range(count)
            ]
        produced = self.group.produce("hand_over", [(own,) for own in lengths])
        return Batch(tuple(rows), tuple(handle for _, handle in produced))
