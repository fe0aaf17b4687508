"""The text that Cosmos3 is conditioned on. Its fixed wording comes from Diffusers."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from diffusers import Cosmos3OmniModularPipeline, Cosmos3OmniPipeline
from diffusers.modular_pipelines.cosmos import encoders
from diffusers.pipelines.cosmos import pipeline_cosmos3_omni

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.models.cosmos3.captions import as_caption

SYSTEM = {
    "image": pipeline_cosmos3_omni._SYSTEM_PROMPT_IMAGE,
    "video": pipeline_cosmos3_omni._SYSTEM_PROMPT_VIDEO,
    "transfer": encoders._SYSTEM_PROMPT_TRANSFER,
    "edit": "You are a helpful assistant who will change an image as the user asks.",
}
# Diffusers has no wording for these.
MORE_VIEWS = {
    "top_down_2d_view": "This video shows a flat scene from directly above.",
    "video_game_view": "This video is recorded from a video game.",
}
EMPHASIS = "In every frame, keep each shape, place and movement as the {hints} control has it."


def template(subject: str, inverse: bool) -> str:
    """`subject` is duration, image_resolution or video_resolution."""
    return getattr(Cosmos3OmniModularPipeline, f"{'inverse_' * inverse}{subject}_template")


def usual_system(pipeline: dict[str, Any], kind: str) -> str | None:
    """A checkpoint that goes without one still has it for transfer and edits."""
    used = kind in ("transfer", "edit") or pipeline.get("default_use_system_prompt", True)
    return SYSTEM[kind] if used else None


def size_sentences(
    width: int,
    height: int,
    frames: int,
    fps: float,
    inverse: bool = False,
    own: Sequence[str | None] = (None, None),
) -> list[str]:
    """`own` are templates to use for the duration and for the resolution."""
    subjects = "duration", "video_resolution" if frames > 1 else "image_resolution"
    length, size = (
        template(subject, inverse) if mine is None else mine
        for subject, mine in zip(subjects, own, strict=True)
    )
    return [
        length.format(duration=frames / fps, fps=fps) if frames > 1 else "",
        size.format(height=height, width=width),
    ]


def described(
    prompt: str, sentences: list[str], width: int, height: int, ratio: str, frames: int, fps: float
) -> str:
    """Words get the sentences, and a structured caption gets keys that say the same."""
    if (caption := as_caption(prompt)) is None:
        return with_sentences(prompt, *sentences)
    return with_metadata(caption, width, height, ratio, frames, fps)


def emphasized(prompt: str, hints: Collection[str]) -> str:
    return f"{prompt.rstrip()} {EMPHASIS.format(hints=', '.join(hints))}" if hints else prompt


def with_sentences(text: str, *sentences: str) -> str:
    for sentence in filter(None, sentences):
        text = f"{opening}. {sentence}" if (opening := text.rstrip(".")) else sentence
    return text


def with_metadata(
    caption: dict[str, Any], width: int, height: int, ratio: str, frames: int, fps: float
) -> str:
    size = {"resolution": {"H": height, "W": width}, "aspect_ratio": ratio}
    timing = {"duration": f"{int(frames / fps)}s", "fps": float(fps)}
    if frames == 1:
        return json.dumps({key: caption[key] for key in caption if key not in timing} | size)
    return json.dumps(caption | timing | size)


def for_action(
    task: str, view: str, width: int, height: int, frames: int, fps: float, cameras: str = ""
) -> str:
    stock = Cosmos3OmniPipeline._build_action_json_prompt(
        task,
        view_point=None if view in MORE_VIEWS else view,
        num_frames=frames,
        fps=fps,
        height=height,
        width=width,
    )
    framing = {"cinematography": {"framing": MORE_VIEWS[view]}} if view in MORE_VIEWS else {}
    caption = framing | json.loads(stock)
    if cameras:
        caption["cinematography"]["framing"] += f" {cameras}"
    return json.dumps(caption)


def for_action_as_text(
    task: str, view: str, width: int, height: int, frames: int, fps: float, cameras: str = ""
) -> str:
    return with_sentences(
        task,
        (pipeline_cosmos3_omni._ACTION_VIEWPOINT_TEMPLATES | MORE_VIEWS)[view],
        cameras,
        template("duration", False).format(duration=int(frames / fps), fps=fps),
        template("video_resolution", False).format(height=height, width=width),
    )


def for_policy(task: str, rules: Conventions, width: int, height: int) -> str:
    write = for_action if rules.format_prompt_as_json else for_action_as_text
    timing = rules.action_chunk_size + 1, rules.fps
    return write(task, rules.view_point, width, height, *timing, rules.view_description)


def token_ids(tokenizer: Any, text: str, system: str | None) -> tuple[int, ...]:
    turns = [{"role": "system", "content": system}] * bool(system)
    chat = tokenizer.apply_chat_template(
        [*turns, {"role": "user", "content": text}],
        add_generation_prompt=True,
        add_vision_id=False,
        return_dict=True,
    )
    start = tokenizer.convert_tokens_to_ids("<|vision_start|>")
    return (*chat.input_ids, tokenizer.eos_token_id, start)
