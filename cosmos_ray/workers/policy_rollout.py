"""One engine of a policy in training: views in, commands out. It keeps what a trainer will need."""

from collections.abc import Mapping, Sequence

import torch

from cosmos_ray.cluster.group import Member
from cosmos_ray.config.base import Device
from cosmos_ray.engines.actions import ActionSampler
from cosmos_ray.engines.base import require_complete
from cosmos_ray.engines.piloting import commands_for, observations_of
from cosmos_ray.models.policies.trainable import TrainablePolicy
from cosmos_ray.parallel.world import claim_device
from cosmos_ray.protocols.batch import Fields, Payload
from cosmos_ray.protocols.episodes import Answer, Look, decision_id, views_of
from cosmos_ray.protocols.roles import PolicyRolloutSpec, TrainerSpec
from cosmos_ray.workers.follower import Follower


class PolicyRolloutWorker(Follower):
    def __init__(
        self, member: Member, spec: PolicyRolloutSpec, source: TrainerSpec, device: Device
    ) -> None:
        place = claim_device(device, spec.settings.threads, member.on_node)
        super().__init__(member, source, place, place)
        assert isinstance(self.model, TrainablePolicy)
        self.model.place(place)
        self._rules, self._sampler = self.model.family.rules, ActionSampler(self.model.family)
        self._kept: dict[int, Fields] = {}

    def decide(self, looks: Sequence[Look], noise_level: float) -> tuple[list[Answer], Payload]:
        """Without noise, it acts as a server would."""
        require_complete(self._missing)
        views, rules = views_of(looks), self._rules
        observations = observations_of(views, looks, rules, exploring=bool(noise_level))
        if not noise_level:
            return list(
                map(Answer, commands_for(self._sampler.act(observations), views, rules))
            ), {}
        decisions, fields = self._sampler.explore(observations, noise_level)
        self._kept |= {
            decision_id(x.episode, x.turn): f for x, f in zip(looks, fields, strict=True)
        }
        values = [float(own.get("value", 0)) for own in fields]
        return list(map(Answer, commands_for(decisions, views, rules), values)), {}

    def hand_over(self, lengths: Mapping[int, int]) -> tuple[None, Payload]:
        """The decisions of these episodes, of which it may have none. It forgets all."""
        wanted = (decision_id(key, turn) for key, count in lengths.items() for turn in range(count))
        payload, self._kept = {key: self._kept[key] for key in wanted}, {}
        if self._device.type == "cuda":  # the trainer's turn
            torch.cuda.empty_cache()
        return None, payload
