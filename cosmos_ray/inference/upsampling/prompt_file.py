"""Turn a file of prompts into one sample file each."""

import json
from dataclasses import dataclass, replace

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.inference.endpoint import Endpoint
from cosmos_ray.inference.upsampling.reply import caption_in, is_upsampled, negative_prompt_in
from cosmos_ray.inference.upsampling.request import Draft, request_for
from cosmos_ray.inference.upsampling.settings import UpsamplerSettings
from cosmos_ray.media import read_image
from cosmos_ray.storage import locate
from cosmos_ray.storage.text import read_text, suffix_of

_FOR_THE_ENDPOINT = ("http://", "https://", "data:")


@dataclass(frozen=True)
class Line:
    origin: str
    prompt: str
    image: str | None


def read_prompts(name: str, image: str | None, image_list: str | None) -> list[Line]:
    if not (prompts := _entries(name)):
        raise UserError(f"--input: {name} is empty. Write one prompt on each line.")
    if suffix_of(locate(name)) in (".csv", ".tsv") or any(map(_is_json_row, prompts.values())):
        raise UserError(f"--input: {name} holds rows or samples. Write one prompt on each line.")
    if not image_list:
        found = _located(image, "--image-url") if image else None
        return [Line(origin, prompt, found) for origin, prompt in prompts.items()]
    images = [_located(entry, origin) for origin, entry in _entries(image_list).items()]
    if len(images) != len(prompts):
        raise UserError(f"--image-list: {len(images)} images for {len(prompts)} prompts.")
    return list(map(Line, prompts, prompts.values(), images))


def sample_for(
    line: Line, blank: Draft, endpoint: Endpoint, settings: UpsamplerSettings, fields: str | None
) -> dict[str, str]:
    if is_upsampled(line.prompt):
        return {"prompt": line.prompt}
    draft, linked = replace(blank, prompt=line.prompt), []
    if line.image and line.image.startswith(_FOR_THE_ENDPOINT):
        linked = [{"type": "image_url", "image_url": {"url": line.image}}]
    elif line.image:
        draft = replace(draft, image=read_image({"type": "image", "path": line.image}, line.origin))
    messages = request_for(draft, settings, fields)
    messages[-1]["content"][:0] = linked
    for _ in range(endpoint.attempts):
        reply = endpoint.ask(messages)
        try:
            sample = {"prompt": json.dumps(caption_in(reply) | draft.metadata)}
        except RunError as error:
            failure = error
            continue
        negative = negative_prompt_in(reply)
        return sample | ({"negative_prompt": negative} if negative else {})
    raise failure


def _is_json_row(line: str) -> bool:
    """Or the start of indented JSON. A caption on one line is a prompt."""
    return line in ("[", "{") or (is_upsampled(line) and '"prompt":' in line)


def _entries(name: str) -> dict[str, str]:
    numbered = enumerate(read_text(locate(name)).split("\n"), 1)
    return {f"{name}, line {number}": line.strip() for number, line in numbered if line.strip()}


def _located(image: str, origin: str) -> str:
    image = image.strip('"')  # as Windows copies a path
    if image.startswith(_FOR_THE_ENDPOINT):
        return image
    if not (path := locate(image, origin)).is_file():
        raise UserError(f"{origin}: there is no image {path}.")
    return str(path)
