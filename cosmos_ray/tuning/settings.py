"""The flags of `tune`."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from cosmos_ray.config.base import Section, Text
from cosmos_ray.config.validate import validate_flags
from cosmos_ray.errors import UserError


class TuneSettings(Section):
    trials: int = Field(16, ge=2, description="in all, with the baseline; default: 16")
    stage: Text | None = Field(None, description="the one to search, of a recipe with stages")
    parallel: PositiveInt | None = Field(
        None, description="trials at once; default: as many as the GPUs hold, or 2 on CPUs"
    )
    metric: Text | None = Field(None, description="default: what picks a run's best checkpoint")
    mode: Literal["min", "max"] | None = Field(None, description="whether less or more is better")
    early_stop: bool = Field(True, description="stop weak trials; default: on")
    grace_steps: PositiveInt | None = Field(
        None, description="before the first comparison; default: a tenth of rl.max_steps"
    )
    reduction: int = Field(3, ge=2, description="one trial in so many passes each; default: 3")
    keep_weights: Literal["best", "all"] = Field("best", description="of trials; default: best")
    retry_failed: bool = Field(False, description="run the trials that failed once more")
    seed: int = Field(0, description="of the draws from the space; default: 0")


def read_flags(values: dict[str, Any]) -> TuneSettings:
    settings = validate_flags(TuneSettings, values)
    if not settings.early_stop and values.keys() & {"grace_steps", "reduction"}:
        raise UserError("--grace-steps and --reduction have no effect with --no-early-stop.")
    return settings
