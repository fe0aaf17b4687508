"""Attention for training: many rows in one kernel, whose lengths change with every pass."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cosmos_ray.models.cosmos3.model import Condition, Cosmos3Flow
from cosmos_ray.models.cosmos3.towers import Heads, Keys
from cosmos_ray.models.language.attention import Segments, flash_attention, has_flash
from cosmos_ray.parallel.divisible import Part
from cosmos_ray.protocols.flow import FlowQuery, FlowRow
from cosmos_ray.protocols.model import MicroBatch

_OTHER_WAYS_IN = ("action_proj_in", "action_modality", "audio_proj_in", "audio_modality")


class PackedFlow(Cosmos3Flow):
    _last = True

    def keep(self, part: Part) -> None:
        self.context, self._last = part.context, part.last
        for tower in (self.text, self.generator):
            tower.blocks = [tower.blocks[at] for at in part.layers]

    def carried_tokens(self, rows: Sequence[FlowRow]) -> list[int]:
        """Between stages go the text's states, and then this rank's of the generator."""
        words = sum(map(len, {row.text for row in rows}))
        return [words, self.context.share_of(sum(self._lengths(rows)))]

    def __call__(self, query: FlowQuery, carried: Tensor | None = None) -> Tensor:
        """The velocity, or before the last stage what the next one is to go on from."""
        text = hidden = None
        if carried is not None:
            text, hidden = carried.split(self.carried_tokens(query.rows))
        text, condition = self.packed(query.rows, text, query.frozen_past)
        if hidden is None:
            hidden = self.context.part(self._embed(query.x, query.t, condition))
        hidden = self._generate(hidden, condition)
        return self._answer(hidden, condition) if self._last else torch.cat([text, hidden])

    def _embed(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """If any rank's rows may send gradients back through the blocks, every rank's must."""
        hidden = super()._embed(x, t, condition)
        if torch.is_grad_enabled() and not hidden.requires_grad:
            trained = (name for name, p in self.library.named_parameters() if p.requires_grad)
            hidden.requires_grad_(any(name.startswith(_OTHER_WAYS_IN) for name in trained))
        return hidden

    @torch.no_grad()
    def packed(
        self, rows: Sequence[FlowRow], text: Tensor | None = None, frozen_past: bool = False
    ) -> tuple[Tensor, Condition]:
        """With the text's last states. Rows with one text share its keys.

        The finished chunks that any row sees are among the rows.
        """
        like = self._weight
        texts = list(dict.fromkeys(row.text for row in rows))
        spans, lengths = _spans([len(text) for text in texts]), self._lengths(rows)
        causal = Packing(spans, spans, like, causal=True)
        text, layers = self._text_keys(texts, causal, None if text is None else text.detach())
        layers, words = self._lagged(layers, dict(zip(texts, spans, strict=True)), rows)
        own = _spans(lengths)
        named = {row.link.name: span for row, span in zip(rows, own, strict=True)}
        seen = [
            np.concatenate([its + sum(lengths), *(named[name] for name in row.link.past), span])
            for row, its, span in zip(rows, words, own, strict=True)
        ]
        packing = Packing(own, seen, like, causal=False)
        if frozen_past:
            packing.freeze(np.repeat([row.link.name is not None for row in rows], lengths))
        return text, self._laid_out(rows, [partial(packing, text=keys) for keys in layers])

    def _lagged(
        self, layers: list[Keys], spans: dict[tuple[int, ...], np.ndarray], rows: Sequence[FlowRow]
    ) -> tuple[list[Keys], list[np.ndarray]]:
        """The keys, then those of each text that has moved along; and where each row's are."""
        parts, places, end = [layers], [], len(layers[0][0])
        for row in rows:
            span = spans[row.text]
            if row.link.lag:
                own = slice(span[0], span[-1] + 1)
                parts.append(self._moved([(key[own], value[own]) for key, value in layers], row))
                span, end = np.arange(end, end + len(span)), end + len(span)
            places.append(span)
        if len(parts) > 1:
            by_layer = (zip(*layer, strict=True) for layer in zip(*parts, strict=True))
            layers = [(torch.cat(keys), torch.cat(values)) for keys, values in by_layer]
        return layers, places


class Packing:
    """For each row, where its queries are, and its keys among the tokens and then the text."""

    def __init__(
        self, queries: list[np.ndarray], keys: list[np.ndarray], like: Tensor, causal: bool
    ) -> None:
        def on_device(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(like.device)

        self._frozen: Tensor | None = None
        self._device = like.device
        self._causal, self._flash = causal, like.dtype != torch.float32 and has_flash(like.device)
        if self._flash:
            new, seen = ([len(row) for row in rows] for rows in (queries, keys))
            micro = MicroBatch([], [], like.device)
            self._segments = Segments.along(np.concatenate(keys), new, seen, micro, True)
            return
        # Rows with as many queries run as a batch, in which only the keys are padded.
        alike: dict[int, list[int]] = {}
        for at, row in enumerate(queries):
            alike.setdefault(len(row), []).append(at)
        self._batches = []
        for members in alike.values():
            padded = np.full((len(members), max(len(keys[at]) for at in members)), -1)
            for line, at in zip(padded, members, strict=True):
                line[: len(keys[at])] = keys[at]
            asking = np.stack([queries[at] for at in members])
            self._batches.append(tuple(map(on_device, (asking, padded.clip(0), padded >= 0))))
        self._back = torch.cat([asking.flatten() for asking, _, _ in self._batches]).argsort()

    def freeze(self, tokens: np.ndarray) -> None:
        """No gradient is to pass through the keys of the tokens that are true here."""
        self._frozen = torch.from_numpy(tokens).to(self._device).view(-1, 1, 1)

    def __call__(self, heads: Heads, text: Keys | None = None) -> Tensor:
        query, key, value = heads[:3]
        if self._frozen is not None:
            key, value = (torch.where(self._frozen, each.detach(), each) for each in (key, value))
        if text:
            key, value = torch.cat([key, text[0]]), torch.cat([value, text[1]])
        if self._flash:
            key, value = (_at(states, self._segments.key_index) for states in (key, value))
            scale = query.shape[-1] ** -0.5
            return flash_attention(query, key, value, self._segments, scale, self._causal).flatten(
                1
            )
        outputs = []
        for asking, seen, real in self._batches:
            attended = F.scaled_dot_product_attention(
                _at(query, asking).transpose(1, 2),
                _at(key, seen).transpose(1, 2),
                _at(value, seen).transpose(1, 2),
                attn_mask=None if self._causal else real[:, None, None],
                is_causal=self._causal,
                enable_gqa=True,
            )
            outputs.append(attended.transpose(1, 2).flatten(2).flatten(0, 1))
        return _at(torch.cat(outputs), self._back)


def _at(states: Tensor, places: Tensor) -> Tensor:
    return states.index_select(0, places.flatten()).unflatten(0, places.shape)


def _spans(lengths: Sequence[int]) -> list[np.ndarray]:
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
