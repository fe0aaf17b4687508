"""Some of a file's frames and its sound, found by time. Only those frames are converted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from cosmos_ray import media, video

MAX_HELD_BYTES = 2**28  # a larger file is read from its place for each pass


class Reel:
    """The picture or video of a part. What cannot be decoded raises `UserError`."""

    def __init__(self, part: dict[str, Any], origin: str) -> None:
        self._part, self._origin = part, origin
        with media.opened(part, origin) as file:
            self.is_still = video.is_still(file)
            small = file.seek(0, 2) <= MAX_HELD_BYTES
            file.seek(0)
            self._part = part | {"data": file.read()} if small else part
        self.times, self.fps = np.zeros(1), 0.0  # the seconds at which each frame appears
        if not self.is_still:
            with self._video() as (source, stream):
                self._stamps = media.frame_times(source, stream)
                video.require_whole(source, stream)
                self.times = np.array(self._stamps) * float(stream.time_base)
                self.fps = _mean_rate(self._stamps, stream)

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        with media.opened(self._part, self._origin) as file:
            while chunk := file.read(2**24):
                digest.update(chunk)
        return digest.hexdigest()

    @cached_property
    def size(self) -> tuple[int, int]:
        """Width and height when upright, which only a decoded frame tells."""
        height, width, _ = next(self.frames([0])).shape
        return width, height

    def shown(self, start: float, count: int, fps: float) -> list[int]:
        """The frames on show at `count` even moments. One that is just about to appear counts."""
        moments = start + np.arange(count) / fps + self._slack(fps)
        return (np.searchsorted(self.times, moments) - 1).clip(min=0).tolist()

    def moments(self, first: int, last: int, fps: float) -> int:
        """How many there are at that rate, from one frame to another."""
        return int((self.times[last] - self.times[first] + self._slack(fps)) * fps) + 1

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Upright bytes [H, W, 3], one at a time. The indices must not fall."""
        if self.is_still:
            yield self._picture
            return
        with media.opened(self._part, self._origin) as file:
            yield from media.frames_at(file, self._stamps, indices)

    def sound(self, start: float, rate: int, channels: int, samples: int) -> np.ndarray:
        """float32 [channels, samples] from that second on, and zero where the file has none."""
        with self._video() as (source, _):
            track = source.streams.audio[0] if source.streams.audio else None
            begins = float(track.start_time * track.time_base) if track and track.start_time else 0
            return video.wave_of(source, rate, channels, samples, round((start - begins) * rate))[0]

    @cached_property
    def _picture(self) -> np.ndarray:
        return np.array(media.read_image(self._part, self._origin))

    def _slack(self, fps: float) -> float:
        return 0.499 / max(fps, self.fps)

    @contextmanager
    def _video(self) -> Iterator[tuple[Any, Any]]:
        with media.opened(self._part, self._origin) as file, media.container(file) as source:
            yield source, media.picture_stream(source)


def _mean_rate(stamps: list[int], stream: Any) -> float:
    """The declared rate if the frames keep to it, since their times may be rounded."""
    declared, steps = media.frame_rate(stream), len(stamps) - 1
    seconds = (stamps[-1] - stamps[0]) * stream.time_base
    kept = abs(declared * seconds - steps) < 0.25 or not seconds
    return declared if kept else float(steps / seconds)
