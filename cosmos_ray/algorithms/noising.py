"""Put rows between their data and noise: x = (1 - t) data + t noise."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from cosmos_ray.config.generator import NoiseSettings
from cosmos_ray.protocols.batch import Fields
from cosmos_ray.protocols.flow import FlowQuery, FlowRow, Track, flat
from cosmos_ray.protocols.model import MicroBatch
from cosmos_ray.protocols.seeds import seed_for

MODE_SCALE = 1.29


def noise_level(law: str, shift: float, rng: random.Random) -> float:
    if law == "logit_normal":
        t = 1 / (1 + math.exp(-rng.gauss()))
    else:
        u = rng.random()
        t = 1 - u - (law == "mode") * MODE_SCALE * (math.cos(math.pi * u / 2) ** 2 - 1 + u)
    return shifted(t, shift)


def shifted(t: float, shift: float) -> float:
    return shift * t / (1 + (shift - 1) * t)


@dataclass(frozen=True)
class Noised(FlowQuery):
    """These are states, like `x`."""

    clean: Tensor
    target: Tensor  # the true velocity, and zero where nothing is generated
    level: Tensor  # likewise zero there

    @property
    def sizes(self) -> list[int]:
        return [sum(track.clean.numel() for track in row.tracks) for row in self.rows]

    def row_means(self, values: Tensor) -> Tensor:
        """Over the generated values of each row. The others must be zero."""
        counts = [sum(track.generated for track in row.tracks) for row in self.rows]
        return sums_of(values, self.sizes) / values.new_tensor(counts)

    def spread(self, per_row: Tensor) -> Tensor:
        """As a state."""
        return torch.cat([own.expand(n) for own, n in zip(per_row, self.sizes, strict=True)])


def sums_of(values: Tensor, sizes: Sequence[int]) -> Tensor:
    return torch.stack([piece.sum() for piece in values.split(list(sizes))])


def context_of(fields: Fields, micro: MicroBatch) -> tuple[Track, ...]:
    """A prepared row's controls, in which no frame is noisy."""
    controls = fields.get("controls", ())
    return tuple(each.track(micro.tensor(each.latents), each.frames) for each in controls)


@dataclass(frozen=True)
class Noising:
    """Its draws follow from the seed and the row, so two passes over a row see the same."""

    settings: NoiseSettings
    seed: int
    caption_dropout: float = 0.0
    clean_frames: Sequence[float] = (1.0,)  # the chances of 0, 1, ... given latent frames
    action_modes: Mapping[str, float] = field(default_factory=lambda: {"wam": 1.0})
    by_group: bool = True  # whether a group's rows share their draws
    control_dropout: float = 0.0  # the text still names them, as in `control_guidance`

    def __call__(self, micro: MicroBatch) -> Noised:
        latents = [each.latents for fields in micro.fields for each in fields["recordings"]]
        clean = micro.tensor(np.concatenate([each.ravel() for each in latents]))
        pieces = iter(clean.split([each.size for each in latents]))
        rows, levels, noises = [], [], []
        for entry, fields in zip(micro.rows, micro.fields, strict=True):
            seed = seed_for(self.seed, entry.group if self.by_group else entry.id)
            rng, recordings = random.Random(seed), fields["recordings"]
            levels.append(self._level(fields, rng))
            text = fields["no_text" if rng.random() < self.caption_dropout else "text"]
            given = self._given(fields, rng)
            tracks = [
                each.track(next(pieces).view(each.latents.shape), given.get(each.kind, 0))
                for each in recordings
            ]
            context = () if rng.random() < self.control_dropout else context_of(fields, micro)
            rows.append(FlowRow(text, tuple(tracks), context))
            generator = torch.Generator(micro.device).manual_seed(seed)
            noises += [torch.empty_like(t.clean).normal_(generator=generator) for t in tracks]
        free = flat([track.free() for row in rows for track in row.tracks])
        sizes = [sum(track.clean.numel() for track in row.tracks) for row in rows]
        level = flat([clean.new_full((n,), t) for n, t in zip(sizes, levels, strict=True)]) * free
        t = micro.tensor(np.repeat(levels, [row.frames for row in rows]))
        target = (flat(noises) - clean) * free
        return Noised(rows, clean + level * target, t, clean, target, level)

    def _level(self, fields: Fields, rng: random.Random) -> float:
        law: str = self.settings.law
        if law == "auto":
            law = "mode" if fields["recordings"][0].frames > 1 else "logit_normal"
        return noise_level(law, self.settings.shift or fields["shift"], rng)

    def _given(self, fields: Fields, rng: random.Random) -> dict[str, int]:
        """By kind, how many first frames stay clean."""
        frames = {each.kind: each.frames for each in fields["recordings"]}
        if "action" in frames:
            (mode,) = rng.choices(list(self.action_modes), list(self.action_modes.values()))
            known = {"forward_dynamics": "action", "inverse_dynamics": "vision"}.get(mode)
            return {known: frames[known]} if known else {}
        (count,) = rng.choices(range(len(self.clean_frames)), self.clean_frames)
        return {"vision": min(count, frames["vision"] - 1)}


@dataclass(frozen=True)
class AtStep(Noising):
    """Samples as one of their retaken steps found them. Only `x` and the levels are meaningful."""

    settings: NoiseSettings = field(default_factory=NoiseSettings)
    seed: int = 0
    step: int = -1

    def __call__(self, micro: MicroBatch) -> Noised:
        return replace(super().__call__(micro), x=states_at(self.step, micro))

    def _level(self, fields: Fields, rng: random.Random) -> float:
        return fields["levels"][self.step]


def states_at(step: int, micro: MicroBatch) -> Tensor:
    return micro.tensor(np.concatenate([fields["states"][step] for fields in micro.fields]))
