"""The world of the generator's quick starts: readers that draw their rows, and judges of pixels."""

import copy
import io
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

SIZE, FRAMES, FPS = 48, 9, 8
COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "magenta": (255, 0, 255),
    "cyan": (0, 255, 255),
}
HELD_OUT = "green", "magenta"
SHAPES = {"circle": "ellipse", "square": "rectangle"}
MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
RADII = 6, 14
_FINE = 4  # shapes are drawn larger and then shrunk, for smooth edges

Rows = Iterator[dict[str, Any]]


def clips(path: Path) -> Rows:
    """Captioned pictures, and one moving shape for every three of them."""
    for number, rng, colour, shape in _subjects(path):
        if number % 4:
            yield {"caption": f"a {colour} {shape}", "image": _picture(rng, colour, shape, RADII)}
        else:
            move = rng.choice(list(MOVES))
            caption = f"a {colour} {shape} moving {move}"
            yield {"caption": caption, "video": _video(rng, colour, shape, move)}


def masked(path: Path) -> Rows:
    """Pictures and moving shapes in turn, each with the control `seg`: the same shape in white."""
    for number, rng, colour, shape in _subjects(path):
        kind, draw, how = (
            ("image", _picture, RADII) if number % 2 else ("video", _video, rng.choice(list(MOVES)))
        )
        twin = copy.copy(rng)
        clip, mask = draw(rng, colour, shape, how), draw(twin, "white", shape, how)
        yield {"caption": f"a {colour} {shape}", kind: clip, "seg": mask}


def pairs(path: Path) -> Rows:
    """A large shape wins over a small one."""
    for _, rng, colour, shape in _subjects(path):
        winner, loser = (_picture(rng, colour, shape, radii) for radii in ((11, 14), (6, 9)))
        yield {"prompt": f"a {colour} {shape}", "winner_video": winner, "loser_video": loser}


def prompts(path: Path) -> Rows:
    """Two of the colours are held out."""
    for colour in COLOURS:
        if (colour in HELD_OUT) == (path.stem == "validation"):
            yield from ({"prompt": f"a {colour} {shape}"} for shape in SHAPES)


def motions(path: Path) -> Rows:
    return ({"prompt": f"{row['prompt']} moving right"} for row in prompts(path))


def colour_seen(image: Image.Image) -> str | None:
    """The colour of most of the bright pixels, if there are enough to make a shape."""
    lit = np.asarray(image) > 127
    counts = {name: (lit == np.array(rgb, bool)).all(-1).sum() for name, rgb in COLOURS.items()}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] >= max(lit.any(-1).sum() / 2, 50) else None


def right_colour(image: Image.Image, prompt: str) -> float:
    return float(colour_seen(image) in prompt.split())


def likeness(image: Image.Image, prompt: str) -> float:
    """Overlap with the prompted shape, large and in the middle: 1 if they are equal."""
    colour, shape = (next(w for w in prompt.split() if w in words) for words in (COLOURS, SHAPES))
    ideal = np.asarray(_frame(colour, shape, SIZE / 2, SIZE / 2, RADII[1]))
    return float(np.minimum(image, ideal).sum() / np.maximum(image, ideal).sum())


def travel(video: np.ndarray, prompt: str) -> float:
    """The pixels by which a shape of the prompted colour has gone the prompted way."""
    ends = video[0], video[-1]
    if not all(right_colour(Image.fromarray(frame), prompt) for frame in ends):
        return 0.0
    start, end = (np.argwhere(frame.max(-1) > 127).mean(0)[::-1] for frame in ends)
    return float((end - start) @ MOVES[prompt.split()[-1]])


def overlap(video: np.ndarray, other: np.ndarray) -> float:
    """Of the bright pixels of two videos, whatever their colours: those in both over all."""
    ours, theirs = video.max(-1) > 127, other.max(-1) > 127
    return float((ours & theirs).sum() / max((ours | theirs).sum(), 1))


def _subjects(path: Path) -> Iterator[tuple[int, random.Random, str, str]]:
    plan = json.loads(path.read_bytes())
    for number in range(plan["count"]):
        rng = random.Random(f"{plan['seed']} {number}")
        yield number, rng, rng.choice(list(COLOURS)), rng.choice(list(SHAPES))


def _frame(colour: str, shape: str, x: float, y: float, radius: float) -> Image.Image:
    frame = Image.new("RGB", (SIZE * _FINE, SIZE * _FINE))
    box = [_FINE * edge for edge in (x - radius, y - radius, x + radius, y + radius)]
    getattr(ImageDraw.Draw(frame), SHAPES[shape])(box, COLOURS.get(colour, colour))
    return frame.reduce(_FINE)


def _picture(rng: random.Random, colour: str, shape: str, radii: tuple[int, int]) -> bytes:
    radius, file = rng.uniform(*radii), io.BytesIO()
    x, y = (rng.uniform(radius, SIZE - radius) for _ in "xy")
    _frame(colour, shape, x, y, radius).save(file, "PNG")
    return file.getvalue()


def _video(rng: random.Random, colour: str, shape: str, move: str) -> bytes:
    radius, distance, file = rng.uniform(*RADII), rng.uniform(0, 18), io.BytesIO()
    way = distance * np.array(MOVES[move])
    middle = np.array([rng.uniform(radius + abs(d) / 2, SIZE - radius - abs(d) / 2) for d in way])
    with av.open(file, "w", "mp4") as video:
        options = {"preset": "ultrafast", "threads": "1"}
        stream = video.add_stream("libx264", FPS, options, width=SIZE, height=SIZE)
        for share in np.linspace(-0.5, 0.5, FRAMES):
            frame = _frame(colour, shape, *(middle + share * way), radius)
            video.mux(stream.encode(av.VideoFrame.from_image(frame)))
        video.mux(stream.encode())
    return file.getvalue()
