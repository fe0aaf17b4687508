"""The few samples that a report shows, picked in one pass."""

import base64
import contextlib
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from cosmos_ray.errors import UserError
from cosmos_ray.monitoring import grid

Sample = dict[str, Any]
MAX_SHOWN = 6  # prompts of each split
MAX_PICTURES = 16  # in their place
MAX_PICTURE_BYTES = 60_000
MAX_KEPT = 256  # samples of one step


@dataclass(frozen=True)
class Shown:
    held_out: list[list[Sample]]  # a prompt's first and latest answer, or only the latest
    training: list[list[Sample]]


def pick(samples: Iterable[Sample]) -> Shown:
    """By their order in the file and never by reward, so that the choice flatters no run."""
    first: list[Sample] = []
    latest: dict[str, list[Sample]] = {"train": [], "val": []}
    for sample in samples:
        kept = latest.setdefault(sample["split"], [])
        if kept and kept[0]["step"] != sample["step"]:
            if sample["split"] == "val" and not first:
                first = kept.copy()
            kept.clear()
        if len(kept) < MAX_KEPT:
            kept.append(sample)
    held_out = [[*_take_match(first, sample), sample] for sample in _first_few(latest["val"])]
    return Shown(held_out, [[sample] for sample in _first_few(latest["train"])])


def _first_few(samples: list[Sample]) -> list[Sample]:
    return samples[: MAX_PICTURES if samples and "grid" in samples[0] else MAX_SHOWN]


def _take_match(earlier: list[Sample], sample: Sample) -> list[Sample]:
    """Equal prompts, as with different pictures, are matched in their order."""
    for index, each in enumerate(earlier):
        if all(each.get(key) == sample.get(key) for key in ("prompt", "reference")):
            return [earlier.pop(index)]
    return []


class Embedder:
    """Cuts a sample out of its step's grid, as a `data:` URL; empty if the grid is lost."""

    def __init__(self, read_grid: Callable[[str], bytes]) -> None:
        self._read, self._grids = read_grid, dict[str, Image.Image | None]()

    def __call__(self, sample: Sample) -> str:
        if (name := grid.file_name(sample["split"], sample["step"])) not in self._grids:
            self._grids[name] = None
            with contextlib.suppress(OSError, UserError):
                stored = Image.open(io.BytesIO(self._read(name)), formats=["PNG"])
                self._grids[name] = stored.convert("RGB")
        whole = self._grids[name]
        return _data_url(whole.crop(sample["box"])) if whole else ""


def _data_url(picture: Image.Image) -> str:
    for kind, options in (("png", {}), ("jpeg", {"quality": 88})):
        picture.save(file := io.BytesIO(), kind, **options)
        if file.tell() <= MAX_PICTURE_BYTES:
            return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return _data_url(picture.reduce(2))
