"""What the driver hands to the replicas, and what comes back."""

import traceback
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.inference.layout import ONE_RANK, Layout
from cosmos_ray.inference.memory import Load
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.settings import GenerateSettings
from cosmos_ray.inference.upsampling import is_upsampled
from cosmos_ray.models.cosmos3.card import Card
from cosmos_ray.models.cosmos3.embodiments import Embodiment
from cosmos_ray.version import __version__

Tower = Literal["reasoner", "generator"]
OF_THE_GENERATOR = {
    "backend",
    "sampler",
    "vae_tiling",
    "diffusion_cache",
}  # they change its results
OF_THE_GENERATOR |= {"diffusion_cache_thresh", "diffusion_cache_residual_order"}


@dataclass(frozen=True)
class Setup:
    settings: GenerateSettings
    card: Card
    embodiments: dict[str, Embodiment]
    guarded: bool
    adapted: Tower | None = None
    watched: bool = False  # its files may be replaced while it is in use

    def adapter_of(self, tower: Tower) -> str | None:
        return self.settings.adapter_path if self.adapted == tower else None

    def describe(self, tower: Tower, device: str) -> dict[str, Any]:
        """What someone needs, beside the sample, to make a result again."""
        source, settings = self.card.source, self.settings
        model = {"checkpoint_path": source.path, "revision": source.revision}
        model |= {"adapter_path": self.adapter_of(tower), "dtype": settings.precision_on(device)}
        chosen = settings.model_dump(include=OF_THE_GENERATOR) if tower == "generator" else {}
        chosen |= {"quantization_method": "fp8"} if settings.in_fp8 else {}
        return model | chosen | {"device": device, "cosmos_ray": __version__}


@dataclass(frozen=True)
class Shift:
    """What the replicas of one pool are to hold."""

    setup: Setup
    tower: Tower
    largest_batch: int
    loads: tuple[Load, ...]
    folders: tuple[str, ...]  # of the user's code
    layout: Layout = ONE_RANK


@dataclass(frozen=True)
class Job:
    sample: Sample
    label: str  # its folder, from the output folder
    fingerprint: dict[str, str] = field(default_factory=dict)
    upsampled: str | None = None

    @property
    def tower(self) -> Tower:
        return "reasoner" if self.sample.model_mode == "reasoner" else "generator"

    @property
    def awaits_upsampling(self) -> bool:
        asked = self.sample.prompt_upsampling and self.upsampled is None
        return asked and not is_upsampled(self.sample.prompt)


@dataclass(frozen=True)
class Failure:
    message: str
    stack_trace: str = ""
    by_user: bool = True

    @classmethod
    def of(cls, error: Exception) -> Self:
        ours = isinstance(error, UserError | RunError)
        message = str(error) if ours else f"{type(error).__name__}: {error}"
        if type(error).__name__ == "OutOfMemoryError":
            message = (
                "The GPU ran out of memory. Try --enable-cpu-offload, --enable-layerwise-offload "
                "or --vae-tiling, a higher --dp-shard-size or --cp-size, or a lower resolution or "
                "num_frames."
            )
        trace = "".join(traceback.format_exception(error))
        return cls(message, trace, isinstance(error, UserError))


@dataclass(frozen=True)
class Outcome:
    label: str
    status: Literal["success", "error", "skip", "kept", "upsampled"]
    failure: Failure | None = None
    upsampled: str | None = None
    timings: dict[str, list[float]] = field(default_factory=dict)  # of its batch, told once
