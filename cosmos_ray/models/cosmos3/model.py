"""Cosmos3 as a flow model: Diffusers' arithmetic, for many rows, with the text read once."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos_ray.models.cosmos3.attention import attend, kernels_for
from cosmos_ray.models.cosmos3.layout import as_latents, as_tokens, frame_time, grid, positions
from cosmos_ray.models.cosmos3.towers import Attend, Heads, Keys, Rope, Tower
from cosmos_ray.models.rotary import rotated
from cosmos_ray.parallel.context import ALONE, Context
from cosmos_ray.protocols.flow import FlowRow, Track, flat

Known = Mapping[Any, list[Keys]]  # by a text's token ids or a finished chunk's name, then by layer


@dataclass(frozen=True)
class Condition:
    rows: tuple[FlowRow, ...]
    attends: Sequence[Attend]  # by layer, each with the keys of the rows' texts and pasts
    lengths: list[int]  # of each row, without its text
    rope: Rope
    time_of: Tensor  # each token's frame, counted from 1; 0 if it is clean
    free: Tensor


class Cosmos3Flow:
    """`library` is a `Cosmos3OmniTransformer`, with any adapter already in it. Gradients flow."""

    def __init__(self, library: Any, context: Context = ALONE) -> None:
        """The ranks of `context` divide the generator's tokens. Each reads all the text."""
        self.library, self._patch = library, library.config.latent_patch_size
        self.context = context
        self.text, self.generator = (Tower(library.layers, text) for text in (True, False))

    @property
    def _weight(self) -> Tensor:
        return self.library.norm_moe_gen.weight

    def read(self, texts: Iterable[tuple[int, ...]]) -> Known:
        """Run the text tower once over all of these."""
        distinct = list(dict.fromkeys(texts))
        if not (lengths := list(map(len, distinct))):
            return {}
        with kernels_for(self._weight, longest=0):
            _, layers = self._text_keys(distinct, partial(attend, lengths=lengths))
        return dict(zip(distinct, _by_row(layers, lengths), strict=True))

    def remember(self, finished: Sequence[FlowRow], known: Known) -> Known:
        """Run the generator once over these chunks, for the keys that later ones attend to."""
        if not finished:
            return {}
        condition, layers = self.condition(finished, known), list[Keys]()

        def noting(heads: Heads, attend: Attend) -> Tensor:
            layers.append((heads.key, heads.value))
            return attend(heads)

        noted = replace(condition, attends=[partial(noting, attend=a) for a in condition.attends])
        x = flat([track.clean for row in finished for track in row.tracks])
        hidden = self._embed(x, x.new_zeros(sum(row.frames for row in finished)), condition)
        with kernels_for(self._weight, max(condition.lengths)):
            self._generate(self.context.part(hidden), noted)
        names = [row.link.name for row in finished]
        return dict(zip(names, _by_row(layers, condition.lengths), strict=True))

    def condition(self, rows: Sequence[FlowRow], known: Known | None = None) -> Condition:
        known = known or self.read(row.text for row in rows)
        by_row = [
            zip(self._moved(known[r.text], r), *(known[name] for name in r.link.past), strict=True)
            for r in rows
        ]
        lengths, layers = self._lengths(rows), zip(*by_row, strict=True)
        return self._laid_out(rows, [partial(attend, lengths=lengths, known=k) for k in layers])

    def velocity(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        with kernels_for(self._weight, max(condition.lengths)):
            return self._velocity(x, t, condition)

    def shortcut(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self._head(self._embed(x, t, condition), condition)

    def _text_keys(
        self, texts: Sequence[tuple[int, ...]], causal: Attend, hidden: Tensor | None = None
    ) -> tuple[Tensor, list[Keys]]:
        """The last states, and the keys by layer, with the texts end to end."""
        if hidden is None:
            table, ids = self.library.embed_tokens, [token for text in texts for token in text]
            hidden = table(torch.tensor(ids, device=table.weight.device)).to(self._weight.device)
        places = torch.cat([torch.arange(len(text)) for text in texts]).expand(3, -1)
        hidden, layers = self.text(hidden, self._rope(places), lambda _: causal)
        own = self.context.own_heads
        return hidden, [(own(key), own(value)) for key, value in layers]

    def _moved(self, text: list[Keys], row: FlowRow) -> list[Keys]:
        """The keys of the row's text, by layer, as if it stood later by the row's lag."""
        if not row.link.lag:
            return text
        later = row.link.lag * frame_time(row, self.library.config)
        rope = self._rope(torch.tensor([[later], [0], [0]]))
        return [(rotated(key, *rope), value) for key, value in text]

    def _lengths(self, rows: Sequence[FlowRow]) -> list[int]:
        return [sum(map(self._tokens, (*row.context, *row.tracks))) for row in rows]

    def _tokens(self, track: Track) -> int:
        return math.prod(grid(track, self._patch))

    def _laid_out(self, rows: Sequence[FlowRow], attends: Sequence[Attend]) -> Condition:
        places = [positions(row, self.library.config) for row in rows]
        time_of, areas, frames = [], [], 0
        for row in rows:
            for track in (*row.context, *row.tracks):
                count, *area = grid(track, self._patch)
                time_of += [at * noisy for at, noisy in enumerate(track.noisy, frames + 1)]
                areas += [math.prod(area)] * count
                frames += count * (track in row.tracks)
        return Condition(
            tuple(rows),
            attends,
            self._lengths(rows),
            self._rope(torch.cat(places, dim=1)),
            torch.from_numpy(np.repeat(time_of, areas)).to(self._weight.device),
            flat([track.free() for row in rows for track in row.tracks]),
        )

    def _velocity(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        hidden = self._generate(self.context.part(self._embed(x, t, condition)), condition)
        return self._answer(hidden, condition)

    def _generate(self, hidden: Tensor, condition: Condition) -> Tensor:
        """This rank's tokens through the generator's blocks."""
        context, (cos, sin) = self.context, condition.rope

        def attend_at(depth: int) -> Attend:
            def over_all(*states: Tensor) -> Tensor:
                return condition.attends[depth](Heads(*states))

            return lambda heads: context.attend(over_all, *heads[:3], length=len(cos))

        return self.generator(hidden, (context.part(cos), context.part(sin)), attend_at)[0]

    def _answer(self, hidden: Tensor, condition: Condition) -> Tensor:
        hidden = self.context.joined(self.library.norm_moe_gen(hidden), sum(condition.lengths))
        return self._head(hidden, condition)

    def _rope(self, places: Tensor) -> Rope:
        device, dtype = self._weight.device, self._weight.dtype
        cos, sin = self.library.rotary_emb(places[:, None].to(device), device, dtype)
        return cos[0].unsqueeze(1), sin[0].unsqueeze(1)

    def _embed(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        library, rows = self.library, condition.rows
        moving = [track for row in rows for track in row.tracks]
        states = iter(x.split([track.clean.numel() for track in moving]))
        tracks = [track for row in rows for track in (*row.context, *row.tracks)]
        latents = [
            track.clean if track in row.context else next(states).view(track.clean.shape)
            for row in rows
            for track in (*row.context, *row.tracks)
        ]
        waves = library.time_proj(t * (1000 * library.config.timestep_scale))
        times = library.time_embedder(waves.to(library.time_embedder.linear_1.weight.dtype))
        times = torch.cat([torch.zeros_like(times[:1]), times]).to(self._weight.dtype)
        embedded = torch.cat(_by_kind(self._way_in, tracks, latents))
        return embedded + F.embedding(condition.time_of, times)

    def _head(self, hidden: Tensor, condition: Condition) -> Tensor:
        every = [
            (t, t in row.tracks) for row in condition.rows for t in (*row.context, *row.tracks)
        ]
        pieces = hidden.split([self._tokens(track) for track, _ in every])
        tracks = [track for track, moves in every if moves]
        tokens = [piece for piece, (_, moves) in zip(pieces, every, strict=True) if moves]
        return torch.cat(_by_kind(self._way_out, tracks, tokens)).float() * condition.free

    def _way_in(self, latents: Tensor, like: Track) -> Tensor:
        library, tokens = self.library, as_tokens(latents.to(self._weight.dtype), self._patch)
        if like.kind == "vision":
            return library.proj_in(tokens)
        if like.kind == "sound":
            return library.audio_proj_in(tokens) + library.audio_modality_embed
        embedded = _in_domain(library.action_proj_in, tokens, like.domain)
        return embedded + library.action_modality_embed

    def _way_out(self, tokens: Tensor, like: Track) -> Tensor:
        library = self.library
        if like.kind == "action":
            tokens = _in_domain(library.action_proj_out, tokens, like.domain)
        else:
            tokens = (library.proj_out if like.kind == "vision" else library.audio_proj_out)(tokens)
        return as_latents(tokens, like, self._patch).flatten(1)


def _by_row(layers: list[Keys], lengths: list[int]) -> list[list[Keys]]:
    """It empties `layers`, and copies, so that each row's keys can be dropped alone."""
    rows: list[list[Keys]] = [[] for _ in lengths]
    while layers:
        pieces = (states.split(lengths) for states in layers.pop(0))
        for own, key, value in zip(rows, *pieces, strict=True):
            own.append((key.clone(), value.clone()))
    return rows


def _by_kind(
    way: Callable[[Tensor, Track], Tensor], tracks: Sequence[Track], values: Sequence[Tensor]
) -> list[Tensor]:
    """Each track's values through `way`, as one stack for all the tracks of a kind and shape."""
    alike: dict[Any, list[int]] = {}
    for at, track in enumerate(tracks):
        alike.setdefault((track.kind, track.domain, track.clean.shape), []).append(at)
    outputs: dict[int, Tensor] = {}
    for places in alike.values():
        together = way(torch.stack([values[at] for at in places]), tracks[places[0]])
        outputs.update(zip(places, together.unbind(), strict=True))
    return [outputs[at] for at in range(len(tracks))]


def _in_domain(layer: Any, tokens: Tensor, domain: int) -> Tensor:
    """The layer's own forward copies its weights for each token, and waits for the card."""
    weight = layer.fc.weight[domain].view(layer.input_size, layer.output_size)
    return tokens @ weight + layer.bias.weight[domain]
