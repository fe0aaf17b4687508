"""Flow models: rows of latents that move from noise at t = 1 to data at t = 0.

A row's **state** is one flat fp32 vector of all its tracks, so that a sampler or a loss needs to
know no modality. The state of several rows is theirs end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

Kind = Literal["vision", "sound", "action"]


@dataclass(frozen=True, eq=False)
class Track:
    """One modality's latents, by channel and then by frame: [C, T], or [C, T, H, W] for vision."""

    kind: Kind
    clean: Tensor  # only the frames that are not noisy are read
    noisy: tuple[bool, ...]  # by frame
    fps: float
    domain: int = 0  # an action's embodiment
    width: int | None = None  # its channels in use; the others stay zero
    lead: int = 0  # its rows that tell a robot's state, and come before the first move

    @property
    def generated(self) -> int:
        return self.clean[: self.width, 0].numel() * sum(self.noisy)

    def free(self) -> Tensor:
        """True for each value that is generated."""
        if self.width is None and len(set(self.noisy)) == 1:
            return torch.full_like(self.clean, self.noisy[0], dtype=torch.bool)
        mask = torch.zeros_like(self.clean, dtype=torch.bool)
        mask[: self.width, list(self.noisy)] = True
        return mask

    def noise(self, generator: torch.Generator) -> Tensor:
        """From a CPU generator, in Diffusers' order: one seed gives one sample everywhere."""
        if self.kind == "action":
            return torch.randn(self.clean.T.shape, generator=generator).T.to(self.clean.device)
        return torch.randn(self.clean.shape, generator=generator).to(self.clean.device)


@dataclass(frozen=True, eq=False)
class Recording:
    """A track as it travels between workers, before anything has chosen its noisy frames.

    A flow row's fields are `recordings`, vision first; the ids `text`, and `no_text` for a pass
    without the caption; and the `shift` of noise levels that suits its size.
    """

    kind: Kind
    latents: np.ndarray
    fps: float
    given: int = 0  # its first frames that are always known: a robot's view, or its state
    domain: int = 0
    width: int | None = None

    @property
    def frames(self) -> int:
        return self.latents.shape[1]

    def track(self, clean: Tensor, given: int = 0) -> Track:
        """`clean` is its latents on the model's device."""
        noisy = tuple(at >= max(given, self.given) for at in range(self.frames))
        lead = self.given * (self.kind == "action")
        return Track(self.kind, clean, noisy, self.fps, self.domain, self.width, lead)


class Link(NamedTuple):
    """Where a chunk stands in its video."""

    start: int = 0  # in latent frames
    lag: int = 0  # how many latent frames its text has moved along
    past: tuple[int, ...] = ()  # the names of the finished chunks that it sees
    name: int | None = None  # once it is finished itself


@dataclass(frozen=True, eq=False)
class FlowRow:
    text: tuple[int, ...]
    tracks: tuple[Track, ...]
    context: tuple[Track, ...] = ()  # seen but not in the state: controls, a picture to edit
    aligned: bool = True  # the context shares the tracks' times, or else comes before them
    link: Link = field(default_factory=Link)

    @property
    def frames(self) -> int:
        return sum(len(track.noisy) for track in self.tracks)

    def split(self, state: Tensor) -> list[Tensor]:
        pieces = state.split([track.clean.numel() for track in self.tracks])
        return [piece.view(t.clean.shape) for piece, t in zip(pieces, self.tracks, strict=True)]


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


@dataclass(frozen=True)
class FlowQuery:
    """Asks a flow model for the velocity of rows that lie between their data and noise."""

    rows: Sequence[FlowRow]
    x: Tensor
    t: Tensor  # by frame
    frozen_past: bool = field(default=False, kw_only=True)  # no gradient to finished chunks


class FlowModel(Protocol):
    """The rows of one call never see each other, but for the finished chunks that they name."""

    def condition(self, rows: Sequence[FlowRow]) -> Any:
        """All that depends on neither the state nor the time. It serves any number of steps."""

    def velocity(self, x: Tensor, t: Tensor, condition: Any) -> Tensor:
        """Noise less data, as a state, and zero where nothing is generated. `t` is per frame."""

    def shortcut(self, x: Tensor, t: Tensor, condition: Any) -> Tensor:
        """The velocity without the blocks' share, which a step cache estimates instead."""
