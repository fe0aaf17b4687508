"""One replica of a checkpoint's policy, which is the one that `serve` would load."""

from collections.abc import Sequence

from cosmos_ray.cluster.group import Member
from cosmos_ray.config.base import Device
from cosmos_ray.config.conventions import Conventions
from cosmos_ray.engines.piloting import commands_for, observations_of
from cosmos_ray.inference.jobs import Setup
from cosmos_ray.inference.policies.opening import open_policy
from cosmos_ray.parallel.world import claim_device
from cosmos_ray.protocols.batch import Payload
from cosmos_ray.protocols.episodes import Answer, Look, views_of


class PolicyWorker:
    def __init__(self, member: Member, setup: Setup, rules: Conventions, device: Device) -> None:
        small = rules.family == "small"  # more threads would only take the simulators' cores
        place = claim_device(device, 1 if small else None, member.on_node)
        self._rules, self._policy = rules, open_policy(setup, rules, place)

    def decide(self, looks: Sequence[Look]) -> tuple[list[Answer], Payload]:
        views = views_of(looks)
        decisions = self._policy.act(observations_of(views, looks, self._rules))
        return list(map(Answer, commands_for(decisions, views, self._rules))), {}

    def close(self) -> None:
        """It holds nothing but memory."""
