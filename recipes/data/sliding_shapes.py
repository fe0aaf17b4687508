"""The world of distill/quickstart: a shape slides one way until it rests against the edge."""

import io
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

SIZE, FRAMES, FPS = 48, 17, 8
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
SHAPES = "circle", "square"
WAYS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
RADII, SPEEDS = (6, 10), (0.6, 1.2)  # in pixels, and in pixels a frame
_PIXELS = np.stack(np.meshgrid(*[np.arange(SIZE, dtype=np.float32) + 0.5] * 2), axis=-1)


def clips(path: Path) -> Iterator[dict[str, Any]]:
    plan = json.loads(path.read_bytes())
    for number in range(plan["count"]):
        rng = random.Random(f"{plan['seed']} {number}")
        colour, shape, way = (rng.choice(list(words)) for words in (COLOURS, SHAPES, WAYS))
        radius, speed = rng.uniform(*RADII), rng.uniform(*SPEEDS)
        room = [(radius + 8 * (d < 0), SIZE - radius - 8 * (d > 0)) for d in WAYS[way]]
        start = np.array([rng.uniform(*ends) for ends in room])
        video = slide(colour, shape, way, radius, start, speed, np.arange(FRAMES))
        yield {"caption": f"a {colour} {shape} moving {way}", "video": _encoded(video)}


def fidelity(video: np.ndarray, prompt: str) -> float:
    """Overlap with the nearest slide that fits the prompt: 1 if they are equal.

    It looks at every fourth frame, since the pixel codec only fades from one of these to the next.
    """
    colour, shape, way = (
        next(word for word in prompt.split() if word in words) for words in (COLOURS, SHAPES, WAYS)
    )
    times, seen = np.arange(0, len(video), 4), video[::4].astype(np.float32)
    lit = (seen.max(-1) > 127).astype(np.float32)
    if not (areas := lit.sum((1, 2))).all():
        return 0.0
    middles = np.tensordot(lit, _PIXELS, 2) / areas[:, None]
    radius = np.clip(np.sqrt(areas.mean() / (np.pi if shape == "circle" else 4)), *RADII)
    paths = [_path(way, radius, middles[0], speed, times) for speed in np.linspace(*SPEEDS, 25)]
    speed = np.linspace(*SPEEDS, 25)[np.square(paths - middles).sum((1, 2)).argmin()]
    ideal = slide(colour, shape, way, radius, middles[0], speed, times)
    return float(np.minimum(seen, ideal).sum() / np.maximum(seen, ideal).sum())


def slide(
    colour: str,
    shape: str,
    way: str,
    radius: float,
    start: np.ndarray,
    speed: float,
    times: np.ndarray,
) -> np.ndarray:
    offsets = _PIXELS - _path(way, radius, start, speed, times)[:, None, None].astype(np.float32)
    x, y = np.abs(offsets[..., 0]), np.abs(offsets[..., 1])
    cover = np.clip(
        radius + 0.5 - (np.hypot(x, y) if shape == "circle" else np.maximum(x, y)), 0, 1
    )
    return (255 * cover).astype(np.uint8)[..., None] * np.array(COLOURS[colour], np.uint8)


def _path(
    way: str, radius: float, start: np.ndarray, speed: float, times: np.ndarray
) -> np.ndarray:
    return np.clip(start + np.outer(speed * times, WAYS[way]), radius, SIZE - radius)


def _encoded(video: np.ndarray) -> bytes:
    """Without loss, or the shapes' edges would bleed."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        options = {"preset": "ultrafast", "threads": "1", "qp": "0"}
        stream = container.add_stream("libx264rgb", FPS, options, width=SIZE, height=SIZE)
        stream.pix_fmt = "rgb24"
        for frame in video:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
