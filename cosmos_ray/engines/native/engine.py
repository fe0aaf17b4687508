"""The loop: read new prompts, replay a burst of steps, and only then look at their tokens."""

import itertools
from collections.abc import Sequence, Set
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cosmos_ray.budget import runs_within
from cosmos_ray.config.sampling import RolloutSettings, Sampling
from cosmos_ray.engines.base import Completion, KeepsWeights, Request, cache_bytes, graph_sizes
from cosmos_ray.engines.drawing import draw, draw_scaled, is_plain
from cosmos_ray.engines.native.cache import Cache, require_sound_kernel
from cosmos_ray.engines.native.decoder import Decoder
from cosmos_ray.engines.native.pages import BURST, Pages, Prefix, Run, most_pages
from cosmos_ray.errors import UserError
from cosmos_ray.models.compilation import compile_for_any_length
from cosmos_ray.models.fp8 import require_fp8
from cosmos_ray.models.language.attention import Segments, attend_by_segment
from cosmos_ray.models.language.packing import pack
from cosmos_ray.models.library import empty_model
from cosmos_ray.parallel.sharding import freeze_as
from cosmos_ray.protocols.model import MicroBatch

READ_TOKENS = 8192  # of prompts, in one pass
CPU_CACHE_BYTES = 2**30
_WARM_UP_ROWS = 128  # the compiler tunes its kernels to the first size that it sees
_MEMORY_KEY = "rollout.gpu_memory_utilization"


class NativeEngine(KeepsWeights):
    @torch.no_grad()
    def __init__(
        self,
        folder: Path,
        dtype: torch.dtype,
        device: torch.device,
        settings: RolloutSettings,
        sequences: int,
        compiled: bool,
    ) -> None:
        freeze_as(library := empty_model(folder), dtype)
        self._sizes = graph_sizes(max(sequences, _WARM_UP_ROWS))[1:]
        length, rows = settings.max_model_len, self._sizes[-1]
        room = CPU_CACHE_BYTES
        if device.type == "cuda":
            room = cache_bytes(library, dtype, 1, settings.gpu_memory_utilization, _MEMORY_KEY)
        if fp8 := settings.quantization == "fp8":
            require_fp8(device, "rollout.quantization")
        self._decoder = Decoder(library, device, length + BURST, fp8)
        super().__init__(self._decoder.loaders, device)
        head, layers = self._decoder.head.weight, library.get_decoder().layers
        heads = library.config.num_key_value_heads, layers[0].self_attn.head_dim
        self._cache = Cache(len(layers), *heads, head, rows, length)
        self._most_pages = room // self._cache.page_bytes
        if self._most_pages <= most_pages(length):
            raise UserError(
                f"One row of rollout.max_model_len={length} does not fit the engine's "
                f"{room / 2**30:.1f} GiB of cache. Lower it, or raise {_MEMORY_KEY}."
            )
        # What a step reads and writes. Graphs hold these addresses.
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=device)
        self._logprobs = torch.zeros(rows, device=device)
        self._uniform = torch.zeros(rows, dtype=torch.float64, device=device)
        self._bias = torch.zeros(len(head), device=device)
        self._temperature = torch.ones(1, device=device)
        self._graphs: dict[object, torch.cuda.CUDAGraph] = {}
        self._draw_plainly = _draw_plainly
        if device.type == "cuda":
            require_sound_kernel(library.config.num_attention_heads, *heads, head)
            self._stream = torch.cuda.Stream()
            if compiled:
                self._decoder.compile()
                self._draw_plainly = compile_for_any_length(
                    _draw_plainly, lambda logits, uniform, *_: [(logits, 0), (uniform, 0)]
                )
            # Now, while the trainer is starting.
            self.generate([Request([0], Sampling(max_tokens=1), 0)] * _WARM_UP_ROWS, set())
            self.sleep()

    def sleep(self) -> None:
        self._cache.free()
        super().sleep()

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], stop_ids: Set[int]) -> list[Completion]:
        runs = list(map(Run, requests))
        for sampling, alike in itertools.groupby(runs, lambda run: run.request.sampling):
            self._write(list(alike), sampling, stop_ids)
        return [run.written for run in runs]

    def _write(self, runs: list[Run], sampling: Sampling, stop_ids: Set[int]) -> None:
        if sampling.repetition_penalty != 1 or sampling.presence_penalty:
            raise UserError("The native engine has no penalties. Set rollout.engine=vllm.")
        wanted = sum(most_pages(len(run.request.prompt_ids) + sampling.max_tokens) for run in runs)
        self._cache.allocate(count := min(wanted + 1, self._most_pages))
        self._temperature.fill_(sampling.temperature)
        self._bias.zero_()
        for token, bias in sampling.logit_bias.items():
            self._bias[token] = bias
        pages = Pages(runs, count, self._sizes[-1])
        while pages:
            for prefixes in runs_within(READ_TOKENS, pages.make_room(), lambda p: len(p.ids)):
                self._read(prefixes)
            drawn = zip(pages.running, *self._burst(pages.running, sampling), strict=False)
            pages.keep([run.take(tokens, logprobs, stop_ids) for run, tokens, logprobs in drawn])

    def _read(self, prefixes: Sequence[Prefix]) -> None:
        micro, slots = MicroBatch([], [], self._device), self._cache.slots_of(prefixes)
        packed = pack([np.array(prefix.ids) for prefix in prefixes], share_prefixes=False)
        segments = Segments.of(packed, micro)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._cache.write(layer, slots, key, value)
            return attend_by_segment(query, key, value, segments, query.shape[-1] ** -0.5)

        ids, positions = (micro.tensor(e, torch.int64) for e in (packed.tokens, packed.positions))
        self._decoder(ids, positions, attend)

    def _burst(
        self, runs: Sequence[Run], sampling: Sampling
    ) -> tuple[list[list[int]], list[list[float]]]:
        """The next tokens and their log-probs, by row."""
        size = next(size for size in self._sizes if size >= len(runs))
        self._cache.seat(runs, size)
        self._tokens[: len(runs)].copy_(torch.tensor([run.last_token for run in runs]))
        uniforms = np.zeros((size, BURST))
        uniforms[: len(runs)] = [run.uniforms[len(run.written.token_ids) :][:BURST] for run in runs]
        tokens, logprobs = [], []
        steps = sampling.max_tokens - min(len(run.written.token_ids) for run in runs)
        for uniform in torch.from_numpy(uniforms).to(self._device).T[:steps]:
            self._uniform[:size].copy_(uniform)
            self._replay(size, sampling)
            tokens.append(self._tokens[:size].clone())
            logprobs.append(self._logprobs[:size].clone())
        return torch.stack(tokens, 1).tolist(), torch.stack(logprobs, 1).tolist()

    def _replay(self, size: int, sampling: Sampling) -> None:
        key = size, is_plain(sampling) or (sampling.temperature, sampling.top_k, sampling.top_p)
        if graph := self._graphs.get(key):
            graph.replay()
            return
        self._step(size, sampling)  # first, since nothing may be compiled while a graph records
        if self._device.type == "cuda":
            pool = next((each.pool() for each in self._graphs.values()), None)
            graph = self._graphs[key] = torch.cuda.CUDAGraph()
            with torch.cuda.stream(self._stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._step(size, sampling)
                graph.capture_end()

    def _step(self, size: int, sampling: Sampling) -> None:
        tokens, lengths = self._tokens[:size], self._cache.lengths[:size]
        logits = self._decoder.head(self._decoder(tokens, lengths.sum(1), self._cache.attend))
        if is_plain(sampling):
            drawn = self._draw_plainly(logits, self._uniform[:size], self._bias, self._temperature)
        else:
            drawn = draw(logits.float() + self._bias, self._uniform[:size], sampling)
        tokens.copy_(drawn[0])
        self._logprobs[:size].copy_(drawn[1])
        lengths[:, 1] += 1


def _draw_plainly(
    logits: Tensor, uniform: Tensor, bias: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    return draw_scaled((logits.float() + bias) / temperature, uniform)
