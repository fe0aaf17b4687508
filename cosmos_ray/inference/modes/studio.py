"""What all modes share: the codecs, and the way from tracks to a job for the sampler."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cosmos_ray.engines.flow import FlowJob, Guide
from cosmos_ray.engines.step_cache import Caching
from cosmos_ray.errors import RunError
from cosmos_ray.inference.modes.scene import Result, Scene
from cosmos_ray.inference.modes.wording import wording_of
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.settings import ModelOptions
from cosmos_ray.models import flow_schedule
from cosmos_ray.models.cosmos3.codecs import SoundCodec, VideoCodec
from cosmos_ray.models.cosmos3.parts import Parts
from cosmos_ray.models.cosmos3.prompts import token_ids
from cosmos_ray.protocols.flow import FlowRow, Track

# A mode yields each job that it needs sampled and is sent the latents, so that any modes can batch.
Task = Generator[FlowJob, list[Tensor], Result]
OnStep = Callable[[int, int], None]


@dataclass
class Studio:
    parts: Parts
    options: ModelOptions

    @cached_property
    def video(self) -> VideoCodec:
        return VideoCodec(self.parts.vae)

    @cached_property
    def sound(self) -> SoundCodec:
        return SoundCodec(self.parts.sound)

    def is_native(self, sample: Sample) -> bool:
        """Whether its steps are spaced as the checkpoint asks. Diffusers' transfer never is."""
        asked = self.parts.card.pipeline.get("use_native_flow_schedule")
        return bool(asked) and not sample.hints and self.options.sampler == "unipc"

    def schedule(self, sample: Sample) -> flow_schedule.Solver:
        card, steps = self.parts.card, sample.num_steps
        if card.sigmas:
            return flow_schedule.distilled(card.scheduler, card.sigmas)
        if self.options.sampler == "edm":
            return flow_schedule.edm(card.scheduler, steps, sample.sigma_max)
        return flow_schedule.unipc(card.scheduler, steps, sample.shift, self.is_native(sample))

    def job(
        self,
        scene: Scene,
        noise: torch.Generator,
        tracks: Sequence[Track],
        context: Sequence[Track] = (),
    ) -> FlowJob:
        sample, options, words = scene.sample, self.options, wording_of(scene, self.parts.card)
        text, negative = (
            token_ids(self.parts.tokenizer, each, words.system)
            for each in (words.prompt, words.negative)
        )
        aligned = bool(sample.hints) and sample.share_vision_temporal_positions
        row = FlowRow(text, tuple(tracks), tuple(context), aligned)
        guides = [Guide(replace(row, text=negative), sample.guidance, sample.guidance_interval)]
        if sample.hints:
            strength = sample.control_guidance, sample.control_guidance_interval
            guides.insert(0, Guide(replace(row, context=()), *strength))
        caching = Caching(options.diffusion_cache_thresh, options.diffusion_cache_residual_order)
        return FlowJob(
            row,
            self.schedule(sample),
            noise,
            tuple(guides),
            sample.normalize_cfg,
            caching if options.diffusion_cache else None,
        )


def noise_for(sample: Sample) -> torch.Generator:
    return torch.Generator().manual_seed(sample.seed or 0)


def vision_track(scene: Scene, latents: Tensor, given: Sequence[int] | None) -> Track:
    """`given` are the clean latent frames; None for all."""
    noisy = tuple(given is not None and at not in given for at in range(latents.shape[1]))
    return Track("vision", latents, noisy, scene.fps)


def require_finite(*latents: Tensor) -> None:
    if not all(each.isfinite().all() for each in latents):
        raise RunError("The model gave NaN or infinity. Check its weights, or try --dtype float32.")
