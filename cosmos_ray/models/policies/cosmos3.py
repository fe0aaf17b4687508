"""Cosmos3 as a family of policies, for PPO. It denoises the coming video with the actions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.config.sizes import canvas_for
from cosmos_ray.errors import UserError
from cosmos_ray.models import flow_schedule
from cosmos_ray.models.cosmos3 import prompts
from cosmos_ray.models.cosmos3.card import read_card
from cosmos_ray.models.cosmos3.codecs import VideoCodec, latent_frames
from cosmos_ray.models.cosmos3.embodiments import PUBLISHED
from cosmos_ray.models.cosmos3.fitting import on_canvas, shrunk_into
from cosmos_ray.models.cosmos3.library import empty_generator
from cosmos_ray.models.cosmos3.model import Condition
from cosmos_ray.models.cosmos3.packed import PackedFlow
from cosmos_ray.models.cosmos3.parts import Parts, tokenizer_of
from cosmos_ray.models.policies.base import FlowPolicy, Inputs
from cosmos_ray.models.robots.cameras import joined
from cosmos_ray.protocols.flow import FlowRow, Track, flat
from cosmos_ray.protocols.policy import Observation
from cosmos_ray.protocols.schedule import Schedule

_POOLED = 4  # the value head sees the view's latents in so many rows and columns


@dataclass(frozen=True)
class _Scenes:
    flow: Condition  # with guidance it has each row twice, the second time without its text
    clean: Tensor  # [rows, state]
    features: Tensor


class _UniPC(Schedule):
    """A solver for each row, since each remembers its steps."""

    def __init__(self, new: "partial[flow_schedule.Solver]", rows: int) -> None:
        self._new, self._rows, self._next = new, [new() for _ in range(rows)], 0
        super().__init__(self._rows[0].sigmas, self._rows[0].timesteps)

    def step(self, index: int, velocity: Tensor, x: Tensor, noise: torch.Generator) -> Tensor:
        self._next, count = index + 1, len(self._rows)
        each = zip(self._rows, velocity.chunk(count), x.chunk(count), strict=True)
        return torch.cat([own.step(index, v, state, noise) for own, v, state in each])

    def restart(self, rows: Sequence[int]) -> None:
        """Or its corrector would take the move back."""
        for row in rows:
            self._rows[row] = self._new()
            self._rows[row].scheduler.set_begin_index(self._next)


class Cosmos3Acting(FlowPolicy):
    """A row's noise has only the values that are generated."""

    library: Any
    spare_keys = ("^lm_head.", "^norm.")

    def __init__(self, folder: Path, rules: Conventions, source: ModelSource) -> None:
        super().__init__(folder, rules)
        self._card = card = read_card(source, "model.path")
        if card.sigmas:
            raise UserError(
                f"model.path: {source.path} is distilled, and its steps are random already."
            )
        if card.chunking:
            raise UserError(f"model.path: {source.path} is causal, and makes no actions.")
        self.library = empty_generator(folder)
        self._flow, self._tokenizer = PackedFlow(self.library), tokenizer_of(card)
        self._ids = lru_cache(1024)(self._tokenized)
        self._domain = (PUBLISHED | card.embodiments)[rules.domain_name.lower()].domain_id
        size = rules.image_width or 0, rules.image_height
        self._canvas, stride = (
            canvas_for(rules.resolution, *size),
            card.vae.get("scale_factor_spatial", 16),
        )
        across, down = (max(side // stride, 1) for side in shrunk_into(*size, *self._canvas))
        self._view = self.library.config.latent_channel, down, across
        state = torch.zeros(rules.state_rows, rules.raw_action_dim)
        self._blank = self._tracks(torch.zeros(self._view), state)
        self._free = flat([track.free() for track in self._blank]).nonzero()[:, 0]
        self.shape = (len(self._free),)
        self.feature_size = (
            self._view[0] * _POOLED**2 + state.numel() + self.library.config.hidden_size
        )

    def blocks(self) -> Sequence[nn.Module]:
        return [*self._flow.text.blocks, *self._flow.generator.blocks]

    def read(self, observation: Observation) -> Inputs:
        pixels, _, _ = on_canvas(joined(observation.images, self.rules)[None], *self._canvas, True)
        with torch.no_grad():
            view = self._codec.encode(pixels)[:, 0, : self._view[1], : self._view[2]]
        text = self._ids(prompts.for_policy(observation.prompt, self.rules, *self._canvas))
        return {
            "view": view.float().cpu().numpy(),
            "state": observation.state,
            "text": np.array(text),
            "length": np.array(len(text)),
        }

    def condition(self, inputs: dict[str, Tensor]) -> _Scenes:
        texts = [ids[:n] for ids, n in zip(inputs["text"], inputs["length"].tolist(), strict=True)]
        rows = [
            FlowRow(tuple(text.tolist()), self._tracks(view, state))
            for text, view, state in zip(texts, inputs["view"], inputs["state"], strict=True)
        ]
        clean = torch.stack([flat([track.clean for track in row.tracks]) for row in rows])
        if self.rules.guidance != 1:
            rows += [replace(row, text=self._ids("")) for row in rows]
        words = torch.stack([self.library.embed_tokens(text).float().mean(0) for text in texts])
        pooled = nn.functional.adaptive_avg_pool2d(inputs["view"], _POOLED)
        features = torch.cat([pooled.flatten(1), inputs["state"].flatten(1), words], dim=1)
        return _Scenes(self._flow.packed(rows)[1], clean, features)

    def velocity(self, x: Tensor, t: Tensor, condition: _Scenes) -> Tensor:
        free, passes = self._free.to(x.device), len(condition.flow.rows) // len(x)
        state = condition.clean.index_copy(1, free, x).repeat(passes, 1)
        times = t.repeat(passes).repeat_interleave(condition.flow.rows[0].frames)
        predicted = self._flow.velocity(state.flatten(), times, condition.flow)
        told, *untold = predicted.view(passes, len(x), -1)[:, :, free]
        if not untold:
            return told
        low, high = self.rules.guidance_interval or (0, 1000)
        guided = ((1000 * t).round() >= low) & ((1000 * t).round() <= high)
        return torch.where(guided[:, None], torch.lerp(untold[0], told, self.rules.guidance), told)

    def features(self, condition: _Scenes) -> Tensor:
        return condition.features

    def noise(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return flat([track.noise(generator) for track in self._blank])[self._free]

    def actions(self, x: Tensor) -> Tensor:
        channels, rows = self.rules.raw_action_dim, self.rules.action_chunk_size
        return x[:, -channels * rows :].unflatten(1, (channels, rows)).transpose(1, 2)

    def schedule(self, rows: int) -> Schedule:
        rules, native = self.rules, bool(self._card.pipeline.get("use_native_flow_schedule"))
        new = partial(
            flow_schedule.unipc, self._card.scheduler, rules.num_steps, rules.shift, native
        )
        return _UniPC(new, rows)

    @cached_property
    def _codec(self) -> VideoCodec:
        return VideoCodec(Parts(self._card, self.dtype, self.device).vae)

    def _tokenized(self, text: str) -> tuple[int, ...]:
        system = prompts.usual_system(self._card.pipeline, "video")
        return prompts.token_ids(self._tokenizer, text, system)

    def _tracks(self, view: Tensor, state: Tensor) -> tuple[Track, Track]:
        rules, lead = self.rules, len(state)
        frames = latent_frames(rules.action_chunk_size + 1)
        video = view.new_zeros(len(view), frames, *view.shape[1:])
        moves = view.new_zeros(self.library.config.action_dim, lead + rules.action_chunk_size)
        video[:, 0], moves[: rules.raw_action_dim, :lead] = view, state.T
        noisy = (False,) * lead + (True,) * rules.action_chunk_size
        return (
            Track("vision", video, (False,) + (True,) * (frames - 1), rules.fps),
            Track("action", moves, noisy, rules.fps, self._domain, rules.raw_action_dim, lead),
        )
