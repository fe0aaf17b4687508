"""Control videos derived from a video, as those that Cosmos3 learnt transfer from."""

import random
from collections.abc import Sequence

import numpy as np

from cosmos_ray.config.controls import Control

EDGE_THRESHOLDS = {
    "very_low": (20, 50),
    "low": (50, 100),
    "medium": (100, 200),
    "high": (200, 300),
    "very_high": (300, 400),
}
# How many times smaller a frame is while it is filtered, and in the scaling down and up after.
BLUR_FACTORS = {
    "none": (1, 1),
    "very_low": (1, 4),
    "low": (4, 4),
    "medium": (2, 10),
    "high": (1, 16),
    "very_high": (4, 16),
}


def drawn(controls: Sequence[Control], rng: random.Random) -> dict[str, str]:
    """The controls that a row gets this time, at least one, each with its preset."""
    kept = [each for each in controls if rng.random() < each.chance]
    if controls and not kept:
        kept = rng.choices(controls, [each.chance for each in controls])
    return {each.name: rng.choice(each.preset) for each in kept}


def edges(frames: np.ndarray, preset: str) -> np.ndarray:
    """White on black, uint8 [T, H, W, 3]. Canny sees colour, so equally bright hues part too."""
    import cv2

    result = np.empty(frames.shape, np.uint8)
    for frame, place in zip(frames, result, strict=True):
        place[:] = cv2.Canny(frame, *EDGE_THRESHOLDS[preset])[..., None]
    return result


def blurred(frames: np.ndarray, preset: str) -> np.ndarray:
    """uint8 [T, H, W, 3]. The preset `none` skips the filter as well as the scaling."""
    import cv2

    if preset == "none":
        return frames.copy()
    size = frames.shape[2], frames.shape[1]
    filtered, coarse = ([max(side // by, 1) for side in size] for by in BLUR_FACTORS[preset])
    scale = max(filtered) / 720
    diameter, sigmas = round(30 * scale) | 1, (max(150 * scale, 1), max(100 * scale, 1))
    result = np.empty(frames.shape, np.uint8)
    for frame, place in zip(frames, result, strict=True):
        frame = cv2.resize(frame, filtered, interpolation=cv2.INTER_AREA)
        frame = cv2.bilateralFilter(frame, diameter, *sigmas)
        frame = cv2.resize(frame, size, interpolation=cv2.INTER_LINEAR)
        frame = cv2.resize(frame, coarse, interpolation=cv2.INTER_CUBIC)
        place[:] = cv2.resize(frame, size, interpolation=cv2.INTER_CUBIC)
    return result


DERIVED = {"edge": edges, "blur": blurred}
