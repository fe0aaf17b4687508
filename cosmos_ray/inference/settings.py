"""How samples are generated. Each field is a flag of `cosmos-ray generate`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cosmos_ray.config.base import Precision, Quantization, Section, Text
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.errors import UserError
from cosmos_ray.inference.guardrails import GuardrailSettings
from cosmos_ray.inference.upsampling import UpsamplerSettings


def flag(default: Any, description: str) -> Any:
    return Field(default, description=description)


class ModelOptions(Section):
    """How one replica loads and runs a checkpoint."""

    adapter_path: Text | None = flag(None, "a LoRA adapter, for the generator or the reasoner")
    backend: Literal["fast", "diffusers"] = flag("fast", "diffusers is the stock pipeline")
    dtype: Precision | None = flag(None, "default: bfloat16 on a GPU, float32 on a CPU")
    quantization_method: Quantization = flag("none", "fp8 is faster on Ada and Hopper; lossy")
    sampler: Literal["unipc", "edm"] = flag("unipc", "edm spaces the steps by sigma_max")
    use_torch_compile: bool = flag(True, "compile the blocks, on a GPU")
    use_cuda_graphs: bool = flag(True, "replay small samples' steps as CUDA graphs")
    diffusion_cache: bool = flag(False, "skip steps that change little; lossy")
    diffusion_cache_thresh: PositiveFloat = flag(0.35, "higher skips more")
    diffusion_cache_residual_order: Annotated[int, Field(ge=0, le=1)] = flag(1, "0 or 1")
    enable_cpu_offload: bool = flag(False, "keep the text tower off the GPU")
    enable_layerwise_offload: bool = flag(False, "keep only two layers on the GPU")
    vae_tiling: bool = flag(False, "decode in tiles, in less memory")
    gpu_memory_gib: PositiveFloat | None = flag(None, "use no more of each GPU, and plan for it")
    max_num_seqs: PositiveInt | None = flag(None, "samples in a batch; default 1, reasoner 64")
    max_model_len: PositiveInt | None = flag(None, "tokens in a batch, or the reasoner's context")
    parallelism_preset: Literal["latency", "throughput"] | None = flag(
        None, "all GPUs for one sample, or one for each; default: latency for the spare ones"
    )
    dp_shard_size: NonNegativeInt = flag(0, "ranks that divide the weights; 0: only if too large")
    cp_size: NonNegativeInt = flag(0, "ranks that divide a sample's tokens; 0: by the preset")
    cfgp_size: NonNegativeInt = flag(0, "ranks that divide the guidance branches; 0: likewise")
    tensor_parallel_size: PositiveInt = flag(1, "GPUs for each of the reasoner's vLLM engines")

    @property
    def spread_by(self) -> list[str]:
        """The flags that ask for a generator of several ranks."""
        sizes = {key: getattr(self, key) for key in ("dp_shard_size", "cp_size", "cfgp_size")}
        return [f"--{key.replace('_', '-')} {size}" for key, size in sizes.items() if size > 1]

    @property
    def offload(self) -> Literal["none", "text", "layers"]:
        if self.enable_layerwise_offload:
            return "layers"
        return "text" if self.enable_cpu_offload else "none"

    @property
    def in_fp8(self) -> bool:
        return self.quantization_method == "fp8"

    def precision_on(self, device: str) -> Precision:
        return self.dtype or ("bfloat16" if device == "cuda" else "float32")

    @model_validator(mode="before")
    @classmethod
    def _tuning_the_cache_asks_for_it(cls, values: dict[str, Any]) -> dict[str, Any]:
        tuned = any(key.startswith("diffusion_cache_") for key in values)
        return {"diffusion_cache": tuned} | values

    @model_validator(mode="after")
    def _fits_the_backend(self) -> Self:
        for key in ("diffusion_cache", "enable_cpu_offload", "enable_layerwise_offload"):
            if getattr(self, key) and self.backend == "diffusers":
                raise UserError(f"--{key.replace('_', '-')} needs --backend fast.")
        if self.in_fp8 and (self.backend == "diffusers" or self.dp_shard_size > 1):
            raise UserError(
                "--quantization-method fp8 needs --backend fast, and whole weights on each GPU. "
                "Leave it out, or leave out --backend and --dp-shard-size."
            )
        if self.spread_by and self.backend == "diffusers":
            raise UserError(f"{self.spread_by[0]} needs --backend fast.")
        if self.dp_shard_size > 1 and self.offload != "none":
            raise UserError(
                f"--dp-shard-size {self.dp_shard_size} keeps the weights on the GPUs, so it cannot "
                "offload them. Give only one of the two."
            )
        return self


class BatchOptions(Section):
    revision: Text | None = flag(None, "of a checkpoint on the Hub")
    embodiments: Text | None = flag(None, "a JSON or YAML file that declares your own")
    dp_replicate_size: NonNegativeInt = flag(0, "replicas; 0 fills the GPUs, or the CPU nodes")
    keep_going: bool = flag(False, "exit with 0 even if samples failed")
    skip_invalid_samples: bool = flag(False, "mark invalid samples as skipped, and run the rest")
    benchmark: bool = flag(False, "write benchmark.json, and run finished samples again")
    warmup: NonNegativeInt = flag(0, "untimed runs of each batch")
    num_iterations: PositiveInt = flag(1, "timed runs of each batch")
    profile: bool = flag(False, "write a Chrome trace beside each batch's first sample")
    debug: bool = flag(False, "show stack traces, and save each sample's latents")


class GenerateSettings(BatchOptions, ModelOptions):
    checkpoint_path: Text
    output_dir: Text
    cluster: ClusterSettings = ClusterSettings()
    guardrails: GuardrailSettings = GuardrailSettings()
    upsampler: UpsamplerSettings = UpsamplerSettings()
