"""The fast backend: any scenes, of any modes and sizes, through one sampler together."""

import time
from collections.abc import Sequence
from functools import partial

import torch

from cosmos_ray.engines.flow import FlowJob, complete, sample
from cosmos_ray.inference.jobs import Setup
from cosmos_ray.inference.modes import actions, transfer, vision
from cosmos_ray.inference.modes.scene import Result, Scene
from cosmos_ray.inference.modes.studio import OnStep, Studio, Task, require_finite
from cosmos_ray.inference.samples.schema import ACTION_MODES
from cosmos_ray.inference.spread import SpreadFlow, parts_of
from cosmos_ray.inference.stock import StockGenerator
from cosmos_ray.models.cosmos3.fast import FastFlow


class Generator:
    def __init__(self, studio: Studio, spread: SpreadFlow | None = None) -> None:
        self.timings = {"sampling": 0.0}  # of the last call, without the VAE
        self._studio, options, parts = studio, studio.options, studio.parts
        speedups = options.use_torch_compile, options.use_cuda_graphs
        self._flow = spread or FastFlow(parts.transformer, parts.device, *speedups, options.offload)

    @torch.no_grad()
    def generate(self, scenes: Sequence[Scene], on_step: OnStep | None = None) -> list[Result]:
        self.timings["sampling"] = 0.0
        return complete(list(map(self._task, scenes)), partial(self.sample, on_step=on_step))

    def sample(self, jobs: list[FlowJob], on_step: OnStep | None) -> list[list[torch.Tensor]]:
        began = time.perf_counter()
        self._flow.read_only([row for job in jobs for row in job.rows])
        latents = sample(self._flow, jobs, on_step)
        require_finite(*(track for tracks in latents for track in tracks))
        self.timings["sampling"] += time.perf_counter() - began
        return latents

    def _task(self, scene: Scene) -> Task:
        mode = actions if scene.sample.model_mode in ACTION_MODES else vision
        return (transfer if scene.controls else mode).make(scene, self._studio)


def open_studio(setup: Setup, device: torch.device, spread: bool = False) -> Studio:
    """Reads and checks what every mode needs. The transformer stays on the host, or is `spread`."""
    studio = Studio(parts := parts_of(setup, device), setup.settings)
    _ = parts.tokenizer, studio.video  # the quickest first
    transformer = [] if spread else [parts.transformer]
    if setup.watched:
        parts.let_go_of_files([*transformer, *parts.codecs], setup.settings.offload != "none")
    return studio


def generator_in(studio: Studio, spread: SpreadFlow | None = None) -> Generator | StockGenerator:
    return Generator(studio, spread) if studio.options.backend == "fast" else StockGenerator(studio)
