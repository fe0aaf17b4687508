"""Cosmos3 as a flow model: Diffusers' arithmetic, for many rows, with the text read once."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos_ray.models.cosmos3.attention import attend, kernels_for
from cosmos_ray.models.cosmos3.layout import as_latents, as_tokens, grid, positions
from cosmos_ray.models.cosmos3.towers import Attend, Heads, Keys, Rope, Tower
from cosmos_ray.parallel.context import ALONE, Context
from cosmos_ray.protocols.flow import FlowRow, Kind, Track, flat

Texts = Mapping[tuple[int, ...], list[Keys]]  # by token ids, then by layer


@dataclass(frozen=True)
class Condition:
    rows: tuple[FlowRow, ...]
    attends: Sequence[Attend]  # by layer, each with the keys of the rows' texts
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

    def read(self, texts: Iterable[tuple[int, ...]]) -> Texts:
        """Run the text tower once over all of these."""
        keys: dict[tuple[int, ...], list[Keys]] = {text: [] for text in texts}
        if not (lengths := list(map(len, keys))):
            return keys
        with kernels_for(self._weight, longest=0):
            _, layers = self._text_keys(list(keys), partial(attend, lengths=lengths))
        while layers:
            pieces = (states.split(lengths) for states in layers.pop(0))
            for own, key, value in zip(keys.values(), *pieces, strict=True):
                own.append((key.clone(), value.clone()))  # so that each can be dropped alone
        return keys

    def condition(self, rows: Sequence[FlowRow], texts: Texts | None = None) -> Condition:
        texts = texts or self.read(row.text for row in rows)
        lengths, layers = self._lengths(rows), zip(*(texts[row.text] for row in rows), strict=True)
        return self._laid_out(rows, [partial(attend, lengths=lengths, texts=t) for t in layers])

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

    def _lengths(self, rows: Sequence[FlowRow]) -> list[int]:
        return [sum(map(self._tokens, (*row.context, *row.tracks))) for row in rows]

    def _tokens(self, track: Track) -> int:
        return math.prod(grid(track, self._patch))

    def _laid_out(self, rows: Sequence[FlowRow], attends: Sequence[Attend]) -> Condition:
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
            attends,
            self._lengths(rows),
            self._rope(torch.cat(places, dim=1)),
            torch.cat(time_of).to(self._weight.device),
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
        tracks, tokens = [], []
        for row in rows:
            for track in (*row.context, *row.tracks):
                latents = track.clean if track in row.context else next(states).view_as(track.clean)
                tokens.append(as_tokens(latents.to(self._weight.dtype), self._patch))
                tracks.append(track)
        waves = library.time_proj(t * (1000 * library.config.timestep_scale))
        times = library.time_embedder(waves.to(library.time_embedder.linear_1.weight.dtype))
        times = torch.cat([torch.zeros_like(times[:1]), times]).to(self._weight.dtype)
        embedded = torch.cat(_by_kind(self._way_in, tracks, tokens))
        return embedded + F.embedding(condition.time_of, times)

    def _head(self, hidden: Tensor, condition: Condition) -> Tensor:
        every = [
            (t, t in row.tracks) for row in condition.rows for t in (*row.context, *row.tracks)
        ]
        pieces = hidden.split([self._tokens(track) for track, _ in every])
        tracks = [track for track, moves in every if moves]
        tokens = [piece for piece, (_, moves) in zip(pieces, every, strict=True) if moves]
        outputs = zip(_by_kind(self._way_out, tracks, tokens), tracks, strict=True)
        return flat([as_latents(*each, self._patch) for each in outputs]).float() * condition.free

    def _way_in(self, tokens: Tensor, kind: Kind, domain: int) -> Tensor:
        library = self.library
        if kind == "vision":
            return library.proj_in(tokens)
        if kind == "sound":
            return library.audio_proj_in(tokens) + library.audio_modality_embed
        return _in_domain(library.action_proj_in, tokens, domain) + library.action_modality_embed

    def _way_out(self, tokens: Tensor, kind: Kind, domain: int) -> Tensor:
        if kind == "action":
            return _in_domain(self.library.action_proj_out, tokens, domain)
        return (self.library.proj_out if kind == "vision" else self.library.audio_proj_out)(tokens)


def _by_kind(
    layer: Callable[[Tensor, Kind, int], Tensor], tracks: Sequence[Track], tokens: Sequence[Tensor]
) -> list[Tensor]:
    """Each track's tokens through its layer, in one call for all the tracks that share it."""
    alike: dict[tuple[Kind, int], list[int]] = {}
    for at, track in enumerate(tracks):
        alike.setdefault((track.kind, track.domain), []).append(at)
    outputs: dict[int, Tensor] = {}
    for (kind, domain), places in alike.items():
        together = layer(torch.cat([tokens[at] for at in places]), kind, domain)
        outputs.update(zip(places, together.split([len(tokens[at]) for at in places]), strict=True))
    return [outputs[at] for at in range(len(tracks))]


def _in_domain(layer: Any, tokens: Tensor, domain: int) -> Tensor:
    """The layer's own forward copies its weights for each token, and waits for the card."""
    weight = layer.fc.weight[domain].view(layer.input_size, layer.output_size)
    return tokens @ weight + layer.bias.weight[domain]
