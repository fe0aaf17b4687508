"""A step's pictures as one captioned image, in which a video is a strip of its frames."""

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cosmos_ray.monitoring import wording
from cosmos_ray.protocols.batch import Transcript

FOLDER = "samples"
STRIP_FRAMES = 6
MAX_PIXELS = 2**24  # of all samples together; more are scaled down
_WIDTH, _LEAST_SIDE = 1280, 128  # pixels: of a grid, where samples allow, and of an enlarged frame
_GAP, _SEAM, _LINE, _LINES = 8, 2, 14, 2

Box = tuple[int, int, int, int]  # left, top, right, bottom


def file_name(split: str, step: int) -> str:
    return f"{FOLDER}/{split}_{step:06d}.png"


def step_of(name: str) -> int | None:
    found = re.fullmatch(r"(?:train|val)_(\d+)\.png", name)
    return int(found[1]) if found else None


def draw(samples: Sequence[Transcript]) -> tuple[Image.Image, list[Box]]:
    """The grid, and where each sample is in it."""
    cells = [_strip(sample.frames, MAX_PIXELS // len(samples)) for sample in samples]
    width = max(_LEAST_SIDE, *(cell.width for cell in cells))
    across, down = width + _GAP, max(cell.height for cell in cells) + _LINES * _LINE + _GAP
    columns = _columns(samples, _WIDTH // across)
    rows = math.ceil(len(samples) / columns)
    grid = Image.new("RGB", (columns * across + _GAP, rows * down + _GAP), "white")
    pen, font, boxes = ImageDraw.Draw(grid), ImageFont.load_default(11), []
    for index, (sample, cell) in enumerate(zip(samples, cells, strict=True)):
        x, y = _GAP + index % columns * across, _GAP + index // columns * down
        grid.paste(cell, (x, y))
        boxes.append((x, y, x + cell.width, y + cell.height))
        words = " ".join(wording.printable(sample.prompt[:400]).split())
        if math.isfinite(sample.reward):
            words = f"[{wording.number(sample.reward)}] {words}"
        for line in range(_LINES):
            end = len(words)
            while font.getlength(words[:end]) > width:
                end = space if (space := words.rfind(" ", 0, end)) > 0 else end * 9 // 10
            pen.text((x, y + cell.height + 1 + line * _LINE), words[:end], "black", font)
            words = words[end:].lstrip()
    return grid, boxes


def _strip(frames: np.ndarray, most_pixels: int) -> Image.Image:
    shown = frames[
        np.linspace(0, len(frames) - 1, min(len(frames), STRIP_FRAMES)).round().astype(int)
    ]
    zoom = max(_LEAST_SIDE // max(shown.shape[1:3]), 1)  # by whole pixels, which blurs nothing
    shown = shown.repeat(zoom, 1).repeat(zoom, 2)
    seamed = np.pad(shown, ((0, 0), (0, 0), (0, _SEAM), (0, 0)), constant_values=255)
    strip = Image.fromarray(np.concatenate(seamed, 1)[:, :-_SEAM])
    scale = math.sqrt(most_pixels / (strip.width * strip.height))
    strip.thumbnail((strip.width * scale, strip.height * scale))
    return strip


def _columns(samples: Sequence[Transcript], fitting: int) -> int:
    """A prompt's samples stay in one row, if they fit."""
    together = len(list(next(itertools.groupby(samples, lambda each: each.prompt))[1]))
    return min(fitting // together * together or max(fitting, 1), len(samples))
