"""Rewrite short prompts as Cosmos3's JSON captions, through an OpenAI-style endpoint."""

import argparse
import json
import math
import os
from collections.abc import Callable
from typing import Any

from cosmos_ray.config.sizes import RATIOS, TIERS, size_of
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.progress import Console
from cosmos_ray.storage import locate, names_in, write_atomically
from cosmos_ray.storage.workdir import refuse_as_output

MODES = ("text2image", "text2video", "image2video", "posttrain_image2video")
SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "min_p")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="FILE", help="one prompt on each line")
    add("--output", required=True, metavar="DIR", help="gets prompt_0.json and so on")
    add("--mode", required=True, choices=MODES)
    add("--resume", action="store_true", help="keep the files in DIR, and write the missing ones")
    for name in ("endpoint-url", "model", "api-token", "prompt-template", "json-template"):
        variable = f"PROMPT_UPSAMPLER_{name.upper().replace('-', '_')}"
        add(f"--{name}", default=os.environ.get(variable), help=f"default: ${variable}")
    images = parser.add_mutually_exclusive_group()
    images.add_argument("--image-url", metavar="IMAGE", help="a path or URL, for all prompts")
    images.add_argument("--image-list", metavar="FILE", help="a path or URL for each prompt")
    shown = "default: %(default)s"
    add("--resolution", default="480", choices=TIERS, help=shown)
    add("--aspect-ratio", default="16,9", choices=RATIOS, metavar="W,H", help=shown)
    for name, default, kind in (
        ("duration", "5s", _at_least(1, lambda text: int(text.removesuffix("s")))),
        ("fps", 24, _at_least(1, int)),
        ("timeout-s", 300, _at_least(0.1, float)),
        ("max-retries", 5, _at_least(1, int)),
        ("retry-base-delay-s", 1, _at_least(0, float)),
        ("max-tokens", 8192, _at_least(1, int)),
        ("top-k", 20, _at_least(-1, int, optional=True)),
        *((n, None, _at_least(0, float, optional=True)) for n in ("temperature", "top-p", "min-p")),
    ):
        add(f"--{name}", default=default, type=kind, metavar="N", help=shown)


def run(arguments: argparse.Namespace) -> int:
    from cosmos_ray.inference.upsampling import Draft, UpsamplerSettings
    from cosmos_ray.inference.upsampling.prompt_file import read_prompts, sample_for
    from cosmos_ray.inference.upsampling.request import TEMPLATES

    if not arguments.endpoint_url:
        raise UserError("Name the endpoint with --endpoint-url or PROMPT_UPSAMPLER_ENDPOINT_URL.")
    kind = arguments.mode.removeprefix("posttrain_")
    if (kind == "image2video") != bool(arguments.image_url or arguments.image_list):
        verb = "needs" if kind == "image2video" else "takes no"
        raise UserError(f"--mode {arguments.mode} {verb} --image-url or --image-list.")
    template, fields = arguments.prompt_template or None, arguments.json_template
    if kind != arguments.mode:
        template = template or str(TEMPLATES / "posttrain.txt")
        fields = fields or str(TEMPLATES / "posttrain.json")
    settings = UpsamplerSettings(
        endpoint_url=arguments.endpoint_url, model=arguments.model or None, template=template
    )
    endpoint = settings.endpoint(
        {key: getattr(arguments, key) for key in SAMPLING},
        token=arguments.api_token,
        timeout_s=arguments.timeout_s,
        attempts=arguments.max_retries,
        first_pause_s=arguments.retry_base_delay_s,
    )
    ratio, fps = arguments.aspect_ratio, arguments.fps
    width, height = size_of(arguments.resolution, ratio)
    blank = Draft("", kind, width, height, ratio, fps, arguments.duration * fps)
    lines = read_prompts(arguments.input, arguments.image_url, arguments.image_list)
    wanted = {f"prompt_{index}.json": line for index, line in enumerate(lines)}

    folder = locate(arguments.output, "--output")
    refuse_as_output(folder, "--output")
    if folder.is_file():
        raise UserError(f"--output: {folder} is a file. Name a folder.")
    if (kept := wanted.keys() & names_in(folder)) and not arguments.resume:
        raise UserError(f"--output: {folder} has {min(kept)}. Add --resume, or choose another.")
    folder.mkdir(parents=True, exist_ok=True)
    with Console() as console:
        for name in (name for name in wanted if name not in kept):
            console.doing(f"upsampling {wanted[name].origin}")
            try:
                sample = sample_for(wanted[name], blank, endpoint, settings, fields)
            except RunError as error:
                raise RunError(f"{wanted[name].origin}: {error} Then add --resume.") from None
            write_atomically(folder / name, json.dumps(sample, indent=2) + "\n")
            console.say(f"wrote {folder / name}")
        console.say(f"done: {len(wanted) - len(kept)} written, {len(kept)} kept")
    return 0


def _at_least(low: float, parse: Callable[[str], float], optional: bool = False) -> Any:
    def number(text: str) -> float | None:
        if optional and text.lower() in ("none", "null"):
            return None
        if not low <= (value := parse(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite, and {low} or more")
        return value

    return number
