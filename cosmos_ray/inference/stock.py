"""The `diffusers` backend: the stock modular pipeline, one scene at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from diffusers import Cosmos3DistilledBlocks, Cosmos3OmniBlocks
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition
from PIL import Image

from cosmos_ray.errors import UserError
from cosmos_ray.inference.modes.scene import Result, Scene
from cosmos_ray.inference.modes.studio import OnStep, Studio, noise_for, require_finite
from cosmos_ray.inference.modes.wording import wording_of
from cosmos_ray.inference.samples.schema import ACTION_MODES
from cosmos_ray.video import Sound

_OF_TRANSFER = {
    *("control_guidance", "control_guidance_interval", "guidance_interval"),
    *("num_video_frames_per_chunk", "num_conditional_frames", "num_first_chunk_conditional_frames"),
}


class StockGenerator:
    def __init__(self, studio: Studio) -> None:
        self.timings: dict[str, float] = {}
        self._studio, parts = studio, studio.parts
        blocks = Cosmos3DistilledBlocks() if parts.card.sigmas else Cosmos3OmniBlocks()
        self._pipeline = blocks.init_pipeline()
        self._pipeline.update_components(
            transformer=parts.transformer.to(parts.device),
            vae=parts.vae,
            text_tokenizer=parts.tokenizer,
            default_use_system_prompt=parts.card.pipeline.get("default_use_system_prompt", True),
            **{"distilled_sigmas": list(parts.card.sigmas)} if parts.card.sigmas else {},
        )
        self._pipeline.disable_safety_checker()  # ours run around every backend
        self._pipeline.set_progress_bar_config(disable=True)

    def generate(self, scenes: Sequence[Scene], on_step: OnStep | None = None) -> list[Result]:
        return [self._generate(scene) for scene in scenes]

    def _generate(self, scene: Scene) -> Result:
        sample, studio = scene.sample, self._studio
        components: dict[str, Any] = {"scheduler": studio.schedule(sample).scheduler}
        if not studio.parts.card.sigmas:
            components["use_native_flow_schedule"] = studio.is_native(sample)
        if sample.enable_sound:
            components["sound_tokenizer"] = studio.parts.sound
        self._pipeline.update_components(**components)
        state = self._pipeline(**self._arguments(scene), output_type="pil")
        require_finite(latents := state.get("latents")[0])
        wave, action = state.get("sound"), state.get("action")
        return Result(
            np.stack(state.get("videos")),
            latents,
            None if wave is None else Sound(wave.float().cpu().numpy(), studio.sound.rate),
            action[0].float().numpy() if action else None,
        )

    def _arguments(self, scene: Scene) -> dict[str, Any]:
        sample, card = scene.sample, self._studio.parts.card
        words, pictures = wording_of(scene, card), _images(scene.pictures)
        arguments = {
            "prompt": words.prompt,
            "fps": scene.fps,
            "num_inference_steps": sample.num_steps,
            "guidance_scale": sample.guidance,
            "generator": noise_for(sample),
            "add_duration_template": False,
            "add_resolution_template": False,
        }
        if not card.sigmas:
            arguments["negative_prompt"] = words.negative
            arguments["enable_sound"] = sample.enable_sound or None
        if sample.model_mode in ACTION_MODES:
            return arguments | {"prompt": sample.prompt, "action": _action(scene, pictures)}
        arguments |= {"width": scene.width, "height": scene.height}
        if scene.controls:
            return arguments | {
                "control_videos": {name: _images(each) for name, each in scene.controls.items()},
                "video": pictures if sample.num_first_chunk_conditional_frames else None,
                **sample.model_dump(include=_OF_TRANSFER),
            }
        if pictures:
            arguments["video"] = pictures
            arguments["condition_frame_indexes_vision"] = sample.condition_frame_indexes_vision
        return arguments | {"num_frames": scene.frames}


def _images(frames: np.ndarray | None) -> list[Image.Image]:
    return [] if frames is None else [Image.fromarray(frame) for frame in frames]


def _action(scene: Scene, pictures: list[Image.Image]) -> CosmosActionCondition:
    sample = scene.sample
    try:
        action = CosmosActionCondition(
            "policy" if sample.model_mode == "wam" else sample.model_mode,
            sample.action_chunk_size,
            sample.domain_name,
            sample.image_size,
            None if scene.actions is None else torch.from_numpy(scene.actions),
            video=pictures,
            view_point=sample.view_point,
        )
    except ValueError as error:
        raise UserError(f"--backend diffusers: {error}") from None
    action.raw_action_dim = sample.raw_action_dim or action.raw_action_dim
    return action
