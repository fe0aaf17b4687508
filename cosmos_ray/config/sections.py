"""The typed sections of a recipe. Each algorithm extends `Recipe` and `LoopSettings`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from cosmos_ray.config.base import ImportPath, Section, Text, listed
from cosmos_ray.config.data import DataSettings, DataSource
from cosmos_ray.config.sampling import (
    RewardSettings,
    RolloutSettings,
    Sampling,
)
from cosmos_ray.config.training import AdapterSettings, OptimizerSettings, TrainerSettings


class About(Section):
    purpose: str = ""
    hardware: str = ""
    notes: tuple[str, ...] = ()
    next_steps: tuple[str, ...] = ()


class JobSettings(Section):
    name: Text
    output_dir: Text
    wandb_mode: Literal["disabled", "offline", "online"] = "disabled"
    project: Text = "cosmos_ray"

    @model_validator(mode="before")
    @classmethod
    def _default_folder(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("output_dir") is None:
            return values | {"output_dir": f"outputs/{values.get('name')}"}
        return values

    @field_validator("name")
    @classmethod
    def _one_folder_name(cls, name: str) -> str:
        if re.search(r"[/\\\x00-\x1f]", name) or name in (".", ".."):
            raise ValueError("must be one folder name; set job.output_dir for a path")
        return name


class ClusterSettings(Section):
    address: Text | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dashboard: bool = False
    placement_timeout_s: PositiveFloat = 900
    call_timeout_s: PositiveFloat = 7200
    storage_timeout_s: PositiveFloat = 600
    max_restarts: NonNegativeInt = 5


class ModelSource(Section):
    part: ClassVar[str] = ""  # the folder of the model, where the checkpoint is a pipeline
    is_policy: ClassVar[bool] = False  # its family knows which files it has

    path: Text
    revision: Text | None = None


class MediaSettings(Section):
    """How images and video are shown to the model. What is unset comes from the checkpoint."""

    fps: PositiveFloat | None = None
    max_frames: Annotated[int, Field(ge=2, le=4096)] | None = None
    max_pixels: Annotated[int, Field(ge=1024)] | None = None


class ModelSettings(ModelSource):
    family: ImportPath | None = None
    media: MediaSettings = MediaSettings()


class ValidationSampling(Section):
    n_generation: PositiveInt = 1
    temperature: NonNegativeFloat = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0


class ValidationSettings(Section):
    enabled: bool = False
    before_training: bool = False
    every_steps: NonNegativeInt = 20
    max_samples: PositiveInt | None = None
    batch_size: PositiveInt = 128
    data: DataSource = DataSource()

    @model_validator(mode="after")
    def _switched_on(self) -> Self:
        if self.model_fields_set and "enabled" not in self.model_fields_set:
            raise ValueError(
                f"{min(self.model_fields_set)} has no effect without rl.validation.enabled=true"
            )
        return self


class SampledValidation(ValidationSettings):
    seed: int = 0
    sampling: ValidationSampling = ValidationSampling()


class CallbackSettings(Section):
    name: ImportPath
    args: dict[str, Any] = {}


class LoopSettings(Section):
    max_steps: PositiveInt = 1000
    seed: int = 0
    resume: Text = "auto"
    save_every: NonNegativeInt = 50
    save_final: bool = True
    keep_model_last: NonNegativeInt = 2
    keep_best: bool = True
    optimizer: OptimizerSettings = OptimizerSettings()
    adapters: AdapterSettings = AdapterSettings()
    validation: ValidationSettings = ValidationSettings()
    callbacks: Annotated[tuple[CallbackSettings, ...], listed("name")] = ()

    @field_validator("resume", mode="before")
    @classmethod
    def _yaml_booleans(cls, value: Any) -> Any:
        words = {"true": "auto", "auto": "auto", "false": "off", "off": "off"}
        return words.get(str(value).lower(), value)  # YAML reads a bare `off` as false

    @model_validator(mode="after")
    def _exportable(self) -> Self:
        if self.adapters.export == "adapter" and self.optimizer.train_keys:
            raise ValueError(
                "an adapter cannot hold the weights that optimizer.train_keys trains beside it. "
                "Set rl.adapters.export=merged"
            )
        return self


class Overlap(Section):
    """For the `rl` section of an algorithm whose engines make its rows."""

    staleness: NonNegativeInt = 0


class OnlineSettings(LoopSettings, Overlap):
    log_samples: NonNegativeInt = 4
    validation: SampledValidation = SampledValidation()


class Recipe(Section):
    about: About = About()
    algorithm: ImportPath
    job: JobSettings
    cluster: ClusterSettings = ClusterSettings()
    model: ModelSettings
    data: DataSettings
    trainer: TrainerSettings = TrainerSettings()
    rl: LoopSettings = LoopSettings()

    @property
    def staleness(self) -> int:
        return self.rl.staleness if isinstance(self.rl, Overlap) else 0


class OnlineRecipe(Recipe):
    """For algorithms that sample from the model and score what it wrote."""

    rl: OnlineSettings = OnlineSettings()
    rollout: RolloutSettings = RolloutSettings()
    reward: RewardSettings = RewardSettings()

    def validation_sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.rollout.max_tokens,
            logit_bias=self.rollout.logit_bias,
            **self.rl.validation.sampling.model_dump(exclude={"n_generation"}),
        )
