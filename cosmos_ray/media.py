"""Decode the images and videos that a message's parts name."""

import base64
import io
from collections.abc import Iterator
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
# Before 19, PyAV refuses a file whose tags are not UTF-8, unless it is told otherwise.
_ANY_TAGS = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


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
    with opened(part, origin) as file, container(file) as video:
        stream = picture_stream(video)
        packets = video.demux(stream)
        times = sorted(p.pts for p in packets if p.pts is not None and not p.is_discard)
        if not times:
            raise ValueError("it has no timed frames")
        rate = frame_rate(stream)
        count = min(max(int(len(times) / rate * fps), MIN_FRAMES), max_frames, len(times))
        indices = np.linspace(0, len(times) - 1, max(count, 2)).round().astype(int).tolist()
        return Clip(list(_frames(video, stream, times, indices)), indices, len(times), rate)


def _frames(video: Any, stream: Any, times: list[int], indices: list[int]) -> Iterator[Image.Image]:
    frame, previous = None, -_SEEK_FRAMES - 1
    for index in indices:
        if index - previous > _SEEK_FRAMES:
            video.seek(times[index], stream=stream)
            decoded = video.decode(stream)
        while frame is None or frame.pts < times[index]:
            if (frame := next(decoded, None)) is None:
                raise ValueError(f"it ends before frame {index} of {len(times)}")
        previous = index
        yield frame.to_image().rotate(frame.rotation, expand=True)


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
    except (OSError, ValueError, av.FFmpegError, Image.DecompressionBombError) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        raise UserError(
            f"{origin}: cannot decode the {part['type']} {part.get('path', 'in it')}: {reason}"
        ) from None
