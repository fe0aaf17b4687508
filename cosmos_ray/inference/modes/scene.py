"""A sample with its media read and its size known: what every backend starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from cosmos_ray.config.sizes import canvas_for, whole_latents
from cosmos_ray.errors import UserError
from cosmos_ray.inference.inputs import read_actions
from cosmos_ray.inference.samples.schema import (
    ACTION_MODES,
    VIDEO_MODES,
    BlurHint,
    EdgeHint,
    Hint,
    Sample,
)
from cosmos_ray.models.cosmos3 import controls
from cosmos_ray.models.cosmos3.fitting import covering, for_editing
from cosmos_ray.video import Sound, read_frames

DEFAULT_FPS = 24


@dataclass(frozen=True)
class Scene:
    sample: Sample
    width: int
    height: int
    frames: int  # that are generated at once
    fps: float
    pictures: np.ndarray | None = None  # bytes [T, H, W, 3]; of that size, except for actions
    controls: dict[str, np.ndarray] = field(default_factory=dict)
    actions: np.ndarray | None = None
    sound_file: str | None = None
    robot: "Robot | None" = None


@dataclass(frozen=True)
class Robot:
    """What a policy adds to a `wam` sample. Its picture is taken at its size, unrounded."""

    state: np.ndarray  # [T, D], shown as the actions that came before; T may be 0
    caption: str  # the whole prompt
    watches: bool  # whether the video is decoded


@dataclass(frozen=True)
class Result:
    frames: np.ndarray
    latents: Tensor  # of the last chunk
    sound: Sound | None = None
    action: np.ndarray | None = None


def read_scene(sample: Sample, files: Mapping[str, str]) -> Scene:
    """`files` are local copies of the sample's inputs."""
    sizes = (sample.width or 0, sample.height or 0, sample.num_frames or 1)
    scene = Scene(sample, *sizes, sample.fps or DEFAULT_FPS, sound_file=files.get("sound"))
    if sample.hints:
        return _with_controls(scene, files)
    if sample.model_mode in ACTION_MODES:
        return _with_actions(scene, files)
    if "vision" not in files:
        return scene
    given = max(sample.condition_frame_indexes_vision, default=0) * 4 + 1
    last = sample.condition_video_keep == "last"
    pictures = read_frames(files["vision"], "vision_path", given, last).frames
    if scene.width:
        return replace(scene, pictures=covering(pictures, scene.width, scene.height))
    picture = for_editing(pictures[0])
    return replace(scene, width=picture.shape[1], height=picture.shape[0], pictures=picture[None])


def _with_actions(scene: Scene, files: Mapping[str, str]) -> Scene:
    sample, actions = scene.sample, None
    watched = scene.frames if sample.model_mode == "inverse_dynamics" else 1
    footage = read_frames(files["vision"], "vision_path", watched)
    if watched > 1 and footage.fps is None:
        raise UserError("vision_path: inverse_dynamics needs a video, not a picture.")
    down, across = (side // 16 * 16 for side in footage.frames.shape[1:3])
    if not (down and across):
        raise UserError("vision_path: its sides must be 16 pixels or more.")
    if "action" in files:
        actions = read_actions(files["action"], "action_path")
        if sample.raw_action_dim not in (None, actions.shape[1]):
            raise UserError(
                f"action_path: its rows have {actions.shape[1]} numbers, but {sample.domain_name} "
                f"has {sample.raw_action_dim}. Mend the file, or set raw_action_dim."
            )
        actions = actions[np.arange(sample.action_chunk_size).clip(max=len(actions) - 1)]
    width, height = canvas_for(str(sample.image_size), across, down)
    return replace(scene, width=width, height=height, pictures=footage.frames, actions=actions)


def _with_controls(scene: Scene, files: Mapping[str, str]) -> Scene:
    sample, fitted, rates = scene.sample, {}, []
    limit = sample.max_frames if sample.model_mode in VIDEO_MODES else 1
    for role in (role for role in ("vision", *sample.hints) if role in files):
        footage = read_frames(files[role], sample.key_of(role), limit)
        if not scene.width:
            down, across = footage.frames.shape[1:3]
            width, height = canvas_for(str(sample.resolution), across, down)
            scene = replace(scene, width=width, height=height)
        fitted[role] = covering(footage.frames, scene.width, scene.height)
        rates.append(footage.fps)
    videos = {
        name: fitted[name] if name in fitted else _derived(hint, fitted["vision"])
        for name, hint in sample.hints.items()
    }
    total = min(map(len, videos.values()))
    return replace(
        scene,
        frames=whole_latents(sample.num_video_frames_per_chunk) if total > 1 else 1,
        fps=sample.fps or next(filter(None, rates), DEFAULT_FPS),
        pictures=fitted.get("vision"),
        controls={name: video[:total] for name, video in videos.items()},
    )


def _derived(hint: Hint, frames: np.ndarray) -> np.ndarray:
    if isinstance(hint, EdgeHint):
        return controls.edges(frames, hint.preset_edge_threshold)
    assert isinstance(hint, BlurHint)
    return controls.blurred(frames, hint.preset_blur_strength)
