"""How a generator has been taught to sample, where that is not in many steps and all at once."""

from itertools import pairwise
from typing import Annotated

from pydantic import AfterValidator, Field, PositiveInt

from cosmos_ray.config.base import Section
from cosmos_ray.config.sizes import whole_latents

FOUR_STEPS = (1.0, 0.9375, 5 / 6, 0.625)


def _falling(levels: tuple[float, ...]) -> tuple[float, ...]:
    if levels and (levels[0] != 1 or any(b >= a for a, b in pairwise((*levels, 0)))):
        raise ValueError("the noise levels must begin at 1, fall, and stay above 0")
    return levels


Sigmas = Annotated[tuple[float, ...], Field(max_length=64), AfterValidator(_falling)]


class Chunking(Section):
    """The first latent frame is a chunk by itself, as it is to the VAE."""

    size: PositiveInt  # latent frames
    history: PositiveInt  # how many chunks before it a chunk sees
    clip_frames: PositiveInt  # of the training clips, which is the duration that prompts state

    def spans(self, frames: int) -> list[slice]:
        starts = [0, *range(1, frames, self.size), frames]
        return [slice(*ends) for ends in pairwise(starts)]

    def whole(self, frames: int) -> int:
        """So many frames of a video, rounded up to the end of a chunk."""
        return whole_latents(frames, self.size)

    @property
    def least_frames(self) -> int:
        """Of a clip whose last chunk has a full history."""
        return 4 * self.size * (self.history + 1) + 1

    def lag(self, start: int) -> int:
        """Once the history is full, the text moves along, and no distance grows any further."""
        return max(start - 1 - self.history * self.size, 0)


class Regime(Section):
    chunking: Chunking | None = None
    sigmas: Sigmas = ()  # of a distilled model
