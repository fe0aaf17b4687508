"""From a demonstration to the rows that a policy clones. Each is one decision."""

import json
import random
from functools import lru_cache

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
        size = 3 * rules.image_height * (rules.image_width or rules.image_height)
        self._picture = lru_cache(CACHED_BYTES // size)(_decoded)

    def fits(self, example: Example) -> bool:
        return True

    def encode(self, example: Example, key: int) -> Batch:
        rules, rng = self._rules, random.Random(seed_for(self._seed, "window", key))
        stretch, chunk = Stretch.of(example.clips[0]), rules.action_chunk_size
        start = rng.randrange(stretch.starts)
        try:
            images = [self._picture(json.dumps(c), start, example.origin) for c in stretch.cameras]
        except UserError as error:
            return Batch(skipped=(str(error),))
        state = spaces.normalised_state(stretch.state[start : start + rules.state_rows], rules)
        actions = spaces.resting(stretch.actions[start : start + chunk], chunk, rules)
        fields = {
            "observation": Observation(tuple(images), state, one_task(example.question, rng), 0),
            "actions": spaces.normalised(actions, rules),
        }
        return Batch((Row(key, key, cost=1),), (Inline({key: fields}),))


def _decoded(camera: str, frame: int, origin: str) -> np.ndarray:
    return pictures_of(json.loads(camera), range(frame, frame + 1), origin)[0]
