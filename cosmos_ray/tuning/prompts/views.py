"""How a row's images and videos are shown to the endpoint."""

import base64
import io
import itertools
import math
import mimetypes
from typing import Any, NamedTuple

from PIL import Image

from cosmos_ray.errors import UserError
from cosmos_ray.media import opened, read_image, read_video
from cosmos_ray.protocols.batch import Messages
from cosmos_ray.tuning.prompts.rows import Question, Splits, parts_of
from cosmos_ray.tuning.prompts.settings import PromptSettings

LOSSLESS_PIXELS = 2**20  # a larger PNG soon passes an endpoint's limit on requests
_EVERY_FRAME_FPS = 1e6


class View(NamedTuple):
    max_frames: int | None = None  # None sends a video's file, for the endpoint to sample
    max_pixels: int | None = None

    def __str__(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self._asdict().items() if value)

    def turns_of(self, question: Question) -> Messages:
        origin = question.example.origin
        return [
            {"role": t["role"], "content": [n for p in parts_of(t) for n in self._parts(p, origin)]}
            for t in question.turns
        ]

    def _parts(self, part: dict[str, Any], origin: str) -> list[dict[str, Any]]:
        if part["type"] == "text":
            return [part]
        if part["type"] == "image":
            return [self._image(read_image(part, origin))]
        if self.max_frames:
            frames = read_video(part, origin, _EVERY_FRAME_FPS, self.max_frames).frames
            return list(map(self._image, frames[: self.max_frames]))
        kind = mimetypes.guess_type(part.get("path", ""))[0] or ""
        with opened(part, origin) as file:
            return [
                _inline("video", kind if kind.startswith("video/") else "video/mp4", file.read())
            ]

    def _image(self, image: Image.Image) -> dict[str, Any]:
        if (scale := math.sqrt((self.max_pixels or math.inf) / math.prod(image.size))) < 1:
            image = image.resize([max(int(side * scale), 1) for side in image.size])
        kind, file = "png" if math.prod(image.size) <= LOSSLESS_PIXELS else "jpeg", io.BytesIO()
        image.save(file, kind, quality=95)
        return _inline("image", f"image/{kind}", file.getvalue())


def views_for(settings: PromptSettings, splits: Splits) -> list[View]:
    """The first is the baseline's."""
    shown = {kind for rows in splits.values() for each in rows for kind in each.shows}
    if settings.max_frames and "video" not in shown:
        raise UserError("--max-frames has no effect: no row has a video. Remove it.")
    if settings.max_pixels and "video" in shown and not settings.max_frames:
        raise UserError("--max-pixels cannot shrink a video that is sent whole. Add --max-frames.")
    if settings.max_pixels and not shown:
        raise UserError("--max-pixels has no effect: no row has an image or a video. Remove it.")
    if settings.reflection_images and not ("image" in shown or settings.max_frames):
        raise UserError("--reflection-images needs rows with images, or videos and --max-frames.")
    choices = itertools.product(settings.max_frames or [None], settings.max_pixels or [None])
    return list(dict.fromkeys(itertools.starmap(View, choices)))


def _inline(medium: str, kind: str, data: bytes) -> dict[str, Any]:
    url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": f"{medium}_url", f"{medium}_url": {"url": url}}
