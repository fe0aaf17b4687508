"""How much of a GPU the generator will take, from its config alone. Needs no torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cosmos_ray.config.sizes import size_of, whole_latents
from cosmos_ray.errors import UserError
from cosmos_ray.inference.layout import ONE_RANK, Layout
from cosmos_ray.inference.samples.schema import ACTION_MODES, Sample
from cosmos_ray.inference.settings import ModelOptions
from cosmos_ray.models.cosmos3.card import Card

GIB = 2**30
_CONTEXT_BYTES = GIB  # CUDA's own, and the allocator's slack
_WAN_PARAMETERS, _WAN_WIDTH = 705e6, 256  # Wan2.2's VAE, and its decoder's narrowest layer
# Measured, for each pixel of a frame and each channel of that layer: of a picture, of a video.
_DECODING_VALUES = (9, 26)
_TILE_PIXELS = 256 * 256
_CHARACTERS_PER_TOKEN = 3.5
_SHAPE = ("num_hidden_layers", "hidden_size", "intermediate_size")
_HEADS = ("num_attention_heads", "num_key_value_heads")
_REMEDIES = (
    {"enable_cpu_offload": True},
    {"enable_cpu_offload": True, "vae_tiling": True},
    {"enable_layerwise_offload": True},
    {"enable_layerwise_offload": True, "vae_tiling": True},
)
_MORE_GPUS = (2, 4, 8)
_GATHERED_BLOCKS = 3  # the one at work, the buffer that it came in, and the next one's
_WHOLE_STATES = 4  # copies of all its rows' tokens that a rank has, before and after the blocks


@dataclass(frozen=True)
class Load:
    """What one sample, or one batch, puts through the model."""

    tokens: int  # of all guidance branches
    text_tokens: int
    pixels: int  # of a frame
    frames: int
    rows: int = 1  # guidance branches, of all samples


def load_of(batch: Sequence[Sample]) -> Load:
    tokens = text = pixels = frames = rows = 0
    for sample in batch:
        tier = str(sample.image_size if sample.model_mode in ACTION_MODES else sample.resolution)
        width, height = size_of(tier, "16,9")  # unless it is known before the input is read
        area = sample.width * sample.height if sample.width and sample.height else width * height
        length = sample.num_frames or 1
        if sample.hints:
            length = whole_latents(sample.num_video_frames_per_chunk)
        guided = sample.guidance != 1
        seen = len(sample.hints) + (sample.model_mode == "image2image")
        uncontrolled = bool(sample.hints and sample.control_guidance != 1)
        tracks, rows = (1 + guided) * (1 + seen) + uncontrolled, rows + 1 + guided + uncontrolled
        tokens += tracks * (length // 4 + 1) * -(-area // 32**2)
        text += len(sample.prompt) + guided * len(sample.negative_prompt or "")
        pixels, frames = max((pixels, frames), (area, length))
    return Load(tokens, int(text / _CHARACTERS_PER_TOKEN), pixels, frames, rows)


def estimate(
    card: Card, options: ModelOptions, load: Load, layout: Layout = ONE_RANK
) -> tuple[float, float]:
    """Bytes of weights on the card, and bytes at the peak: the leader's, which has the VAE."""
    config, size = card.transformer, 2 if options.precision_on("cuda") == "bfloat16" else 4
    layers, width, inner = (config[key] for key in _SHAPE)
    queries, keys = (config[heads] * config["head_dim"] for heads in _HEADS)
    block = width * (2 * queries + 2 * keys + (2 if card.is_edge else 3) * inner)
    blocks: float = {"none": 2 * layers, "text": layers + 2, "layers": 2}[options.offload]
    if options.in_fp8 and options.offload != "layers":
        blocks -= layers * (1 - 1 / size)
    if layout.shards > 1:
        blocks = blocks / layout.shards + _GATHERED_BLOCKS
    tables = 2 * width * config.get("vocab_size", 151_936) * (options.backend == "diffusers")
    vae_width = card.vae.get("decoder_base_dim") or card.vae.get("base_dim") or _WAN_WIDTH
    weights = size * (blocks * block + tables + _WAN_PARAMETERS * (vae_width / _WAN_WIDTH) ** 2)
    at_a_time, known = float(load.tokens), float(load.text_tokens)
    if chunks := card.chunking:  # a chunk is read before the oldest is dropped
        at_a_time *= min(chunks.size / (load.frames // 4 + 1), 1)
        known += min(at_a_time * (chunks.history + 1), load.tokens)
    remembered = known * layers * 2 * keys / math.gcd(config[_HEADS[1]], layout.cp)
    tokens = at_a_time * math.ceil(load.rows / layout.groups) / load.rows
    sampling = max(tokens / layout.cp, load.text_tokens) * (6 * width + 3 * inner)
    sampling = max(sampling, tokens * _WHOLE_STATES * width)
    at_once = min(load.pixels, _TILE_PIXELS) if options.vae_tiling else load.pixels
    decoding = at_once * vae_width * _DECODING_VALUES[load.frames > 1]
    decoding += 9 * load.pixels * load.frames  # three copies of the result
    return weights, weights + size * (remembered + max(sampling, decoding)) + _CONTEXT_BYTES


def allocatable(gib: float, total_bytes: int) -> float:
    """The share of a card that tensors may take, if the process is to stay within `gib`."""
    return min(max(gib * GIB - _CONTEXT_BYTES, 0) / total_bytes, 1)


def fitted(
    card: Card, options: ModelOptions, loads: Sequence[Load], free: float | None, layout: Layout
) -> Layout:
    """Where it was left open, weights are sharded only if they must be: it costs time."""
    if layout.shards:
        return layout
    whole = replace(layout, shards=1)
    fits = free is None or all(estimate(card, options, each, whole)[1] <= free for each in loads)
    return whole if fits else replace(layout, shards=layout.ranks)


def report(
    card: Card,
    options: ModelOptions,
    loads: Sequence[Load],
    free: float | None,
    layout: Layout = ONE_RANK,
) -> str:
    """What the largest takes, and what would fit. Raises UserError if not even the weights do."""
    layout = fitted(card, options, loads, free, layout)
    load = max(loads, key=lambda load: estimate(card, options, load, layout))
    weights, peak = estimate(card, options, load, layout)
    text = f"GPU memory: about {peak / GIB:.1f} GiB, {weights / GIB:.1f} of them weights"
    text += f", on each of {layout}" * (layout.ranks > 1)
    text += f", with --dp-shard-size {layout.shards}." if layout.shards > 1 else "."
    if free is not None and peak <= free:
        return f"{text} {free / GIB:.1f} GiB are free."
    smaller: dict[str, float] = {}
    for remedy in _REMEDIES:
        changed = options.model_copy(update=remedy | {"backend": "fast"})
        less = estimate(card, changed, load, replace(layout, shards=1))[1]
        if less < min([peak, *smaller.values()]) - GIB / 10:
            flags = " ".join(f"--{key.replace('_', '-')}" for key in remedy)
            smaller[flags + " --dp-shard-size 1" * (options.dp_shard_size > 1)] = less
    for flags, less in _on_more_gpus(card, options, load, layout):
        if less < peak - GIB / 10 and less <= (free or less):
            smaller[flags] = less
            break
    ways = [
        f"{flags}: {less / GIB:.1f}" for flags, less in smaller.items() if less <= (free or less)
    ]
    if free is None:
        return f"{text} With {'; with '.join(ways)}." if ways else text
    advice = f"These would fit, in GiB: {'; '.join(ways)}."
    text += f" Only {free / GIB:.1f} GiB are free. "
    text += advice if ways else "Lower resolution, num_frames or --max-num-seqs."
    if weights > free:
        raise UserError(text)
    return f"warning: {text}"


def _on_more_gpus(
    card: Card, options: ModelOptions, load: Load, layout: Layout
) -> Iterator[tuple[str, float]]:
    if options.offload != "none" or options.in_fp8:
        return
    for ranks in (ranks for ranks in _MORE_GPUS if ranks > layout.shards and ranks >= layout.ranks):
        cp = math.gcd(ranks, card.transformer[_HEADS[0]])
        fast = options.model_copy(update={"backend": "fast"})
        flags = f"--dp-shard-size {ranks} --cp-size {cp} --cfgp-size 1"
        yield flags, estimate(card, fast, load, Layout(ranks, cp, ranks))[1]
