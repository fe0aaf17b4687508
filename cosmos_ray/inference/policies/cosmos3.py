"""Cosmos3 as a policy: the mode `wam`, on one picture of all cameras."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from cosmos_ray.inference.batch.jobs import Setup
from cosmos_ray.inference.generator import Generator, open_studio
from cosmos_ray.inference.modes.scene import Robot, Scene
from cosmos_ray.inference.policies.conventions import Conventions
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.samples.sizes import canvas_for
from cosmos_ray.models.cosmos3 import prompts
from cosmos_ray.protocols.policy import Decision, Observation

_OF_THE_SAMPLE = {"domain_name", "raw_action_dim", "action_chunk_size", "fps", "view_point"}
_OF_THE_SAMPLE |= {"num_steps", "guidance", "guidance_interval", "shift"}


class Cosmos3Policy:
    def __init__(self, setup: Setup, rules: Conventions, device: torch.device) -> None:
        studio = open_studio(setup, device)
        self._rules, self._generator = rules, Generator(studio)
        domain_id = setup.embodiments[rules.domain_name.lower()].domain_id
        fields = rules.model_dump(include=_OF_THE_SAMPLE)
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
        write = prompts.for_action if rules.format_prompt_as_json else prompts.for_action_as_text
        caption = write(seen.prompt, rules.view_point, *size, *timing, rules.view_description)
        robot = Robot(seen.state, caption, seen.wants_video)
        sample = self._sample.model_copy(update={"prompt": seen.prompt, "seed": seen.seed})
        return Scene(sample, *size, *timing, picture[None], robot=robot)


def joined(images: Sequence[np.ndarray], rules: Conventions) -> np.ndarray:
    first, *others = images
    down, across = first.shape[:2]
    if others and rules.layout == "first_above":
        below = [_resized(each, down // len(others), across // len(others)) for each in others]
        whole = np.vstack([first, _resized(np.hstack(below), len(below[0]), across)])
    else:
        whole = np.hstack([first, *(_resized(each, down, across) for each in others)])
    width = rules.image_width or round(whole.shape[1] * rules.image_height / len(whole))
    return _resized(whole, rules.image_height, width)


def _resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    if image.shape[:2] == (height, width):
        return image
    planes = torch.tensor(image).permute(2, 0, 1)[None]
    scaled = F.interpolate(planes, (max(height, 1), max(width, 1)), mode="bilinear")
    return scaled[0].permute(1, 2, 0).numpy()
