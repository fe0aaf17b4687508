"""Sampling with a Transformers model and its KV cache: on a CPU, or where vLLM cannot serve."""

import itertools
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from cosmos_ray.engines.base import Completion, KeepsWeights, Request
from cosmos_ray.engines.drawing import draw, uniforms_of
from cosmos_ray.models.kinds import DENSE_TYPES, attends_plainly
from cosmos_ray.models.language.stock import media_inputs
from cosmos_ray.models.library import empty_model
from cosmos_ray.parallel.sharding import allocate, freeze_as, weights_of
from cosmos_ray.protocols.tokens import common_prefix

# Sequences times their greatest length: bounds the KV cache.
MAX_CACHED_TOKENS = 2**16


class TransformersEngine(KeepsWeights):
    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self._model = empty_model(folder)
        freeze_as(self._model, dtype)
        allocate(self._model, device)
        super().__init__({name: own.copy_ for name, own in weights_of(self._model).items()}, device)
        self._running: dict[str, tuple[Request, Iterator[list[Completion]]]] = {}

    def generate(self, requests: Sequence[Request], stop_ids: Set[int]) -> list[Completion]:
        longest = max(len(request.prompt_ids) for request in requests)
        longest += max(request.sampling.max_tokens for request in requests)
        size = max(MAX_CACHED_TOKENS // longest, 1)
        alike = [list(run) for _, run in itertools.groupby(requests, _shared_in_a_batch)]
        batches = [run[at : at + size] for run in alike for at in range(0, len(run), size)]
        return [done for batch in batches for done in [*self._decode(batch, stop_ids)][-1]]

    def add(self, key: str, request: Request, stop_ids: Set[int]) -> None:
        self._running[key] = request, self._decode([request], stop_ids)

    def step(self) -> dict[str, list[int]]:
        # A model may keep a picture's positions between its calls, so those take turns.
        shown = [key for key, (request, _) in self._running.items() if request.media]
        tokens = {}
        for key in [key for key in self._running if key not in shown[1:]]:
            if completions := next(self._running[key][1], None):
                tokens[key] = completions[0].token_ids[-1:]
            else:
                self.abort(key)
        return tokens

    def abort(self, key: str) -> None:
        self._running.pop(key, None)

    @torch.inference_mode()
    def _decode(
        self, requests: Sequence[Request], stop_ids: Set[int]
    ) -> Iterator[list[Completion]]:
        """The completions after each token. Those that are the same so far share one row."""
        prompts = list(dict.fromkeys(tuple(request.prompt_ids) for request in requests))
        row_of = {index: prompts.index(tuple(r.prompt_ids)) for index, r in enumerate(requests)}
        cache, media = DynamicCache(config=self._model.config), requests[0].media
        opening = self._read_opening(prompts, cache)
        prompts = [ids[opening:] for ids in prompts]
        width = max(map(len, prompts))
        tokens = torch.tensor([[0] * (width - len(ids)) + list(ids) for ids in prompts])
        visible = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts])
        visible = F.pad(visible, (opening, 0), value=1)
        limits = [request.sampling.max_tokens for request in requests]
        draws = np.stack([uniforms_of(request, max(limits)) for request in requests])
        sampling = requests[0].sampling
        completions = [Completion([], []) for _ in requests]

        for position in range(max(limits)):
            inputs: dict[str, Tensor] = {}
            if media is None:
                positions = (visible.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
                inputs = {"attention_mask": visible, "position_ids": positions}
            elif position == 0:
                inputs = media_inputs([media], width, self._device)
            inputs = {
                name: t.to(self._device) for name, t in (inputs | {"input_ids": tokens}).items()
            }
            logits = self._model(**inputs, cache=cache, use_cache=True, logits_to_keep=1).logits
            logits = logits[list(row_of.values()), -1].float()
            for token, bias in sampling.logit_bias.items():
                logits[:, token] += bias
            for own, index in zip(logits, row_of, strict=True):
                _penalize(own, requests[index], completions[index].token_ids)
            uniform = torch.from_numpy(draws[list(row_of), position]).to(self._device)
            chosen, logprobs = (each.tolist() for each in draw(logits, uniform, sampling))
            branches: dict[tuple[int, int], int] = {}
            for (index, row), token, logprob in zip(
                list(row_of.items()), chosen, logprobs, strict=True
            ):
                completions[index].token_ids.append(token)
                completions[index].logprobs.append(logprob)
                if token in stop_ids or position + 1 == limits[index]:
                    del row_of[index]
                else:
                    row_of[index] = branches.setdefault((row, token), len(branches))
            yield completions
            if not branches:
                break
            parents, last = torch.tensor(list(branches)).T
            if not torch.equal(parents, torch.arange(len(visible))):
                cache.reorder_cache(parents)
            tokens = last[:, None]
            visible = torch.cat([visible[parents], torch.ones_like(tokens)], dim=1)

    def _read_opening(self, prompts: Sequence[tuple[int, ...]], cache: DynamicCache) -> int:
        """Once for all, what every prompt begins with. Returns how many tokens that is."""
        config = self._model.config
        # The padding will come after it, which only plain attention can look past.
        if len(prompts) < 2 or config.model_type not in DENSE_TYPES or not attends_plainly(config):
            return 0
        first, last = np.array(min(prompts)), np.array(max(prompts))
        if length := min(common_prefix(first, last), min(map(len, prompts)) - 1):
            opening = torch.from_numpy(first[None, :length]).to(self._device)
            self._model.base_model(opening, cache=cache, use_cache=True)
            cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.int64))
        return length


def _shared_in_a_batch(request: Request) -> object:
    # A prompt with media goes alone, unpadded, so that the model places its pictures itself.
    shown = request.media and (request.media.key, request.prompt_ids)
    return shown, request.sampling.model_dump(exclude={"max_tokens"})


def _penalize(logits: Tensor, request: Request, written: list[int]) -> None:
    """In place, and in vLLM's order. A token counts once, however often it came."""
    if (scale := request.sampling.repetition_penalty) != 1:
        seen = list({*request.prompt_ids, *written})
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * scale, logits[seen] / scale)
    if request.sampling.presence_penalty:
        logits[list(set(written))] -= request.sampling.presence_penalty
