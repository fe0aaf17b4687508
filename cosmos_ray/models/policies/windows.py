"""From a demonstration to the rows that a policy clones. Each is one decision."""

import random
from typing import Any

import numpy as np

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.models.robots import spaces
from cosmos_ray.models.robots.stretch import Stretch, one_task, pictures_of
from cosmos_ray.protocols.batch import Batch, Example, Inline, Row
from cosmos_ray.protocols.policy import Observation
from cosmos_ray.protocols.seeds import seed_for

CACHED_BYTES = 2**29  # of pictures, in each loader


class WindowEncoder:
    """What the robot saw at one of a stretch's frames, and what it did next."""

    def __init__(self, rules: Conventions, seed: int) -> None:
        self._rules, self._seed = rules, seed
        self._pictures: dict[tuple[Any, ...], np.ndarray] = {}
        self._room = CACHED_BYTES

    def fits(self, example: Example) -> bool:
        return True

    def encode(self, example: Example, key: int) -> Batch:
        rules, rng = self._rules, random.Random(seed_for(self._seed, "window", key))
        stretch, chunk = Stretch.of(example.clips[0]), rules.action_chunk_size
        start = rng.randrange(stretch.starts)
        try:
            images = [self._picture(c, start, example.origin) for c in stretch.cameras]
        except UserError as error:
            return Batch(skipped=(str(error),))
        state = spaces.normalised_state(stretch.state[start : start + rules.state_rows], rules)
        actions = spaces.resting(stretch.actions[start : start + chunk], chunk, rules)
        fields = {
            "observation": Observation(tuple(images), state, one_task(example.question, rng), 0),
            "actions": spaces.normalised(actions, rules),
        }
        return Batch((Row(key, key, cost=1),), (Inline({key: fields}),))

    def _picture(self, camera: dict[str, Any], frame: int, origin: str) -> np.ndarray:
        """Frames are drawn evenly, so the first to come are as good to keep as any."""
        if (picture := self._pictures.get(key := (*camera.values(), frame))) is None:
            (picture,) = pictures_of(camera, range(frame, frame + 1), origin)
            if picture.nbytes <= self._room:
                self._pictures[key], self._room = picture, self._room - picture.nbytes
        return picture
