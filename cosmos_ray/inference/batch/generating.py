"""The generator's stage: from a sample's files to its pictures, sound and actions."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.inference.batch.records import Record
from cosmos_ray.inference.batch.stage import Guard
from cosmos_ray.inference.generator import generator_in, open_studio
from cosmos_ray.inference.jobs import Outcome, Setup
from cosmos_ray.inference.modes.actions import as_trained
from cosmos_ray.inference.modes.scene import Result, Scene, read_scene
from cosmos_ray.inference.modes.upsample import draft_of, sampling_of
from cosmos_ray.inference.modes.wording import wording_of
from cosmos_ray.inference.samples.schema import ACTION_MODES, VIDEO_MODES
from cosmos_ray.inference.spread import SpreadFlow
from cosmos_ray.inference.upsampling import ask_endpoint, cleaned, request_for
from cosmos_ray.models.cosmos3.fitting import mirrored_to
from cosmos_ray.models.robots.spaces import denormalised
from cosmos_ray.video import Sound, write_image, write_video


class Generating:
    def __init__(
        self, setup: Setup, device: torch.device, guard: Guard, spread: SpreadFlow | None
    ) -> None:
        self._device, self._guard, self._spread = device, guard, spread
        self._generator: Any = None
        self.read(setup)()

    def read(self, setup: Setup) -> Callable[[], None]:
        """Reads a checkpoint, and returns what puts it in use."""
        studio = open_studio(setup, self._device, spread=bool(self._spread))
        adopt_on_all_ranks = self._spread and self._spread.read(setup)

        def adopt() -> None:
            if self._generator:  # the card may have no room for both
                self._generator = None
                gc.collect()
            if adopt_on_all_ranks:
                adopt_on_all_ranks()
            self._setup, self._generator = setup, generator_in(studio, self._spread)
            self.timings = self._generator.timings

        return adopt

    def prepare(self, record: Record, files: dict[str, str]) -> Scene:
        sample, upsampler = record.job.sample, self._setup.settings.upsampler
        scene, caption = read_scene(sample, files), record.job.upsampled
        if record.job.awaits_upsampling:
            sampling = sampling_of(sample) | {"seed": sample.prompt_upsampler_seed}
            request = request_for(draft_of(scene), upsampler)
            caption = cleaned(ask_endpoint(request, upsampler, sampling))
        if caption:
            scene = replace(scene, sample=sample.model_copy(update={"prompt": caption}))
        if rules := self._policy(scene):
            scene = as_trained(scene, rules)
        words = wording_of(scene, self._setup.card)
        record.notes["prompt"] = words.prompt
        if caption or sample.duration_template or sample.resolution_template:
            self._guard.text(record.verdicts, words.prompt, "prompt")
        if sample.guidance < 1:  # which draws towards the negative prompt
            self._guard.text(record.verdicts, words.negative, "prompt")
        return scene

    def compute(self, prepared: Sequence[Scene], on_step: Callable[..., None]) -> list[Result]:
        return self._generator.generate(prepared, on_step)

    def finish(self, record: Record, prepared: Scene, result: Result) -> Outcome:
        scene, sample = prepared, prepared.sample
        frames = self._guard.frames(record.verdicts, result.frames)
        shown = [scene.pictures] if sample.show_input and scene.controls else []
        shown += scene.controls.values() if sample.show_control_condition else []
        if beside := [mirrored_to(each, len(frames)) for each in shown if each is not None]:
            frames = np.concatenate([*beside, frames], axis=2)
        _save(record, "vision", scene, frames, result.sound)
        for name, control in scene.controls.items():
            _save(record, f"control_{name}", scene, control)
        if self._setup.settings.debug:
            with record.writing("latents.safetensors", listed=False) as file:
                save_file({"vision": result.latents.cpu().contiguous()}, file)
        if sample.model_mode in ACTION_MODES:
            record.notes["action_space"] = self._action_space(scene)
        if (action := result.action) is None:
            return record.succeed({})
        rules = self._policy(scene)
        return record.succeed(
            {"action": (denormalised(action, rules) if rules else action).tolist()}
        )

    def _policy(self, scene: Scene) -> Conventions | None:
        acts = scene.sample.model_mode in ACTION_MODES
        return self._setup.card.policy_for(scene.sample.domain_name) if acts else None

    def _action_space(self, scene: Scene) -> dict[str, Any]:
        sample = scene.sample
        width = sample.raw_action_dim if scene.actions is None else scene.actions.shape[1]
        body = self._setup.embodiments.get(str(sample.domain_name))
        channels = body.channels if body and body.raw_action_dim == width else ()
        space = sample.model_dump(include={"domain_name", "domain_id"})
        if rules := self._policy(scene):  # its statistics were applied and undone here
            space |= rules.model_dump(include={"action_normalization", "gripper"})
        return space | {"raw_action_dim": width, "channels": channels, "normalized": False}


def _save(
    record: Record, stem: str, scene: Scene, frames: np.ndarray, sound: Sound | None = None
) -> None:
    sample = scene.sample
    if sample.model_mode in VIDEO_MODES + ACTION_MODES and scene.frames > 1:
        with record.writing(f"{stem}.mp4") as file:
            write_video(file, frames, scene.fps, sample.video_save_quality, sound)
    else:
        with record.writing(f"{stem}.jpg") as file:
            write_image(file, frames[0], sample.image_save_quality)
