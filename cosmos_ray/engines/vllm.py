"""Sampling on a GPU, with vLLM inside the actor's own process."""

import gc
import os
from collections.abc import Callable, Iterable, Sequence, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cosmos_ray import extras
from cosmos_ray.config.sampling import RolloutSettings
from cosmos_ray.engines.base import Completion, Request, cache_bytes, graph_sizes, require_complete
from cosmos_ray.engines.splitting import why_not_split
from cosmos_ray.engines.vllm_media import engine_input, media_arguments
from cosmos_ray.engines.vllm_ranks import join_ranks
from cosmos_ray.errors import UserError
from cosmos_ray.models.fp8 import require_fp8
from cosmos_ray.models.library import empty_model, sees
from cosmos_ray.models.stored import StoredWeights
from cosmos_ray.parallel.world import Rendezvous, World


class VllmEngine:
    def __init__(
        self,
        folder: Path,
        dtype: torch.dtype,
        settings: RolloutSettings,
        sequences: int,
        keys: str = "the rollout.* settings",
        memory_key: str = "rollout.gpu_memory_utilization",
        *,
        world: World | None = None,
    ) -> None:
        """`keys` and `memory_key` are what the user knows `settings` as, for errors.

        The ranks of a joined `world` split the model. All must get the same calls, at the same
        time and with whole tensors, and all give the same answers.
        """
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # Seeded requests never use this sampler, and it would be compiled by nvcc at the start.
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        library = empty_model(folder)  # before vLLM puts its own config classes in their place
        self._config, self._stored = library.config, StoredWeights(library, folder)
        ways = world.size if world else 1
        if reason := why_not_split(self._config.to_dict(), ways):
            raise UserError(f"vLLM cannot run on {ways} cards: {reason}. Change {keys}.")
        try:
            from vllm import LLM
        except ModuleNotFoundError as error:
            advice = extras.missing("vllm", "The engine vllm", "set rollout.engine=transformers")
            raise UserError(f"{error}: {advice}") from None
        if world is None:  # left to itself, vLLM would open a rendezvous port on every interface
            World(0, 1, torch.device("cuda", 0)).join(Rendezvous())
        sizes = graph_sizes(sequences)
        arguments: dict[str, Any] = {
            "dtype": dtype,
            "load_format": "dummy",  # the first sync brings the weights
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # not the checkpoint's sampling defaults
            "logprobs_mode": "processed_logprobs",
            "enable_sleep_mode": True,
            "distributed_executor_backend": "uni",
            "max_model_len": settings.max_model_len,
            "max_num_seqs": sizes[-1],
            "gpu_memory_utilization": settings.gpu_memory_utilization,
            "kv_cache_memory_bytes": cache_bytes(
                library, dtype, ways, settings.gpu_memory_utilization, memory_key
            ),
            # Decoding replays whole-model CUDA graphs, which need no minute of compilation.
            "compilation_config": {
                "mode": 0,
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": sizes,
            },
            "use_tqdm_on_load": False,
            # The other kernels reorder weights after loading them, or are compiled by nvcc.
            "moe_backend": "triton",
            "gdn_prefill_backend": "triton",
        }
        if quantized := settings.quantization == "fp8":
            require_fp8(torch.device("cuda", 0), keys)
            arguments["quantization"] = "fp8_per_channel"
        if sees(self._config):
            arguments |= media_arguments(self._config, settings.max_model_len)
        if world and ways > 1:
            arguments |= join_ranks(world)
        try:
            self._llm = LLM(str(folder), **arguments | settings.engine_args)
        except (TypeError, ValueError) as error:
            raise UserError(f"vLLM refused {keys}: {error}") from error
        self._asleep, self._syncs, self._quantized = False, 0, quantized
        self._missing: set[str] = set()
        gc.freeze()  # no collection need walk vLLM's millions of objects again

    def sleep(self) -> None:
        if not self._asleep:
            while self._llm.llm_engine.has_unfinished_requests():  # aborted, with a step under way
                self._llm.llm_engine.step()
            self._llm.sleep(level=2)  # drops the weights, and the prefix cache with them
            self._asleep = True

    def begin_sync(self) -> None:
        self.sleep()
        self._llm.wake_up(["weights"])
        names = self._parameter_names()
        if self._quantized:  # each layer takes its plain form again, until it has all its weights
            from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

            self._on_model(initialize_layerwise_reload)
            names &= self._parameter_names()  # without the scales, or a head that is now untied
        self._missing = _as_reported(names)

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # vLLM reads checkpoints, so it knows each tensor by the name that it has there.
        stored = (pair for each in weights for pair in self._stored.as_stored(*each).items())
        if self._quantized:  # a layer may hold these until the next bucket
            stored = ((name, tensor.clone()) for name, tensor in stored)
        loaded = self._on_model(lambda model: model.load_weights(stored))
        self._missing -= _as_reported(loaded)
        torch.cuda.synchronize()  # the trainer reuses the bucket as soon as this returns

    def end_sync(self) -> None:
        require_complete(self._missing)
        if self._quantized:
            from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

            config = self._llm.llm_engine.model_config
            self._on_model(lambda model: finalize_layerwise_reload(model, config))
        torch.cuda.empty_cache()  # of buckets received, since the cache is allocated outside it
        self._llm.wake_up(["kv_cache"])
        self._asleep, self._syncs = False, self._syncs + 1

    def generate(self, requests: Sequence[Request], stop_ids: Set[int]) -> list[Completion]:
        engine = self._llm.llm_engine
        finished: dict[str, Any] = {}
        gc.disable()  # decoding is bound by Python, and collections would take an eighth of it
        try:
            for index, request in enumerate(requests):
                self._add(str(index), request, stop_ids, streamed=False)
            while engine.has_unfinished_requests():
                finished |= {done.request_id: done.outputs[0] for done in engine.step()}
        finally:
            gc.enable()
        outputs = [finished[str(index)] for index in range(len(requests))]
        return [Completion(list(output.token_ids), output.logprobs.logprobs) for output in outputs]

    def add(self, key: str, request: Request, stop_ids: Set[int]) -> None:
        self._add(key, request, stop_ids, streamed=True)

    def step(self) -> dict[str, list[int]]:
        stepped = self._llm.llm_engine.step()
        return {each.request_id: list(each.outputs[0].token_ids) for each in stepped}

    def abort(self, key: str) -> None:
        self._llm.llm_engine.abort_request([key])

    def _parameter_names(self) -> set[str]:
        return self._on_model(lambda model: {name for name, _ in model.named_parameters()})

    def _on_model(self, work: Callable[[Any], Any]) -> Any:
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(self._llm.llm_engine.vllm_config):
            (result,) = self._llm.apply_model(work)
        return result

    def _add(self, key: str, request: Request, stop_ids: Set[int], streamed: bool) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        parameters = SamplingParams(
            seed=request.seed,
            max_tokens=request.sampling.max_tokens,
            temperature=request.sampling.temperature,
            top_p=request.sampling.top_p,
            top_k=request.sampling.top_k,
            repetition_penalty=request.sampling.repetition_penalty,
            presence_penalty=request.sampling.presence_penalty,
            logit_bias=dict(request.sampling.logit_bias) or None,
            stop_token_ids=sorted(stop_ids),
            logprobs=None if streamed else 0,
            flat_logprobs=True,
            detokenize=False,
            skip_clone=True,
            output_kind=RequestOutputKind.DELTA if streamed else RequestOutputKind.FINAL_ONLY,
        )
        # Past `LLM.generate`, which would process the media again and rewrite the prompt's ids.
        prompt = engine_input(request, self._config, self._syncs)
        self._llm.llm_engine.add_request(key, prompt, parameters)


def _as_reported(names: Iterable[str]) -> set[str]:
    """vLLM reports the experts that it has loaded without this part of their name."""
    return {name.replace(".routed_experts.", ".") for name in names}
