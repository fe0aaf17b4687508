"""Many rows in one pass through the library's decoder, none of them seeing another."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos_ray.models.language.attention import PACKED_ATTENTION, Segments
from cosmos_ray.models.language.packing import Pack, pack
from cosmos_ray.models.language.pictures import GRID_TYPES, Picture, pictures_of, shown_in
from cosmos_ray.parallel.context import Context
from cosmos_ray.parallel.divisible import Part
from cosmos_ray.protocols.model import MicroBatch
from cosmos_ray.protocols.tokens import Ids, TokenRow

# From here on, an id numbers one of the pack's picture features. So rows share a prefix only if
# they also share its pictures.
_FIRST_FEATURE = 2**24


def prepare_for_packs(library: Any) -> None:
    decoder = library.get_decoder()
    decoder.set_attn_implementation(PACKED_ATTENTION)
    for name, module in decoder.named_modules():
        if name.endswith(".linear_attn"):
            module.forward = partial(_row_by_row, module.forward)


def pack_rows(
    config: Any, rows: Sequence[TokenRow], lengths: Sequence[int], share: bool, part: Part
) -> tuple[Pack, list[Picture]]:
    """Each row's first `lengths` tokens, in a pack that the context can divide."""
    sequences, pictures, first_of, features = [], [], {}, _FIRST_FEATURE
    for row, length in zip(rows, lengths, strict=True):
        ids, shown = row.ids.copy(), shown_in(row, config)
        if row.media:
            if row.media.key not in first_of:
                first_of[row.media.key], features = features, features + shown.sum()
                pictures += pictures_of(row.media, row.ids, shown, config)
            ids[shown] = first_of[row.media.key] + np.arange(shown.sum())
        sequences.append(ids[:length])
    return pack(sequences, share).padded(part.context.size), pictures


def packed_states(
    library: Any,
    rows: Sequence[TokenRow],
    packing: tuple[Pack, list[Picture]],
    micro: MicroBatch,
    part: Part,
    carried: Tensor | None,
) -> Tensor:
    """The hidden states of this rank's tokens, after its layers."""
    (packed, pictures), config = packing, library.config
    own, inputs = part.context.run_of(len(packed.tokens)), {}
    # Qwen3-VL adds picture features after each of its first few layers.
    deep = len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))
    if carried is None or part.layers.start < deep:
        inputs = _embed(library, packed.tokens[own], pictures, micro, part.layers)
    if carried is not None:  # with nothing times the embeddings, all ranks reduce alike
        inputs["inputs_embeds"] = carried[None] + 0 * inputs.get("inputs_embeds", 0)
    # As a view of fewer dimensions, it would have the first block compiled apart from the others.
    inputs["inputs_embeds"] = inputs["inputs_embeds"].clone()
    grid = config.model_type in GRID_TYPES
    positions = _grid_positions(library, rows, packed)[:, None] if grid else packed.positions[None]
    return library.get_decoder()(
        **inputs,
        position_ids=micro.tensor(positions[..., own], torch.int64),
        use_cache=False,
        segments=Segments.of(packed, micro),
        context=part.context,
    ).last_hidden_state[0]


def varying_in_block(
    hidden: Tensor, *, position_embeddings: tuple[Tensor, ...], segments: Segments, **rest: Any
) -> Iterator[tuple[Tensor, int]]:
    by_token = (hidden, rest["position_ids"], *position_embeddings)
    yield from ((tensor, 1) for tensor in by_token if tensor is not None)
    yield from ((tensor, 0) for tensor in segments if isinstance(tensor, Tensor))


def _embed(
    library: Any, tokens: Ids, pictures: list[Picture], micro: MicroBatch, layers: range
) -> dict[str, Any]:
    shown = tokens >= _FIRST_FEATURE
    embeddings = library.get_input_embeddings()(micro.tensor(tokens * ~shown, torch.int64))
    if not pictures:
        return {"inputs_embeds": embeddings[None]}
    tensors = {
        name: torch.from_numpy(np.concatenate([p.tensors[name] for p in pictures])).to(micro.device)
        for name in pictures[0].tensors
    }
    if "image_grid_thw" not in tensors:  # tiles come as one row's
        tensors = {name: tensor[None] for name, tensor in tensors.items()}
    seen = library.base_model.get_image_features(**tensors, return_dict=True)
    index = micro.tensor(tokens[shown] - _FIRST_FEATURE, torch.int64)

    def in_place(features: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(features)).index_select(0, index).to(embeddings.dtype)

    places = micro.tensor(np.flatnonzero(shown), torch.int64)
    inputs: dict[str, Any] = {
        "inputs_embeds": embeddings.index_copy(0, places, in_place(seen.pooler_output))[None]
    }
    if deepstack := getattr(seen, "deepstack_features", None):
        inputs["deepstack_visual_embeds"] = [
            in_place(features) * (layer in layers) for layer, features in enumerate(deepstack)
        ]
        inputs["visual_pos_masks"] = micro.tensor(shown[None], torch.bool)
    return inputs


def _grid_positions(library: Any, rows: Sequence[TokenRow], packed: Pack) -> Ids:
    """M-RoPE: a time, a height and a width for each token."""
    positions = np.tile(packed.positions, (3, 1))
    for row, path in zip(rows, packed.paths, strict=True):
        if row.media:
            shown = shown_in(row, library.config)
            pictures = pictures_of(row.media, row.ids, shown, library.config)
            grids = np.concatenate([picture.tensors["image_grid_thw"] for picture in pictures])
            own, _ = library.base_model.get_rope_index(
                torch.tensor(row.ids[None]), torch.tensor(shown[None]).int(), torch.tensor(grids)
            )
            positions[:, path] = own[:, 0, : len(path)].numpy()
    return positions


@torch.compiler.disable
def _row_by_row(
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    segments: Segments,
    context: Context,
    **_: Any,
) -> Tensor:
    """A recurrent layer would carry its state into the next row, so each path runs alone."""
    seen, new = segments.key_bounds.diff().tolist(), segments.query_bounds.diff().tolist()
    paths = context.joined(hidden_states[0], sum(new)).index_select(0, segments.key_index)
    outputs = [forward(own[None])[0, -n:] for own, n in zip(paths.split(seen), new, strict=True)]
    return context.part(torch.cat(outputs))[None]
