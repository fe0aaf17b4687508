"""A sample's fields, under Cosmos-Framework's names. `resolve` fills in what depends on others."""

import json
import re
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, NonNegativeInt

from cosmos_ray.config.base import Section, Text, listed, one_of
from cosmos_ray.config.controls import HINTS, LEVELS
from cosmos_ray.config.conventions import (
    MAX_PROMPT_CHARACTERS,
    Guidance,
    Interval,
    Seed,
    Steps,
    View,
)
from cosmos_ray.config.sizes import TIERS, Ratio, Side, Tier

IMAGE_MODES = ("text2image", "image2image")
VIDEO_MODES = ("text2video", "image2video", "video2video", "audio_image2video")
ACTION_MODES = ("forward_dynamics", "inverse_dynamics", "wam")
# The fields that are conventions too.
OF_A_POLICY = {"domain_name", "raw_action_dim", "action_chunk_size", "fps", "view_point"}
OF_A_POLICY |= {"num_steps", "guidance", "guidance_interval", "shift"}


def _template(**examples: float) -> AfterValidator:
    def check(text: str) -> str:
        for _, name, spec, _ in Formatter().parse(text):
            if name is not None and (name not in examples or re.search(r"\d{3}|\{", spec or "")):
                raise ValueError(f"it may hold only {{{'} and {'.join(examples)}}}")
        text.format(**examples)
        return text

    return AfterValidator(check)


def _inside_the_output(name: str) -> str:
    parts = (name := name.strip()).split("/")
    if {"", ".", ".."} & set(parts) or re.search(r"[\x00-\x1f\\]", name):
        raise ValueError(f"{name!r} cannot name a folder inside the output folder")
    if max(len(part.encode()) for part in parts) > 255 or name == "benchmark.json":
        raise ValueError(f"{name!r:.80} is too long or taken")
    return name


def _serialized(prompt: Any) -> Any:
    return json.dumps(prompt, default=str) if isinstance(prompt, dict) else prompt


def _between(low: float, high: float) -> Any:
    return Field(ge=low, le=high)


Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS), BeforeValidator(_serialized)]
Frames = Annotated[int, _between(1, 100_000)]
Duration = Annotated[str, _template(duration=1.0, fps=24.0)]
Size = Annotated[str, _template(height=1, width=1)]
Mode = Annotated[str, one_of(*IMAGE_MODES, *VIDEO_MODES, *ACTION_MODES, "reasoner", policy="wam")]
Temperature = Annotated[float, _between(0, 100)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]
Repetition = Annotated[float, Field(gt=0, le=100)]
Presence = Annotated[float, _between(-2, 2)]
NewTokens = Annotated[int, _between(1, 2**20)]


class Common(Section):
    name: Annotated[Text, Field(max_length=600), AfterValidator(_inside_the_output)] = "sample"
    model_mode: Mode | None = None
    seed: Seed | None = None
    num_outputs: Annotated[int, _between(1, 10_000)] = 1
    output_dir: str = ""  # set from -o
    model: str = ""  # only a server has several
    extra: dict[str, JsonValue] = {}
    defaults_file: Text | None = None
    prompt: Prompt = ""
    prompt_path: Text | None = None
    system_prompt: Prompt | None = None
    vision_path: Text | None = None
    autoregressive: Literal[False] = False


class Diffusion(Section):
    negative_prompt: Prompt | None = None
    negative_prompt_file: Text | None = None
    fps: Annotated[int, _between(1, 1000)] | None = None
    num_steps: Steps = 35
    guidance: Guidance = 6.0
    shift: Annotated[float, Field(gt=0, le=1000)] = 10.0
    guidance_interval: Interval | None = None
    normalize_cfg: bool = False
    sigma_max: Annotated[float, Field(gt=0.002, le=1e6)] = 80.0
    video_save_quality: Annotated[int, _between(0, 10)] = 10
    image_save_quality: Annotated[int, _between(0, 100)] = 95
    enable_sound: bool = False
    sound_path: Text | None = None


class Canvas(Section):
    """Not for actions, whose size and prompt follow from their input."""

    resolution: Tier | None = None
    aspect_ratio: Ratio | None = None
    width: Side | None = None
    height: Side | None = None
    num_frames: Frames | None = None
    duration_template: Duration | None = None
    resolution_template: Size | None = None
    inverse_duration_template: Duration | None = None
    inverse_resolution_template: Size | None = None
    negative_metadata_mode: Annotated[str, one_of("none", "same", "inverse")] = "none"
    negative_prompt_keep_metadata: bool = True


class Continuation(Section):
    condition_frame_indexes_vision: Annotated[tuple[NonNegativeInt, ...], listed()] = ()
    condition_video_keep: Annotated[str, one_of("first", "last")] = "first"


class Action(Section):
    domain_name: Annotated[Text, AfterValidator(lambda name: name.strip().lower())] | None = None
    domain_id: NonNegativeInt | None = None
    raw_action_dim: Annotated[int, Field(ge=1)] | None = None
    action_path: Text | None = None
    action_chunk_size: Annotated[int, _between(1, 10_000)] = 16
    image_size: Annotated[int, AfterValidator(int), one_of(*TIERS)] = 256
    view_point: View = "ego_view"
    state: Annotated[tuple[float, ...], listed(), Field(max_length=4096)] = ()


class Hint(Section):
    control_path: Text | None = None
    weight: Annotated[float, Field(ge=0)] = 1.0


class EdgeHint(Hint):
    preset_edge_threshold: Annotated[str, one_of(*LEVELS)] = "medium"


class BlurHint(Hint):
    preset_blur_strength: Annotated[str, one_of("none", *LEVELS)] = "medium"


class Transfer(Section):
    edge: EdgeHint | None = None
    blur: BlurHint | None = None
    depth: Hint | None = None
    seg: Hint | None = None
    wsm: Hint | None = None
    control_guidance: Annotated[float, _between(0, 100)] = 1.0
    control_guidance_interval: Interval | None = None
    num_video_frames_per_chunk: Frames = 93
    num_conditional_frames: NonNegativeInt = 1
    num_first_chunk_conditional_frames: NonNegativeInt = 0
    max_frames: Frames = 5000
    show_control_condition: bool = False
    show_input: bool = False
    share_vision_temporal_positions: bool = True
    emphasize_control_in_prompt: bool = True

    @property
    def hints(self) -> dict[str, Hint]:
        return {name: hint for name in HINTS if (hint := getattr(self, name))}


class Reasoning(Section):
    max_new_tokens: NewTokens = 1024
    do_sample: bool = False
    temperature: Temperature = 1.0
    top_k: TopK | None = None
    top_p: TopP | None = None
    repetition_penalty: Repetition = 1.0
    presence_penalty: Presence = 0.0
    video_fps: Annotated[float, Field(gt=0, le=1000)] | None = None


class Upsampling(Section):
    prompt_upsampling: bool = False
    prompt_upsampler_max_tokens: NewTokens = 20_000
    prompt_upsampler_temperature: Temperature = 0.7
    prompt_upsampler_top_p: TopP = 0.8
    prompt_upsampler_top_k: TopK = 20
    prompt_upsampler_repetition_penalty: Repetition = 1.0
    prompt_upsampler_presence_penalty: Presence = 1.5
    prompt_upsampler_seed: Seed = 3407


class Sample(Upsampling, Reasoning, Transfer, Action, Continuation, Canvas, Diffusion, Common):
    @property
    def inputs(self) -> dict[str, str]:
        """The media that it reads, by role."""
        action = self.action_path if self.model_mode == "forward_dynamics" else None
        named = {"vision": self.vision_path, "sound": self.sound_path, "action": action}
        named |= {name: hint.control_path for name, hint in self.hints.items()}
        return {role: path for role, path in named.items() if path}

    def key_of(self, role: str) -> str:
        return f"{role}.control_path" if role in self.hints else f"{role}_path"

    def reading(self, files: dict[str, str]) -> Self:
        """With these files in place of its inputs."""
        moved: dict[str, Any] = {f"{role}_path": files[role] for role in files.keys() - self.hints}
        for name in files.keys() & self.hints:
            moved[name] = self.hints[name].model_copy(update={"control_path": files[name]})
        return self.model_copy(update=moved)

    @property
    def groups(self) -> list[type[Section]]:
        """Of the fields that have an effect on it."""
        if self.model_mode == "reasoner":
            return [Common, Reasoning]
        if self.model_mode in ACTION_MODES:
            return [Common, Diffusion, Action]
        groups: list[type[Section]] = [Common, Diffusion, Canvas]
        groups += [Upsampling] * self.prompt_upsampling
        if self.hints:
            return [*groups, Transfer]
        return groups + [Continuation] * bool(self.vision_path and self.model_mode in VIDEO_MODES)
