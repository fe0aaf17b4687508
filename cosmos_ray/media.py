"""Decode the images and videos that a message's parts name."""

import base64
import bisect
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import av
import numpy as np
from PIL import Image, ImageOps

from cosmos_ray.errors import UserError
from cosmos_ray.storage import locate

MAX_PIXELS = 2**27  # of one image or frame, as stored
MIN_FRAMES = 4
_SEEK_FRAMES = 120  # over a shorter gap, decoding on is as quick as seeking
_INDEXED = ("mov", "matroska")  # in other containers, a seek may land after its frame
_COUNTED = ("avi", "mpeg")  # whose frames come at one rate, with times that FFmpeg only guesses
# Before 19, PyAV refuses a file whose tags are not UTF-8, unless it is told otherwise.
_ANY_TAGS = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
# Pillow calls a broken PNG a SyntaxError.
_FAILURES = (OSError, ValueError, SyntaxError, av.FFmpegError, Image.DecompressionBombError)


@dataclass(frozen=True)
class Clip:
    frames: list[Image.Image]
    indices: list[int]  # of those frames in the file
    total: int
    fps: float  # the file's


def read_image(part: dict[str, Any], origin: str) -> Image.Image:
    with opened(part, origin) as file, Image.open(file) as stored:
        _check_size(*stored.size)
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def read_video(part: dict[str, Any], origin: str, fps: float, max_frames: int) -> Clip:
    """About `fps` frames a second, spread evenly from the first to the last."""
    with opened(part, origin) as file:
        with container(file) as video:
            stream = picture_stream(video)
            times, rate = frame_times(video, stream), frame_rate(stream)
        count = min(max(int(len(times) / rate * fps), MIN_FRAMES), max_frames, len(times))
        indices = np.linspace(0, len(times) - 1, max(count, 2)).round().astype(int).tolist()
        frames = frames_at(file, times, indices)
        upright = [frame.to_image().rotate(frame.rotation, expand=True) for frame in frames]
        return Clip(upright, indices, len(times), rate)


def frame_times(video: Any, stream: Any) -> list[int]:
    """In the stream's time base. It reads the whole file, but decodes nothing."""
    stamps = [p.pts for p in video.demux(stream) if p.size and not p.is_discard]
    if not (times := sorted(stamp for stamp in stamps if stamp is not None)):
        raise ValueError("it has no timed frames")
    if video.format.name in _COUNTED:
        step = 1 / (frame_rate(stream) * stream.time_base)
        return [times[0] + round(index * step) for index in range(len(stamps))]
    return times


def frames_at(file: IO[bytes], times: list[int], indices: Sequence[int]) -> Iterator[Any]:
    file.seek(0)
    with container(file) as video:
        stream, kind = picture_stream(video), video.format.name
        frame, at, previous, decoded = None, -1, 0, video.decode(stream)
        for index in indices:
            if index - previous > _SEEK_FRAMES and kind.startswith(_INDEXED):
                video.seek(times[index], stream=stream)
                decoded = video.decode(stream)
            while at < index:
                if (frame := next(decoded, None)) is None:
                    raise ValueError(f"it ends before frame {index} of {len(times)}")
                counted = kind in _COUNTED or frame.pts is None
                at = at + 1 if counted else bisect.bisect_right(times, frame.pts) - 1
            previous = index
            yield frame


def container(file: IO[bytes]) -> Any:
    # With no protocol allowed, a playlist posing as a video can open nothing else.
    return av.open(file, "r", options={"protocol_whitelist": ""}, **_ANY_TAGS)


def picture_stream(video: Any) -> Any:
    # FFmpeg would draw a text file as a terminal shows it.
    if not video.streams.video or video.format.name == "tty":
        raise ValueError("it has no pictures")
    stream = video.streams.video[0]
    if stream.codec_context is None:
        raise ValueError("FFmpeg has no decoder for it. Convert it to H.264")
    _check_size(stream.codec_context.width, stream.codec_context.height)
    return stream


def frame_rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 24)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is over {MAX_PIXELS} pixels")


@contextmanager
def opened(part: dict[str, Any], origin: str) -> Iterator[IO[bytes]]:
    """A failure to decode, such as a ValueError raised inside, becomes a UserError."""
    try:
        if (data := part.get("data")) is not None:
            yield io.BytesIO(data if isinstance(data, bytes) else base64.b64decode(data))
            return
        with locate(part["path"]).open("rb") as file:
            file.seek(part.get("offset", 0))
            yield io.BytesIO(file.read(part["length"])) if "length" in part else file
    except _FAILURES as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        raise UserError(
            f"{origin}: cannot decode the {part['type']} {part.get('path', 'in it')}: {reason}"
        ) from None
