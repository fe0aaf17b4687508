"""Cosmos3 as a flow model: Diffusers' arithmetic, for many rows, with the text read once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cosmos_ray.models.cosmos3.attention import attend, kernels_for
from cosmos_ray.models.cosmos3.layout import as_latents, as_tokens, grid, positions
from cosmos_ray.models.cosmos3.towers import Keys, Rope, Tower
from cosmos_ray.protocols.flow import FlowRow, Track, flat

Texts = Mapping[tuple[int, ...], list[Keys]]  # by token ids, then by layer


@dataclass(frozen=True)
class Condition:
    rows: tuple[FlowRow, ...]
    texts: list[list[Keys]]  # by row, then by layer
    lengths: list[int]  # of each row, without its text
    rope: Rope
    context: dict[Track, Tensor]  # embedded
    time_of: Tensor  # each token's frame, counted from 1; 0 if it is clean
    free: Tensor


class Cosmos3Flow:
    """`library` is a `Cosmos3OmniTransformer`, with any adapter already in it. Gradients flow."""

    def __init__(self, library: Any) -> None:
        self.library, self._patch = library, library.config.latent_patch_size
        self.text, self.generator = (Tower(library.layers, text) for text in (True, False))

    @property
    def _weight(self) -> Tensor:
        return self.library.norm_moe_gen.weight

    def read(self, texts: Iterable[tuple[int, ...]]) -> Texts:
        """Run the text tower once over all of these."""
        keys: dict[tuple[int, ...], list[Keys]] = {text: [] for text in texts}
        if not (lengths := list(map(len, keys))):
            return keys
        table = self.library.embed_tokens
        ids = torch.tensor([token for text in keys for token in text], device=table.weight.device)
        hidden = table(ids).to(self._weight.device)
        places = torch.cat([torch.arange(length) for length in lengths]).expand(3, -1)
        with kernels_for(hidden, longest=0):
            _, layers = self.text(
                hidden, self._rope(places), lambda _: partial(attend, lengths=lengths)
            )
        while layers:
            pieces = (states.split(lengths) for states in layers.pop(0))
            for own, key, value in zip(keys.values(), *pieces, strict=True):
                own.append((key.clone(), value.clone()))  # so that each can be dropped alone
        return keys

    def condition(self, rows: Sequence[FlowRow], texts: Texts | None = None) -> Condition:
        texts = texts or self.read(row.text for row in rows)
        places = [positions(row, self.library.config) for row in rows]
        time_of, frames = [], 0
        for row in rows:
            for track in (*row.context, *row.tracks):
                count, *area = grid(track, self._patch)
                own = (torch.arange(count) + frames + 1) * torch.tensor(track.noisy)
                time_of.append(own.repeat_interleave(math.prod(area)))
                frames += count * (track in row.tracks)
        return Condition(
            tuple(rows),
            [texts[row.text] for row in rows],
            [each.shape[1] for each in places],
            self._rope(torch.cat(places, dim=1)),
            {track: self._embedded(track, track.clean) for row in rows for track in row.context},
            torch.cat(time_of).to(self._weight.device),
            flat([track.free() for row in rows for track in row.tracks]),
        )

    def velocity(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        def attend_at(depth: int) -> Any:
            texts = [text[depth] for text in condition.texts]
            return partial(attend, lengths=condition.lengths, texts=texts)

        hidden = self._embed(x, t, condition)
        with kernels_for(hidden, max(condition.lengths)):
            hidden, _ = self.generator(hidden, condition.rope, attend_at)
        return self._head(self.library.norm_moe_gen(hidden), condition)

    def shortcut(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self._head(self._embed(x, t, condition), condition)

    def _rope(self, places: Tensor) -> Rope:
        device, dtype = self._weight.device, self._weight.dtype
        cos, sin = self.library.rotary_emb(places[:, None].to(device), device, dtype)
        return cos[0].unsqueeze(1), sin[0].unsqueeze(1)

    def _embed(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        library, tokens, at = self.library, [], 0
        for row in condition.rows:
            tokens += [condition.context[track] for track in row.context]
            for track in row.tracks:
                latents = x[at : (at := at + track.clean.numel())].view(track.clean.shape)
                tokens.append(self._embedded(track, latents))
        waves = library.time_proj(t * (1000 * library.config.timestep_scale))
        times = library.time_embedder(waves.to(library.time_embedder.linear_1.weight.dtype))
        times = torch.cat([torch.zeros_like(times[:1]), times]).to(self._weight.dtype)
        return torch.cat(tokens) + times[condition.time_of]

    def _embedded(self, track: Track, latents: Tensor) -> Tensor:
        library, tokens = self.library, as_tokens(latents.to(self._weight.dtype), self._patch)
        if track.kind == "vision":
            return library.proj_in(tokens)
        if track.kind == "sound":
            return library.audio_proj_in(tokens) + library.audio_modality_embed
        return _in_domain(library.action_proj_in, tokens, track) + library.action_modality_embed

    def _head(self, hidden: Tensor, condition: Condition) -> Tensor:
        library, latents, at = self.library, [], 0
        for row in condition.rows:
            for track in (*row.context, *row.tracks):
                tokens = hidden[at : (at := at + math.prod(grid(track, self._patch)))]
                if track in row.context:
                    continue
                if track.kind == "action":
                    tokens = _in_domain(library.action_proj_out, tokens, track)
                else:
                    linear = library.proj_out if track.kind == "vision" else library.audio_proj_out
                    tokens = linear(tokens)
                latents.append(as_latents(tokens, track, self._patch))
        return flat(latents).float() * condition.free


def _in_domain(layer: Any, tokens: Tensor, track: Track) -> Tensor:
    """The layer's own forward copies its weights for each token, and waits for the card."""
    weight = layer.fc.weight[track.domain].view(layer.input_size, layer.output_size)
    return tokens @ weight + layer.bias.weight[track.domain]
