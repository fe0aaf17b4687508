"""The control videos that a generator can follow, and an entry of `data.controls`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from cosmos_ray.config.base import Section, Text, listed, one_of

HINTS = ("edge", "blur", "depth", "seg", "wsm")  # in the order in which the model reads them
LEVELS = ("very_low", "low", "medium", "high", "very_high")


class Control(Section):
    name: Annotated[str, one_of(*HINTS, segmentation="seg", hdmap="wsm")]
    column: Text | None = None
    preset: Annotated[
        tuple[Annotated[str, one_of("none", *LEVELS)], ...], listed(), Field(min_length=1)
    ] = ("medium",)
    chance: Annotated[float, Field(gt=0, le=1)] = 1.0

    @property
    def is_derived(self) -> bool:
        return self.name in ("edge", "blur") and not self.column

    @model_validator(mode="after")
    def _preset_applies(self) -> Self:
        if not self.is_derived and not self.is_default("preset"):
            raise ValueError(f"preset has no effect, since {self.name} is read from files")
        if self.name == "edge" and "none" in self.preset:
            raise ValueError(f"the presets of edge are {', '.join(LEVELS)}")
        return self
