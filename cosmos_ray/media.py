"""Decode the images and videos that a message's parts name, as a viewer shows them."""

import base64
import bisect
import functools
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import av
import numpy as np
from PIL import Image, ImageCms, ImageFilter, ImageOps

from cosmos_ray.errors import UserError
from cosmos_ray.storage import locate
from cosmos_ray.storage.text import HEAD_BYTES, disguise_of

MAX_PIXELS = 2**27  # of one image or frame, as stored
MIN_FRAMES = 4
_SEEK_FRAMES = 120  # over a shorter gap, decoding on is as quick as seeking
_INDEXED = ("mov", "matroska")  # in other containers, a seek may land after its frame
_COUNTED = ("avi", "mpeg")  # whose frames come at one rate, with times that FFmpeg only guesses
# Before 19, PyAV refuses a file whose tags are not UTF-8, unless it is told otherwise.
_ANY_TAGS = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
# Pillow calls a broken PNG a SyntaxError.
_FAILURES = (OSError, ValueError, SyntaxError, av.FFmpegError, Image.DecompressionBombError)
# Without these, FFmpeg's quick conversions shift colours by a few levels.
_FLAGS = av.video.reformatter.Interpolation
EXACT = _FLAGS.BILINEAR | _FLAGS.ACCURATE_RND | _FLAGS.FULL_CHR_H_INT
_HEIC = (b"ftypheic", b"ftypheix")  # of which FFmpeg would give one tile
_PQ, _HLG = 16, 18  # HDR's two curves, in FFmpeg's numbering
_WHITE_NITS = 203  # of HDR, by ITU-R BT.2408
_KNEE = 0.5  # of white's light, above which highlights are compressed
_BT2020_TO_BT709 = [
    [1.6605, -0.5876, -0.0728],
    [-0.1246, 1.1329, -0.0083],
    [-0.0182, -0.1006, 1.1187],
]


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
        if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("its 32-bit numbers have no white. Save it as a PNG of 8 or 16 bits")
        if image.mode == "P" or image.has_transparency_data:
            image = image.convert("RGBA")
        if (image := _in_srgb(image, stored.info.get("icc_profile"))).mode == "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return image.convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Phones save Display P3, and editors Adobe RGB or CMYK. Viewers ignore a broken profile."""
    if profile and image.mode in ("RGB", "RGBA", "CMYK"):
        with suppress(ImageCms.PyCMSError, OSError):
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(own).startswith("sRGB"):
                srgb = ImageCms.createProfile("sRGB")
                mode = "RGB" if image.mode == "CMYK" else image.mode
                return ImageCms.profileToProfile(image, own, srgb, outputMode=mode) or image
    return image


def read_video(part: dict[str, Any], origin: str, fps: float, max_frames: int) -> Clip:
    """About `fps` frames a second, spread evenly from the first to the last."""
    with opened(part, origin) as file:
        with container(file) as video:
            stream = picture_stream(video)
            times, rate = frame_times(video, stream), frame_rate(stream)
        count = min(max(int(len(times) / rate * fps), MIN_FRAMES), max_frames, len(times))
        indices = np.linspace(0, len(times) - 1, max(count, 2)).round().astype(int).tolist()
        # By the quick conversion, so that a reasoner gets the pixels that Transformers gives it.
        frames = list(map(Image.fromarray, frames_at(file, times, indices, exact=False)))
        return Clip(frames, indices, len(times), rate)


def frame_times(video: Any, stream: Any) -> list[int]:
    """In the stream's time base. It reads the whole file, but decodes nothing."""
    stamps = [p.pts for p in video.demux(stream) if p.size and not p.is_discard]
    if not (times := sorted(stamp for stamp in stamps if stamp is not None)):
        raise ValueError("it has no timed frames")
    if video.format.name in _COUNTED:
        step = 1 / (frame_rate(stream) * stream.time_base)
        return [times[0] + round(index * step) for index in range(len(stamps))]
    return times


def frames_at(
    file: IO[bytes], times: list[int], indices: Sequence[int], exact: bool = True
) -> Iterator[np.ndarray]:
    file.seek(0)
    with container(file) as video:
        yield from shown(_sought(video, times, indices), picture_stream(video), exact=exact)


def _sought(video: Any, times: list[int], indices: Sequence[int]) -> Iterator[Any]:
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


def shown(
    frames: Iterable[Any], stream: Any, stretch: bool = True, exact: bool = True
) -> Iterator[np.ndarray]:
    """Decoded frames as bytes [H, W, 3]: upright, in ordinary colours, at the first one's size."""
    convert, size = av.video.reformatter.VideoReformatter().reformat, None
    for frame in frames:
        if size is None:
            size = round(frame.width * (pixel_shape(stream) if stretch else 1)), frame.height
            turns, mirrored = _orientation(frame)
            curve = stream.codec_context.color_trc
            is_hdr = curve in (_PQ, _HLG)
        flags = EXACT if exact or is_hdr else None
        rgb = convert(frame, *size, "rgb24", interpolation=flags).to_ndarray()
        if is_hdr:
            rgb = np.array(Image.fromarray(rgb).filter(_tone_map(curve)))
        yield np.ascontiguousarray(np.rot90(rgb[::-1] if mirrored else rgb, turns))


def pixel_shape(stream: Any) -> float:
    """A stored pixel's width by its height. Camcorders and DVDs do not store square ones."""
    ratio = float(stream.sample_aspect_ratio or 1)
    return ratio if 0.25 <= ratio <= 4 and abs(ratio - 1) > 0.02 else 1


def _orientation(frame: Any) -> tuple[int, bool]:
    """Quarter turns to the left, and whether top and bottom change places first."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else [0] * 5
    return round(frame.rotation / 90), a * d < b * c


@functools.cache
def _tone_map(curve: int) -> ImageFilter.Color3DLUT:
    """From HDR, as phones film it, by ITU-R BT.2100. FFmpeg's takes seconds to start, per file."""
    steps = np.linspace(0, 1, 52)
    signal = np.stack(np.meshgrid(steps, steps, steps, indexing="ij")[::-1], -1)
    if curve == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 1e4 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        nits = 1000 * scene * (scene @ [0.2627, 0.678, 0.0593])[..., None] ** 0.2
    light = (nits @ np.transpose(_BT2020_TO_BT709)).clip(0) / _WHITE_NITS
    peak = light.max(-1, keepdims=True).clip(_KNEE)
    light *= (1 - (1 - _KNEE) * np.exp((_KNEE - peak) / (1 - _KNEE))) / peak
    return ImageFilter.Color3DLUT(len(steps), (light ** (1 / 2.4)).astype(np.float32).ravel())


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
    _check_size(*largest_size(stream))
    return stream


def largest_size(stream: Any) -> tuple[int, int]:
    """Of a frame as it is stored and as it is shown."""
    codec = stream.codec_context
    return round(codec.width * max(pixel_shape(stream), 1)), codec.height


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
            yield _undisguised(
                io.BytesIO(data if isinstance(data, bytes) else base64.b64decode(data))
            )
            return
        with locate(part["path"]).open("rb") as file:
            file.seek(part.get("offset", 0))
            yield _undisguised(io.BytesIO(file.read(part["length"])) if "length" in part else file)
    except _FAILURES as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        if isinstance(error, Image.UnidentifiedImageError):  # which prints an object's address
            reason = "it is in no format that Pillow knows. Convert it to JPEG or PNG"
        raise UserError(
            f"{origin}: cannot decode the {part['type']} {part.get('path', 'in it')}: {reason}"
        ) from None


def _undisguised(file: IO[bytes]) -> IO[bytes]:
    head = file.read(HEAD_BYTES)
    file.seek(-len(head), io.SEEK_CUR)
    if head[4:].startswith(_HEIC):
        raise ValueError("it is a HEIC picture. Convert it to JPEG or PNG")
    if disguise := disguise_of(head):
        raise ValueError(f"it is {disguise}")
    return file
