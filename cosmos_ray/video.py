"""Read every frame or the sound of a file, and write the mp4 and JPEG files that users get."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from PIL import Image, UnidentifiedImageError

from cosmos_ray import media

MAX_DECODED_BYTES = 2**34  # of the frames kept, as RGB: 6,213 frames of 1280 x 720
_BT709, _LIMITED_RANGE = 1, 1  # in FFmpeg's numbering


@dataclass(frozen=True)
class Sound:
    wave: np.ndarray  # float32 [channels, samples] in -1..1
    rate: int


@dataclass(frozen=True)
class Footage:
    frames: np.ndarray  # uint8 [T, H, W, 3]
    fps: float | None  # None for a still picture


def read_frames(path: str, origin: str, limit: int | None = None, last: bool = False) -> Footage:
    """A picture, or a video's first or last `limit` frames, upright."""
    with media.opened({"type": "picture or video", "path": path}, origin) as file:
        if not is_still(file):
            file.seek(0)
            with media.container(file) as video:
                stream = media.picture_stream(video)
                frames = itertools.islice(_decoded(video, stream), None if last else limit)
                return Footage(_stacked(frames, stream, limit), media.frame_rate(stream))
    return Footage(np.array(media.read_image({"type": "image", "path": path}, origin))[None], None)


def measure(data: bytes, origin: str) -> tuple[int, int]:
    """The pixels in each frame, and the frames, of a picture or a video. Nothing is decoded."""
    with media.opened({"type": "picture or video", "data": data}, origin) as file:
        if is_still(file):
            return math.prod(Image.open(file).size), 1
        file.seek(0)
        with media.container(file) as video:
            stream = media.picture_stream(video)
            frames = sum(packet.size > 0 for packet in video.demux(stream))
            return math.prod(media.largest_size(stream)), frames


def read_sound(path: str, origin: str, rate: int, channels: int, samples: int) -> np.ndarray:
    """float32 [channels, samples] from the file's start, with silence after its end."""
    part = {"type": "sound", "path": path}
    with media.opened(part, origin) as file, media.container(file) as source:
        wave, reached = wave_of(source, rate, channels, samples)
        if samples and not reached:
            raise ValueError("it has no sound")
    return wave


def wave_of(
    source: Any, rate: int, channels: int, samples: int, skip: int = 0
) -> tuple[np.ndarray, int]:
    """Those after the first `skip` samples, and how far its sound reached into them."""
    wave, at = np.zeros((channels, samples), np.float32), -skip
    for piece in _resampled(source, rate, channels):
        low, high = np.clip([at, at + piece.shape[1]], 0, samples)
        wave[:, low:high] = piece[:, low - at : high - at]
        if (at := at + piece.shape[1]) >= samples:
            break
    if not np.isfinite(wave).all():
        raise ValueError("some of its samples are not finite")
    return wave.clip(-1, 1), at


def write_video(
    path: Path, frames: np.ndarray, fps: float, quality: int, sound: Sound | None = None
) -> None:
    """An mp4 that browsers play. They need even sides, so an odd one repeats its last pixels."""
    rate = Fraction(fps).limit_denominator(1001)
    crf = max(51 * (10 - quality) // 10, 1)  # 0 is lossless, a profile that browsers lack
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as out:
        stream = out.add_stream("libx264", rate, options={"crf": str(crf)})
        codec = stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in frames.shape[1:3])
        codec.pix_fmt = "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        audio = _sound_packets(out, sound, len(frames) / rate) if sound else []
        pictures = _picture_packets(stream, frames)
        for packet in heapq.merge(pictures, audio, key=lambda p: p.dts * p.time_base):
            out.mux(packet)


def write_image(path: Path, frame: np.ndarray, quality: int) -> None:
    Image.fromarray(frame).save(path, "JPEG", quality=quality)


def is_still(file: IO[bytes]) -> bool:
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        return False
    # Pillow knows MPEG only by name, and a phone's JPEG may hold a second picture.
    moves = image.format in ("GIF", "PNG") and getattr(image, "is_animated", False)
    return not moves and image.format != "MPEG"


def _decoded(video: Any, stream: Any) -> Iterator[Any]:
    yield from video.decode(stream)
    require_whole(video, stream)


def require_whole(video: Any, stream: Any) -> None:
    # FFmpeg takes a cut between two frames for the end. An older PyAV does not show the index.
    index: Any = getattr(stream, "index_entries", ())
    if len(index) and index[-1].pos >= video.size:
        raise ValueError("it is cut short. Copy it again")


def _stacked(frames: Iterator[Any], stream: Any, limit: int | None) -> np.ndarray:
    """Only the frames that stay are converted."""
    kept: deque[Any] = deque(maxlen=limit)
    largest, stretch = 0, media.pixel_shape(stream)
    for frame in frames:
        kept.append(frame)
        largest = max(largest, frame.width * stretch * frame.height * 3)
        if len(kept) * largest > MAX_DECODED_BYTES:
            raise ValueError(
                f"{len(kept)} frames of {frame.width} x {frame.height} are over "
                f"{MAX_DECODED_BYTES} bytes. Shorten or shrink it"
            )
    if not kept:
        raise ValueError("it has no frames")
    count = len(kept)
    pictures = media.shown((kept.popleft() for _ in range(count)), stream)
    stack = np.empty((count, *(first := next(pictures)).shape), np.uint8)
    for place, picture in zip(stack, itertools.chain([first], pictures), strict=True):
        place[:] = picture
    return stack


def _resampled(source: Any, rate: int, channels: int) -> Iterator[np.ndarray]:
    """Pieces with `channels` rows, or with one row that stands for all."""
    if not source.streams.audio:
        return
    resampler = None
    for frame in itertools.chain(source.decode(audio=0), [None]):
        if frame and not resampler:
            # FFmpeg would change the loudness by 3 dB between mono and stereo.
            count = 1 if len(frame.layout.channels) == 1 else max(channels, 2)
            resampler = av.AudioResampler("fltp", f"{count}c", rate)
        for piece in resampler.resample(frame) if resampler else ():
            rows = piece.to_ndarray()
            yield rows.mean(0, keepdims=True) if channels == 1 else rows


def _picture_packets(stream: Any, frames: np.ndarray) -> Iterator[Any]:
    convert = av.video.reformatter.VideoReformatter().reformat
    for index, pixels in enumerate(frames):
        even = np.pad(pixels, [(0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
        frame = convert(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(even), "rgb24"),
            format="yuv420p",
            dst_colorspace="ITU709",
            dst_color_range="MPEG",
            interpolation=media.EXACT,
        )
        frame.pts = index
        yield from stream.encode(frame)
    yield from stream.encode()


def _sound_packets(out: Any, sound: Sound, seconds: Fraction) -> list[Any]:
    wave = np.zeros((len(sound.wave), round(seconds * sound.rate)), np.float32)
    wave[:, : sound.wave.shape[1]] = sound.wave[:, : wave.shape[1]].clip(-1, 1)
    frame = av.AudioFrame.from_ndarray(wave, "fltp", f"{len(wave)}c")
    frame.sample_rate, frame.time_base, frame.pts = sound.rate, Fraction(1, sound.rate), 0
    rate = sound.rate if sound.rate in av.Codec("aac", "w").audio_rates else 48_000
    stream = out.add_stream("aac", rate, layout=frame.layout.name)
    stream.codec_context.bit_rate = 128_000 * len(wave)  # its default distorts even plain tones
    return [*stream.encode(frame), *stream.encode()]
