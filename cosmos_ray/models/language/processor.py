"""A vision-language model's processor, under the run's frame rate, frame count and pixel budget."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image
from transformers import AutoProcessor
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from cosmos_ray.config.sections import MediaSettings
from cosmos_ray.config.validate import validate
from cosmos_ray.errors import UserError
from cosmos_ray.media import Clip, read_image, read_video
from cosmos_ray.models.source import MEDIA_RECORD, remembered_media
from cosmos_ray.protocols.batch import Messages
from cosmos_ray.protocols.tokens import Ids, Media

DEFAULTS = {"fps": 2.0, "max_frames": 32}

Shown = Image.Image | Clip


def media_parts(messages: Messages) -> list[dict[str, Any]]:
    lists = [m["content"] for m in messages if not isinstance(m["content"], str)]
    return [part for parts in lists for part in parts if part["type"] != "text"]


def media_settings(folder: Path, asked: MediaSettings) -> MediaSettings:
    """The recipe's, else those that an export remembers, else the defaults."""
    chosen = remembered_media(folder, asked).model_dump(exclude_none=True)
    return validate(MediaSettings, DEFAULTS | chosen)


class Processor:
    def __init__(self, folder: Path, asked: MediaSettings) -> None:
        try:
            self._library = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            self._images = self._library.image_processor
        except (OSError, ValueError, ImportError, AttributeError) as error:
            reason = str(error).strip().splitlines()[0]
            raise UserError(f"Cannot load an image processor from {folder}: {reason}") from None
        videos = getattr(self._library, "video_processor", None)
        native = videos is not None and "pixel_values_videos" in videos.model_input_names
        self._videos: Any = videos if native else None  # the others get frames as images
        self._settings = media_settings(folder, asked)
        self._by_area = hasattr(self._images, "merge_size")  # its `size` counts pixels
        self._tiles = hasattr(self._images, "do_image_splitting")
        self._configure()
        template = self._library.chat_template or self._library.tokenizer.chat_template
        self.template = template["default"] if isinstance(template, dict) else template
        marks = (getattr(self._library, f"{kind}_token", None) for kind in ("image", "video"))
        self.marks = [str(mark) for mark in marks if mark]

    def decode(self, messages: Messages, origin: str) -> list[Shown]:
        """A video's part may name its own `fps`."""
        fps, frames = self._settings.fps, self._settings.max_frames
        assert fps and frames
        return [
            read_image(p, origin)
            if p["type"] == "image"
            else read_video(p, origin, p.get("fps", fps), frames)
            for p in media_parts(messages)
        ]

    def for_template(self, messages: Messages, shown: Sequence[Shown]) -> Messages:
        """With a bare part for each picture. Before decoding, a video counts as one frame."""
        counts = iter([len(each.frames) if isinstance(each, Clip) else 1 for each in shown])

        def bare(part: dict[str, Any]) -> list[dict[str, Any]]:
            if part["type"] == "text":
                return [part]
            count = next(counts, 1)
            native = part["type"] == "video" and self._videos
            return [{"type": "video"}] if native else [{"type": "image"}] * count

        return [
            message
            if isinstance(content := message["content"], str)
            else message | {"content": [new for part in content for new in bare(part)]}
            for message in messages
        ]

    def process(self, text: str, shown: Sequence[Shown], messages: Messages) -> tuple[Ids, Media]:
        """The text's ids with its placeholders expanded. Raises ValueError for unusable media."""
        clips = [each for each in shown if isinstance(each, Clip)]
        options: dict[str, Any] = {"return_mm_token_type_ids": True} if self._by_area else {}
        if clips and self._videos:
            options |= self._video_options(clips)
            shown = [each for each in shown if not isinstance(each, Clip)]
        elif clips and self._tiles:
            options["do_image_splitting"] = False  # a frame is one tile
        images = [i for each in shown for i in (each.frames if isinstance(each, Clip) else [each])]
        if images:
            options["images"] = [list(map(self._within_budget, images))]
        made = self._library(text=[text], add_special_tokens=False, return_tensors="pt", **options)
        arrays = {name: tensor.numpy() for name, tensor in made.items() if name != "attention_mask"}
        ids = arrays.pop("input_ids")[0]
        types = {name: arrays.pop(name)[0] for name in list(arrays) if "token_type" in name}
        if "pixel_attention_mask" in arrays:  # an eighth of the size
            arrays["pixel_attention_mask"] = arrays["pixel_attention_mask"].astype(bool)
        key = xxhash.xxh3_128_hexdigest(json.dumps(media_parts(messages)).encode())
        return ids, Media(key, arrays, {name: np.trim_zeros(t, "b") for name, t in types.items()})

    def save(self, folder: Path) -> None:
        self._library.save_pretrained(folder)
        (folder / MEDIA_RECORD).write_text(self._settings.model_dump_json(exclude_none=True))

    def _configure(self) -> None:
        """On the library's own objects, so that the saved processor does the same."""
        settings, images, videos = self._settings, self._images, self._videos
        if videos is not None and hasattr(videos, "max_frames"):
            videos.fps, videos.max_frames = settings.fps, settings.max_frames
        if getattr(videos, "cap_pixels_per_frame", False) is None:
            videos.cap_pixels_per_frame = False  # its present meaning, without the warning
        if not (pixels := settings.max_pixels):
            return
        if self._tiles:
            tile = images.max_image_size["longest_edge"]
            across = max(math.isqrt(pixels) // tile, 1)
            images.size = SizeDict(longest_edge=across * tile)
            images.do_image_splitting = across > 1
        elif self._by_area:
            images.size = _bounded(images.size, pixels)
            if videos is not None:
                videos.size = self._video_size(settings.max_frames or 1)

    def _video_size(self, frames: int) -> SizeDict:
        pixels = self._settings.max_pixels or 0
        by_frame = type(self._videos).__name__.startswith("Qwen2")  # later ones bound the clip
        return _bounded(self._videos.size, pixels if by_frame else pixels * frames)

    def _video_options(self, clips: Sequence[Clip]) -> dict[str, Any]:
        options: dict[str, Any] = {"do_sample_frames": False, "return_metadata": True}
        options["video_metadata"] = [
            VideoMetadata(c.total, c.fps, duration=c.total / c.fps, frames_indices=list(c.indices))
            for c in clips
        ]
        if self._by_area and self._settings.max_pixels:
            options["size"] = dict(self._video_size(min(len(clip.frames) for clip in clips)))
        videos = [np.stack([np.asarray(self._within_budget(f)) for f in c.frames]) for c in clips]
        return {"videos": videos, "videos_kwargs": options}

    def _within_budget(self, image: Image.Image) -> Image.Image:
        """For the processors that take no budget themselves."""
        scale = math.sqrt((self._settings.max_pixels or math.inf) / (image.width * image.height))
        if self._by_area or self._tiles or scale >= 1:
            return image
        return image.resize((max(int(image.width * scale), 1), max(int(image.height * scale), 1)))


def _bounded(size: SizeDict, pixels: int) -> SizeDict:
    return SizeDict(shortest_edge=min(size.shortest_edge, pixels), longest_edge=pixels)
