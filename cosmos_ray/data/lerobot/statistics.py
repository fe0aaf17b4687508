"""The offset and the scale of each channel, in one pass over the training rows."""

import numpy as np

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.data.rows import RowSet
from cosmos_ray.models.robots.spaces import normalised
from cosmos_ray.models.robots.stretch import Stretch
from cosmos_ray.protocols.seeds import seed_for

MAX_SAMPLED = 2**18  # frames for the quantiles; all other figures are exact
_STATE_SAMPLES = 256  # stretches
_NARROW = 1e-3  # of a channel's range: its quantiles miss what it does, as when a gripper is rare
_CONSTANT = 1e-6  # of a channel's size: float32's rounding


def measure(
    rows: RowSet, rules: Conventions, of_state: bool = False
) -> tuple[list[float], list[float], int]:
    """Also the number of frames. A constant channel has a scale of 0, and comes back exactly."""
    rng = np.random.default_rng(seed_for("statistics"))
    width = rules.state_width if of_state else rules.raw_action_dim
    count, mean, squares = 0, np.zeros(width), np.zeros(width)
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    sample = np.empty((MAX_SAMPLED, width), np.float32)
    for example in (each for chunk in rows.entries() for each in rows.read(chunk["offset"])):
        stretch = Stretch.of(example.clips[0])
        numbers = stretch.state[rules.state_rows - 1 :] if of_state else stretch.actions
        own = numbers[: stretch.own].astype(np.float64)
        places = np.arange(count, count := count + len(own))
        places = np.where(places < MAX_SAMPLED, places, rng.integers(places + 1))  # a reservoir
        sample[places[places < MAX_SAMPLED]] = own[places < MAX_SAMPLED]
        before, mean = mean, mean + (own - mean).sum(axis=0) / count
        squares += ((own - before) * (own - mean)).sum(axis=0)
        low, high = np.minimum(low, own.min(axis=0)), np.maximum(high, own.max(axis=0))
    constant = high - low <= _CONSTANT * np.maximum(abs(mean), _CONSTANT)
    if rules.action_normalization.startswith("quantile"):
        inner = np.quantile(sample[:count].astype(np.float64), [0.01, 0.99], axis=0)
        low, high = np.where(inner[1] - inner[0] > _NARROW * (high - low), inner, [low, high])
    offset, scale = (low + high) / 2, (high - low) / 2
    if rules.action_normalization == "meanstd":
        offset, scale = mean, np.sqrt(squares.clip(min=0) / count)
    return _rounded(offset), _rounded(np.where(constant, 0, scale)), count


def state_sizes(rows: RowSet, rules: Conventions) -> np.ndarray:
    """Each channel's mean magnitude as the model gets it, over evenly spread rows."""
    spread = rows.examples(range(0, len(rows), -(-len(rows) // _STATE_SAMPLES)))
    state = np.vstack([Stretch.of(example.clips[0]).state for example in spread])
    return abs(normalised(state, rules)).mean(axis=0)


def _rounded(numbers: np.ndarray) -> list[float]:
    """To float32, so that another machine's sums give the same, and its run may resume."""
    return [float(str(number)) for number in numbers.astype(np.float32)]
