"""The typed sections of a recipe. Each algorithm extends `Recipe` and `LoopSettings`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

Device = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def is_default(self, key: str) -> bool:
        return getattr(self, key) == type(self).model_fields[key].get_default()


class About(Section):
    purpose: str = ""
    hardware: str = ""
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
    placement_timeout_s: PositiveFloat = 300
    call_timeout_s: PositiveFloat = 7200


class ModelSettings(Section):
    path: Text
    revision: Text | None = None


class DataSource(Section):
    path: Text | None = None
    subset: Text | None = None
    split: Text | None = None


class DataSettings(DataSource):
    path: Text
    encoding: Text = "utf-8"
    prompt_column: Text = "prompt"
    response_column: Text = "answer"
    system_prompt: str | None = None
    chat_template: bool = True
    overlong: Literal["error", "skip"] = "error"
    shuffle: bool = True


class GroupSettings(Section):
    """What every group of actors has. Small CPU shares let all roles fit on a laptop."""

    workers: PositiveInt = 1
    cpus: Annotated[float, Field(ge=0.01)] = 0.2


class TrainerSettings(GroupSettings):
    threads: PositiveInt | None = None
    param_dtype: Precision | None = None
    micro_batch_tokens: PositiveInt | None = None
    share_prefixes: bool = True
    activation_checkpointing: bool = False
    compile: bool = True

    def precision(self, device: Device) -> Precision:
        return self.param_dtype or ("bfloat16" if device == "cuda" else "float32")

    def token_budget(self, device: Device) -> int:
        return self.micro_batch_tokens or (8192 if device == "cuda" else 2048)


class Sampling(Section):
    """How completions are drawn. Temperature 0 is greedy."""

    max_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = {}


class RolloutSettings(GroupSettings, Sampling):
    workers: PositiveInt | None = None  # type: ignore[assignment]  # as many as trainer ranks
    threads: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    max_model_len: PositiveInt = 1024
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    gpu_memory_utilization: Annotated[float, Field(gt=0, lt=1)] = 0.3
    engine_args: dict[str, Any] = {}

    @model_validator(mode="after")
    def _trainable(self) -> Self:
        if self.top_p < 1 or self.top_k:
            raise ValueError(
                "top_p and top_k make the sampler's distribution differ from the trained one. "
                "Lower rollout.temperature instead, or set them under rl.validation.sampling"
            )
        if self.max_tokens >= self.max_model_len:
            raise ValueError(
                f"max_tokens ({self.max_tokens}) leaves no room for a prompt within "
                f"max_model_len ({self.max_model_len}). Raise rollout.max_model_len"
            )
        return self


class RewardSettings(GroupSettings):
    cpus: Annotated[float, Field(ge=0.01)] = 0.1
    timeout_s: PositiveFloat = 30
    max_timeouts: NonNegativeInt = 8


class RewardTerm(Section):
    function: Text
    weight: float = 1.0
    name: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    args: dict[str, Any] = {}

    @property
    def label(self) -> str:
        return self.name or re.split(r"[:.]", self.function)[-1]


def _as_terms(value: Any) -> Any:
    terms = value if isinstance(value, list | tuple) else [value]
    return [{"function": term} if isinstance(term, str) else term for term in terms]


RewardTerms = Annotated[tuple[RewardTerm, ...], BeforeValidator(_as_terms), Field(min_length=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Section):
    lr: NonNegativeFloat = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    grad_clip_norm: NonNegativeFloat = 1.0
    warmup_steps: NonNegativeInt = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    min_lr_ratio: Fraction = 0.0

    @model_validator(mode="after")
    def _no_idle_floor(self) -> Self:
        if self.schedule == "constant" and self.min_lr_ratio:
            raise ValueError("min_lr_ratio has no effect unless schedule is linear or cosine")
        return self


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
    seed: int = 0
    data: DataSource = DataSource()
    sampling: ValidationSampling = ValidationSampling()

    @model_validator(mode="after")
    def _switched_on(self) -> Self:
        if self.model_fields_set and "enabled" not in self.model_fields_set:
            raise ValueError(
                f"{min(self.model_fields_set)} has no effect without rl.validation.enabled=true"
            )
        return self


class LoopSettings(Section):
    max_steps: PositiveInt = 1000
    seed: int = 0
    resume: Text = "auto"
    save_every: NonNegativeInt = 50
    save_final: bool = True
    keep_model_last: NonNegativeInt = 2
    keep_best: bool = True
    log_samples: NonNegativeInt = 4
    optimizer: OptimizerSettings = OptimizerSettings()
    validation: ValidationSettings = ValidationSettings()

    @field_validator("resume", mode="before")
    @classmethod
    def _yaml_booleans(cls, value: Any) -> Any:
        words = {"true": "auto", "auto": "auto", "false": "off", "off": "off"}
        return words.get(str(value).lower(), value)  # YAML reads a bare `off` as false


class Recipe(Section):
    about: About = About()
    algorithm: Text
    job: JobSettings
    cluster: ClusterSettings = ClusterSettings()
    model: ModelSettings
    data: DataSettings
    trainer: TrainerSettings = TrainerSettings()
    rl: LoopSettings = LoopSettings()


class OnlineRecipe(Recipe):
    """For algorithms that sample from the model and score what it wrote."""

    rollout: RolloutSettings = RolloutSettings()
    reward: RewardSettings = RewardSettings()

    def validation_sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.rollout.max_tokens,
            logit_bias=self.rollout.logit_bias,
            **self.rl.validation.sampling.model_dump(exclude={"n_generation"}),
        )
