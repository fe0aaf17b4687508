"""What the upsampler is asked."""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any, Literal

from PIL import Image

from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.inference.upsampling.settings import UpsamplerSettings
from cosmos_ray.protocols.batch import Messages
from cosmos_ray.storage import locate
from cosmos_ray.storage.text import read_text

TEMPLATES = Path(__file__).with_name("templates")
LONGEST_SIDE = 1280  # of the image that is shown
_IMAGE_NOTE = (
    "The video opens on the attached picture. Take the looks of everything from the picture, and "
    "what happens next from the request."
)


@dataclass(frozen=True)
class Draft:
    prompt: str
    kind: Literal["text2image", "text2video", "image2video"]
    width: int
    height: int
    aspect_ratio: str
    fps: int
    num_frames: int
    image: Image.Image | None = None

    @property
    def seconds(self) -> int:
        return int(self.num_frames // self.fps)

    @property
    def metadata(self) -> dict[str, Any]:
        """The caption's fields that are not the model's to choose."""
        size = {"resolution": {"H": self.height, "W": self.width}}
        timing = {"duration": f"{self.seconds}s", "fps": self.fps}
        shape = size | {"aspect_ratio": self.aspect_ratio}
        return shape if self.kind == "text2image" else shape | timing


def request_for(draft: Draft, settings: UpsamplerSettings, fields: str | None = None) -> Messages:
    """`fields` names a file to show in place of the built-in outline of a caption."""
    medium = "image" if draft.kind == "text2image" else "video"
    outline = json.loads((TEMPLATES / f"{medium}.json").read_text()) | draft.metadata
    values = {
        "nl_description": draft.prompt.strip(),
        "json_template": read_text(locate(fields)) if fields else json.dumps(outline, indent=1),
        "intro": "Working from the request below",
        "image_note": _IMAGE_NOTE if draft.kind == "image2video" else "",
        "resolution_ratio_dict": json.dumps(draft.metadata),
    }
    text = _filled(settings.template or str(TEMPLATES / f"{medium}.txt"), draft, values)
    images = [_image_part(draft.image)] if draft.image else []
    return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]


def _filled(name: str, draft: Draft, values: dict[str, str]) -> str:
    text = read_text(locate(name))
    for key, value in {
        "duration": f"{draft.seconds // 60}:{draft.seconds % 60:02}",
        "fps": draft.fps,
        "aspect_ratio": draft.aspect_ratio,
        "resolution_w": draft.width,
        "resolution_h": draft.height,
    }.items():
        text = text.replace(f"{{{key}}}", str(value))
    template = Template(text)
    for key in template.get_identifiers():
        if key not in values:
            hint = did_you_mean(key, values) or " Write $$ for a dollar sign."
            raise UserError(f"{name}: ${key} is not a placeholder.{hint}")
    if "nl_description" not in template.get_identifiers():
        raise UserError(f"{name}: write $nl_description where the prompt belongs.")
    return template.safe_substitute(values).strip()


def _image_part(image: Image.Image) -> dict[str, str]:
    shown, file = image.convert("RGB"), io.BytesIO()
    shown.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    shown.save(file, "JPEG", quality=95)
    return {"type": "image", "data": base64.b64encode(file.getvalue()).decode()}
