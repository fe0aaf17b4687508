"""A window of a robot's episode, made into the very row that `serve` would make of it."""

import random
from typing import Any

import numpy as np

from cosmos_ray.config.clips import ClipData
from cosmos_ray.config.sections import ModelSettings
from cosmos_ray.config.sizes import TIERS, canvas_for
from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3 import prompts
from cosmos_ray.models.cosmos3.clips import ClipEncoder, Undecodable
from cosmos_ray.models.cosmos3.fitting import shrunk_into
from cosmos_ray.models.cosmos3.recorder import Raw
from cosmos_ray.models.robots import spaces
from cosmos_ray.models.robots.cameras import joined
from cosmos_ray.models.robots.stretch import Stretch, one_task
from cosmos_ray.protocols.batch import Batch, Example
from cosmos_ray.protocols.flow import Recording
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.storage import locate

_OF_THE_PICTURE = {"layout", "image_height", "image_width", "resolution"}
_OF_THE_PICTURE |= {"fps", "action_chunk_size"}


class EpisodeEncoder(ClipEncoder):
    def __init__(self, model: ModelSettings, data: ClipData, seed: int) -> None:
        super().__init__(model, data, seed)
        assert data.robot
        self._rules = rules = data.robot.conventions()
        self._domain, size = data.robot.domain_id or 0, (rules.image_width or 0, rules.image_height)
        self._canvas = canvas_for(rules.resolution, *size)
        across, down = (max(side, self._stride) for side in shrunk_into(*size, *self._canvas))
        shape = self.latent_shape(across, down, rules.action_chunk_size + 1)
        self._cost = self.tokens(shape) + rules.state_rows + rules.action_chunk_size

    def encode(self, example: Example, key: int) -> Batch:
        rules, rng = self._rules, random.Random(seed_for(self._seed, "window", key))
        stretch = Stretch.of(example.clips[0])
        start = rng.randrange(stretch.starts)
        frames = range(start, min(start + rules.action_chunk_size + 1, len(stretch.actions)))
        try:
            fields = self.recorded(
                lambda: self._identity(stretch, frames),
                lambda: self._seen(stretch, frames, example.origin),
            )
        except Undecodable as error:
            return Batch(skipped=(str(error),))
        task = one_task(example.question, rng)
        fields |= {
            "recordings": (*fields.get("recordings", ()), self._moves(stretch, start)),
            "prompt": task,
            "text": self.token_ids(prompts.for_policy(task, rules, *self._canvas), "video"),
            "no_text": self.token_ids("", "video"),
            "shift": TIERS[rules.resolution].shift,
        }
        return self.group(key, [fields], self._cost)

    def _moves(self, stretch: Stretch, start: int) -> Recording:
        rules, chunk = self._rules, self._rules.action_chunk_size
        actions = spaces.resting(stretch.actions[start : start + chunk], chunk, rules)
        rows = np.vstack([stretch.state[start : start + rules.state_rows], actions])
        padded = np.zeros((self.card.transformer["action_dim"], len(rows)), np.float32)
        padded[: rules.raw_action_dim] = spaces.normalised(rows, rules).T
        return Recording(
            "action", padded, rules.fps, rules.state_rows, self._domain, rules.raw_action_dim
        )

    def _seen(self, stretch: Stretch, frames: range, origin: str) -> Raw:
        rules = self._rules
        try:
            cameras = stretch.pictures(frames, origin)
        except UserError as error:
            raise Undecodable(str(error)) from None
        pictures = [joined(each, rules) for each in zip(*cameras, strict=True)]
        pictures += pictures[-1:] * (rules.action_chunk_size + 1 - len(pictures))
        return Raw(np.stack(pictures), rules.fps, given=1, canvas=self._canvas)

    def _identity(self, stretch: Stretch, frames: range) -> Any:
        """Its files are too large to hash, so their size and time of change stand for them."""
        states = [locate(camera["path"]).stat() for camera in stretch.cameras]
        stamps = [(each.st_size, getattr(each, "st_mtime_ns", str(each))) for each in states]
        shape = self._rules.model_dump(include=_OF_THE_PICTURE)
        return [stretch.cameras, stamps, frames.start, frames.stop, shape]
