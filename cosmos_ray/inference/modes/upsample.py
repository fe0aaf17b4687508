"""What the upsampler is asked for a scene."""

from typing import Any

from PIL import Image

from cosmos_ray.inference.modes.scene import Scene
from cosmos_ray.inference.modes.wording import ratio_of
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.upsampling import Draft

_SAMPLING = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "presence_penalty",
)


def draft_of(scene: Scene) -> Draft:
    form = (scene.width, scene.height, ratio_of(scene), round(scene.fps), scene.frames)
    if scene.frames == 1:
        return Draft(scene.sample.prompt, "text2image", *form)
    if scene.pictures is None or scene.controls:
        return Draft(scene.sample.prompt, "text2video", *form)
    return Draft(scene.sample.prompt, "image2video", *form, Image.fromarray(scene.pictures[0]))


def sampling_of(sample: Sample) -> dict[str, Any]:
    return {key: getattr(sample, f"prompt_upsampler_{key}") for key in _SAMPLING}
