"""Whether a control file shows what its clip shows: frame for frame, and edge to edge."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from PIL import Image

from cosmos_ray import media, video
from cosmos_ray.errors import UserError
from cosmos_ray.excerpts import Reel
from cosmos_ray.protocols.batch import Example

TOLERANCE = 0.02  # of rates and ratios: 29.97 is 30, and 854 x 480 is 1280 x 720


class Extent(NamedTuple):
    frames: int
    fps: float  # 0 for a picture
    sides: Sequence[int]

    @classmethod
    def of(cls, reel: Reel) -> Self:
        return cls(len(reel.times), reel.fps, reel.size)

    @classmethod
    def declared(cls, part: dict[str, Any], origin: str) -> Self:
        """From its header, where that counts the frames. It does not tell which side is up."""
        with media.opened(part, origin) as file:
            if video.is_still(file):
                return cls(1, 0.0, sorted(Image.open(file).size, reverse=True))
            file.seek(0)
            with media.container(file) as source:
                stream = media.picture_stream(source)
                codec = stream.codec_context
                width = round(codec.width * media.pixel_shape(stream))
                sides = sorted([width, codec.height], reverse=True)
                if not sides[1]:
                    raise ValueError("it has no size")
                frames = stream.frames or len(media.frame_times(source, stream))
                return cls(frames, media.frame_rate(stream), sides)


def check_headers(example: Example) -> None:
    """A file that cannot be opened is left to `data.max_undecodable`."""
    clip, origin = example.clips[0], example.origin
    for name, part in clip["controls"].items():
        try:
            if not _mismatch(Extent.declared(clip, origin), Extent.declared(part, origin), clip):
                continue
            # A header also counts the frames that an edit list hides.
            exact = [Extent.of(Reel(each, origin)) for each in (clip, part)]
        except UserError:
            continue
        require_aligned(example, name, *exact)


def require_aligned(example: Example, name: str, clip: Extent, control: Extent) -> None:
    if problem := _mismatch(clip, control, example.clips[0]):
        place = example.clips[0]["controls"][name].get("path", "in it")
        raise UserError(
            f"{example.origin}: the {name} control {place} {problem}. Make it again from that "
            "clip, frame for frame, or remove the row."
        )


def _mismatch(clip: Extent, control: Extent, part: dict[str, Any]) -> str | None:
    ends = [window.get("end", math.inf) + 1 for window in part.get("windows") or [{}]]
    if control.frames < (needed := min(clip.frames, max(ends))):
        return f"has {control.frames} frames, but its clip needs {needed}"
    # With as many frames, it is only the rate that a tool wrote wrongly.
    if control.frames != clip.frames and not math.isclose(control.fps, clip.fps, rel_tol=TOLERANCE):
        timings = (f"{each.frames} frames at {each.fps:.4g} fps" for each in (control, clip))
        return "has {}, but its clip {}".format(*timings)
    (width, height), (across, down) = control.sides, clip.sides
    if not math.isclose(width / height, across / down, rel_tol=TOLERANCE):
        return f"is {width} x {height}, which is not the shape of its clip, {across} x {down}"
    return None
