"""The sections of a recipe that trains a flow model."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cosmos_ray.config.base import Quantization, Section, Text
from cosmos_ray.config.clips import SceneData
from cosmos_ray.config.conventions import Guidance, Steps
from cosmos_ray.config.sampling import EngineSettings
from cosmos_ray.config.sections import (
    LoopSettings,
    MediaSettings,
    ModelSettings,
    Recipe,
    ValidationSettings,
)
from cosmos_ray.config.training import Patterns

Law = Literal["auto", "logit_normal", "mode", "uniform"]


class GeneratorSource(ModelSettings):
    part: ClassVar[str] = "transformer"
    media: ClassVar[MediaSettings] = MediaSettings()  # type: ignore[misc]  # so it is no key


class GeneratorSettings(GeneratorSource):
    from_scratch: bool = False
    reinit: Patterns = ()
    # For a checkpoint that Cosmos-Framework saved: where its other parts are, and which weights.
    base: Text | None = None
    use_ema_weights: bool = True


class EmaSettings(Section):
    enabled: bool = False
    rate: Annotated[float, Field(ge=0.01, le=0.28)] = 0.1
    iteration_shift: NonNegativeInt = 0

    @model_validator(mode="after")
    def _switched_on(self) -> Self:
        if self.model_fields_set and "enabled" not in self.model_fields_set:
            raise ValueError(f"{min(self.model_fields_set)} has no effect without rl.ema.enabled")
        return self


class NoiseSettings(Section):
    """How a sample's noise level is drawn."""

    law: Law = "auto"
    shift: PositiveFloat | None = None


class UniformNoise(NoiseSettings):
    law: Law = "uniform"


class FlowSampling(Section):
    num_steps: Steps = 20
    guidance: Guidance = 1.0
    shift: PositiveFloat | None = None


class FlowRolloutSettings(EngineSettings, FlowSampling):
    threads: PositiveInt | None = None
    batch_tokens: PositiveInt = 16384
    offload: Literal["none", "text"] = "none"
    quantization: Quantization = "none"


class FlowValidationSampling(Section):
    """What is unset is as in `rollout`."""

    n_generation: PositiveInt = 1
    num_steps: Steps | None = None
    guidance: Guidance | None = None


class FlowValidation(ValidationSettings):
    seed: int = 0
    shown: Annotated[int, Field(ge=0, le=256)] = 0  # samples in the grid
    sampling: FlowValidationSampling = FlowValidationSampling()


class FlowSettings(LoopSettings):
    batch_per_replica: PositiveInt = 32
    ema: EmaSettings = EmaSettings()
    noise: NoiseSettings = NoiseSettings()
    validation: FlowValidation = FlowValidation()


class FlowRecipe(Recipe):
    needs_many_steps: ClassVar[bool] = False  # it takes the model's output for the true velocity
    distils: ClassVar[bool] = False  # it teaches new steps, and keeps the model's chunks

    model: GeneratorSettings
    data: SceneData
    rollout: FlowRolloutSettings = FlowRolloutSettings()
    rl: FlowSettings = FlowSettings()

    def least_frames(self) -> int:
        """That some of its clips must have."""
        return 0

    def validation_sampling(self) -> FlowSampling:
        own = self.rl.validation.sampling.model_dump(exclude={"n_generation"}, exclude_none=True)
        return FlowSampling(**self.rollout.model_dump(include={*FlowSampling.model_fields}) | own)


class OfflineFlowRecipe(FlowRecipe):
    """For algorithms that sample only to show how far they have come."""

    @model_validator(mode="after")
    def _shows(self) -> Self:
        given = self.rl.validation.model_fields_set
        if "shown" not in given and ("sampling" in given or self.rollout.model_fields_set):
            raise ValueError("rollout and sampling have no effect without rl.validation.shown")
        return self
