"""How completions are drawn and scored."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from cosmos_ray.config.base import Device, GroupSettings, ImportPath, Quantization, Section, listed
from cosmos_ray.errors import UserError
from cosmos_ray.storage import locate


class Sampling(Section):
    """How completions are drawn. Temperature 0 is greedy."""

    max_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    repetition_penalty: PositiveFloat = 1.0  # scales the logits of the prompt's and its own tokens
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0  # lowers those of its own tokens
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = {}


class EngineSettings(GroupSettings):
    workers: PositiveInt | None = None  # type: ignore[assignment]  # as many as trainer ranks
    placement: Literal["shared", "separate"] = "shared"


class RolloutSettings(EngineSettings, Sampling):
    tensor_parallel_size: PositiveInt = 1
    threads: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    max_model_len: PositiveInt = 1024
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    engine: Literal["auto", "native", "vllm", "transformers"] = "auto"
    quantization: Quantization = "none"
    gpu_memory_utilization: Annotated[float, Field(gt=0, lt=1)] = 0.3
    engine_args: dict[str, Any] = {}

    def engine_on(self, device: Device) -> str:
        """Whatever the model. `engine_for` may put the native one in vLLM's place."""
        if self.engine == "vllm" and device == "cpu":
            raise UserError("rollout.engine=vllm needs a GPU. Leave it at auto.")
        usual = "vllm" if device == "cuda" else "transformers"
        engine = usual if self.engine == "auto" else self.engine
        if engine != "vllm" and self.tensor_parallel_size > 1:
            raise UserError(
                f"rollout.tensor_parallel_size needs vLLM on GPUs, and the engine is {engine}. "
                "Remove it, or set cluster.device=cuda and rollout.engine=vllm."
            )
        if engine == "transformers" and self.quantization != "none":
            raise UserError(
                "rollout.quantization needs the engine native or vllm, and it is transformers. "
                "Remove it, or set rollout.engine."
            )
        if self.engine in ("native", "transformers") and self.engine_args:
            raise UserError(f"rollout.engine_args are vLLM's, and rollout.engine is {engine}.")
        return engine

    @model_validator(mode="after")
    def _trainable(self) -> Self:
        if self.top_p < 1 or self.top_k:
            raise ValueError(
                "top_p and top_k make the sampler's distribution differ from the trained one. "
                "Lower rollout.temperature instead, or set them under rl.validation.sampling"
            )
        if self.repetition_penalty != 1 or self.presence_penalty:
            raise ValueError(
                "repetition_penalty and presence_penalty make the sampler's distribution differ "
                "from the trained one. Remove them, and penalize repetition in a reward instead"
            )
        if self.max_tokens >= self.max_model_len:
            raise ValueError(
                f"max_tokens ({self.max_tokens}) leaves no room for a prompt within "
                f"max_model_len ({self.max_model_len}). Raise rollout.max_model_len"
            )
        return self


class RewardSettings(GroupSettings):
    cpus: Annotated[float, Field(ge=0.01)] = 0.1
    gpu: bool = False
    timeout_s: PositiveFloat = 30
    max_timeouts: NonNegativeInt = 8


class RewardTerm(Section):
    function: ImportPath
    weight: float = 1.0
    name: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    args: dict[str, Any] = {}

    @model_validator(mode="after")
    def _anchor_model(self) -> Self:
        """A reward model's folder, valid from any working directory."""
        for key in ("path", "processor") if self.function == "model" else ():
            path = self.args.get(key)
            if isinstance(path, str) and path and "://" not in path and locate(path).is_dir():
                self.args[key] = str(locate(path))
        return self

    @property
    def label(self) -> str:
        return self.name or re.split(r"[:.]", self.function)[-1]


RewardTerms = Annotated[tuple[RewardTerm, ...], listed("function")]
SomeRewardTerms = Annotated[RewardTerms, Field(min_length=1)]
