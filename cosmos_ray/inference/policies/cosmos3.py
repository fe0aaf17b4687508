"""Cosmos3 as a policy: the mode `wam`, on one picture of all cameras."""

from collections.abc import Sequence

import torch

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.config.sizes import canvas_for
from cosmos_ray.inference.generator import Generator, open_studio
from cosmos_ray.inference.jobs import Setup
from cosmos_ray.inference.modes.scene import Robot, Scene
from cosmos_ray.inference.samples.schema import OF_A_POLICY, Sample
from cosmos_ray.models.cosmos3 import prompts
from cosmos_ray.models.robots.cameras import joined
from cosmos_ray.protocols.policy import Decision, Observation


class Cosmos3Policy:
    def __init__(self, setup: Setup, rules: Conventions, device: torch.device) -> None:
        studio = open_studio(setup, device)
        self._rules, self._generator = rules, Generator(studio)
        domain_id = setup.embodiments[rules.domain_name.lower()].domain_id
        fields = rules.model_dump(include=OF_A_POLICY)
        self._sample = Sample(model_mode="wam", domain_id=domain_id, **fields)

    def act(self, observations: Sequence[Observation]) -> list[Decision]:
        decisions = []
        for result in self._generator.generate(list(map(self._scene, observations))):
            assert result.action is not None
            decisions.append(Decision(result.action, result.frames if len(result.frames) else None))
        return decisions

    def _scene(self, seen: Observation) -> Scene:
        rules, picture = self._rules, joined(seen.images, self._rules)
        size = canvas_for(rules.resolution, picture.shape[1], picture.shape[0])
        timing = rules.action_chunk_size + 1, rules.fps
        robot = Robot(seen.state, prompts.for_policy(seen.prompt, rules, *size), seen.wants_video)
        sample = self._sample.model_copy(update={"prompt": seen.prompt, "seed": seen.seed})
        return Scene(sample, *size, *timing, picture[None], robot=robot)
