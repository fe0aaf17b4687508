"""How a model is trained: its ranks, its optimizer, and which of its weights change."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from cosmos_ray.config.base import Device, Fraction, GroupSettings, Precision, Section, Text, listed
from cosmos_ray.storage import locate

Beta = Annotated[float, Field(ge=0, lt=1)]
Patterns = Annotated[tuple[Text, ...], listed()]  # parts of parameters' names


class ParallelSettings(Section):
    """How the ranks split a model. FSDP shards it over as many as these leave."""

    tp: PositiveInt = 1
    cp: PositiveInt = 1
    pp: PositiveInt = 1
    replicate: PositiveInt = 1
    optimizer_offload: bool = False

    @property
    def splits_passes(self) -> bool:
        return self.tp * self.cp * self.pp > 1

    @property
    def least_ranks(self) -> int:
        return self.tp * self.cp * self.pp * self.replicate


class TrainerSettings(GroupSettings):
    parallel: ParallelSettings = ParallelSettings()
    threads: PositiveInt | None = None
    param_dtype: Precision | None = None
    micro_batch_tokens: PositiveInt | None = None
    share_prefixes: bool = True
    activation_checkpointing: bool = False
    compile: bool = True

    def precision(self, device: Device) -> Precision:
        return self.param_dtype or ("bfloat16" if device == "cuda" else "float32")

    def token_budget(self, device: Device) -> int:
        """Of one pass, which the ranks of a context divide."""
        return (self.micro_batch_tokens or (8192 if device == "cuda" else 2048)) * self.parallel.cp

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.workers % (least := self.parallel.least_ranks):
            raise ValueError(
                f"workers ({self.workers}) must be a multiple of {least}, the product of "
                "trainer.parallel.tp, cp, pp and replicate"
            )
        return self


class OptimizerSettings(Section):
    lr: NonNegativeFloat = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    grad_clip_norm: NonNegativeFloat = 1.0
    warmup_steps: NonNegativeInt = 0
    warmup_start_ratio: NonNegativeFloat | None = None
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    min_lr_ratio: Fraction = 0.0
    cycle_steps: PositiveInt | None = None
    train_keys: Patterns = ()
    freeze_keys: Patterns = ()
    lr_multipliers: dict[Text, PositiveFloat] = {}

    @property
    def has_patterns(self) -> bool:
        return bool(self.train_keys or self.freeze_keys or self.lr_multipliers)

    def idle_steps(self, max_steps: int) -> int:
        """How many of a run's last steps come after the decay has reached a rate of 0."""
        if self.min_lr_ratio or not self.cycle_steps:
            return 0
        return max(max_steps - max(self.cycle_steps, self.warmup_steps + 1), 0)

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        for key in ("min_lr_ratio", "cycle_steps"):
            if self.schedule == "constant" and not self.is_default(key):
                raise ValueError(f"{key} has no effect unless schedule is linear or cosine")
        if self.warmup_start_ratio is not None and not self.warmup_steps:
            raise ValueError("warmup_start_ratio has no effect without warmup_steps")
        return self


class AdapterSettings(Section):
    """LoRA: a new adapter of `rank`, or the saved one at `path`."""

    rank: NonNegativeInt = 0
    alpha: PositiveFloat | None = None
    targets: Patterns = ()
    dora: bool = False
    rslora: bool = False
    path: Text | None = None
    export: Literal["merged", "adapter"] = "merged"

    @property
    def enabled(self) -> bool:
        return bool(self.rank or self.path)

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: str | None) -> str | None:
        return path and str(locate(path, "rl.adapters.path"))

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        for key in ("rank", "alpha", "targets", "dora", "rslora"):
            if self.path and not self.is_default(key):
                raise ValueError(f"{key} has no effect: the adapter at `path` has its own")
        for key in type(self).model_fields:
            if not self.enabled and not self.is_default(key):
                raise ValueError(f"{key} has no effect without rl.adapters.rank")
        return self
