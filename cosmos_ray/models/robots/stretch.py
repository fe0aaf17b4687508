"""A part of an episode, as it travels in an `Example`: its numbers, and where its pictures are."""

import base64
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow
import pyarrow.parquet

from cosmos_ray import media

_PICTURES_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class Stretch:
    """Its frames count from its own first. The numbers are in the model's space, unnormalised."""

    starts: int  # a window may begin at each of its first so many frames
    own: int  # the frames before the episode's next stretch, or before its end
    actions: np.ndarray  # a row for each frame that a window reaches
    state: np.ndarray  # the history of its first frame, and a row for each later start
    # A video's `path`, `time` and `period`, or a Parquet file's `path`, `column`, `row` and `step`.
    cameras: list[dict[str, Any]]

    def as_part(self) -> dict[str, Any]:
        part: dict[str, Any] = vars(self) | {
            "path": self.cameras[0]["path"] if self.cameras else ""
        }
        for name in ("actions", "state"):
            part[f"{name}_width"] = part[name].shape[1]
            part[name] = base64.b64encode(part[name].astype("<f4").tobytes()).decode()
        return part

    @classmethod
    def of(cls, part: dict[str, Any]) -> Self:
        actions, state = (
            np.frombuffer(base64.b64decode(part[name]), "<f4").reshape(-1, part[f"{name}_width"])
            for name in ("actions", "state")
        )
        return cls(part["starts"], part["own"], actions, state, part["cameras"])

    def pictures(self, frames: range, origin: str) -> list[list[np.ndarray]]:
        """Bytes [H, W, 3], by camera and frame. What cannot be decoded raises `UserError`."""
        return [pictures_of(camera, frames, origin) for camera in self.cameras]


def pictures_of(camera: dict[str, Any], frames: range, origin: str) -> list[np.ndarray]:
    return list((_filmed if "time" in camera else _stored)(camera, frames, origin))


def one_task(tasks: str, rng: random.Random) -> str:
    """DROID's tasks are several annotators' words, with a bar between them."""
    return rng.choice([task.strip() for task in tasks.split(" | ") if task.strip()] or [""])


def _filmed(camera: dict[str, Any], frames: range, origin: str) -> Iterator[np.ndarray]:
    with media.opened(camera | {"type": "video"}, origin) as file, media.container(file) as source:
        stream = media.picture_stream(source)
        # A robot will send pictures of the size that the data set declares.
        yield from media.shown(_sought(source, camera, frames), stream, stretch=False)


def _sought(source: Any, camera: dict[str, Any], frames: range) -> Iterator[Any]:
    """By seeking, since one file may hold hours of episodes."""
    stream = media.picture_stream(source)
    slack = 0.5 * min(camera["period"], 1 / media.frame_rate(stream))
    times = [camera["time"] + at * camera["period"] for at in frames]
    begins = float((stream.start_time or 0) * stream.time_base)
    source.seek(int((begins + times[0]) / stream.time_base), stream=stream)
    decoded = source.decode(stream)
    for time in times:
        frame = next((each for each in decoded if each.time - begins > time - slack), None)
        if frame is None or frame.time - begins > time + slack:
            raise ValueError(f"it has no frame at {time:.3f} s")
        yield frame


def _stored(camera: dict[str, Any], frames: range, origin: str) -> Iterator[np.ndarray]:
    rows = [camera["row"] + at * camera["step"] for at in frames]
    with media.opened(camera | {"type": "pictures in"}, origin) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            cells = list(_cells(table, camera["column"], rows))
        except pyarrow.ArrowException as error:
            raise ValueError(error) from None
        found = [cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells]
        if len(found) < len(rows) or not all(isinstance(each, bytes) for each in found):
            raise ValueError(f"{camera['column']} lacks a picture's bytes from row {rows[0]} on")
    for data in found:
        part = {"type": "picture in", "path": camera["path"], "data": data}
        yield np.array(media.read_image(part, origin))


def _cells(table: Any, column: str, rows: list[int]) -> Iterator[Any]:
    sizes = [table.metadata.row_group(at).num_rows for at in range(table.num_row_groups)]
    first = int(np.searchsorted(np.cumsum(sizes), rows[0], side="right"))
    at, groups = sum(sizes[:first]), range(first, len(sizes))
    for batch in table.iter_batches(_PICTURES_AT_ONCE, groups, [column], use_threads=False):
        yield from (batch[0][row - at].as_py() for row in rows if 0 <= row - at < len(batch))
        if (at := at + len(batch)) > rows[-1]:
            return
