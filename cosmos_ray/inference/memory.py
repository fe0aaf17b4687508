"""How much of a GPU the generator will take, from its config alone. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from cosmos_ray.config.sizes import size_of, whole_latents
from cosmos_ray.errors import UserError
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


@dataclass(frozen=True)
class Load:
    """What one sample, or one batch, puts through the model."""

    tokens: int  # of all guidance branches
    text_tokens: int
    pixels: int  # of a frame
    frames: int


def load_of(batch: Sequence[Sample]) -> Load:
    tokens = text = pixels = frames = 0
    for sample in batch:
        tier = str(sample.image_size if sample.model_mode in ACTION_MODES else sample.resolution)
        width, height = size_of(tier, "16,9")  # unless it is known before the input is read
        area = sample.width * sample.height if sample.width and sample.height else width * height
        length = sample.num_frames or 1
        if sample.hints:
            length = whole_latents(sample.num_video_frames_per_chunk)
        guided = sample.guidance != 1
        seen = len(sample.hints) + (sample.model_mode == "image2image")
        tracks = (1 + guided) * (1 + seen) + bool(sample.hints and sample.control_guidance != 1)
        tokens += tracks * (length // 4 + 1) * -(-area // 32**2)
        text += len(sample.prompt) + guided * len(sample.negative_prompt or "")
        pixels, frames = max((pixels, frames), (area, length))
    return Load(tokens, int(text / _CHARACTERS_PER_TOKEN), pixels, frames)


def estimate(card: Card, options: ModelOptions, load: Load) -> tuple[float, float]:
    """Bytes of weights on the card, and bytes at the peak."""
    config, size = card.transformer, 2 if options.precision_on("cuda") == "bfloat16" else 4
    layers, width, inner = (config[key] for key in _SHAPE)
    queries, keys = (config[heads] * config["head_dim"] for heads in _HEADS)
    block = width * (2 * queries + 2 * keys + (2 if card.is_edge else 3) * inner)
    blocks = {"none": 2 * layers, "text": layers + 2, "layers": 2}[options.offload]
    tables = 2 * width * config.get("vocab_size", 151_936) * (options.backend == "diffusers")
    vae_width = card.vae.get("decoder_base_dim") or card.vae.get("base_dim") or _WAN_WIDTH
    weights = size * (blocks * block + tables + _WAN_PARAMETERS * (vae_width / _WAN_WIDTH) ** 2)
    remembered = load.text_tokens * layers * 2 * keys
    sampling = max(load.tokens, load.text_tokens) * (6 * width + 3 * inner)
    at_once = min(load.pixels, _TILE_PIXELS) if options.vae_tiling else load.pixels
    decoding = at_once * vae_width * _DECODING_VALUES[load.frames > 1]
    decoding += 9 * load.pixels * load.frames  # three copies of the result
    return weights, weights + size * (remembered + max(sampling, decoding)) + _CONTEXT_BYTES


def allocatable(gib: float, total_bytes: int) -> float:
    """The share of a card that tensors may take, if the process is to stay within `gib`."""
    return min(max(gib * GIB - _CONTEXT_BYTES, 0) / total_bytes, 1)


def report(card: Card, options: ModelOptions, loads: Sequence[Load], free: float | None) -> str:
    """What the largest takes, and what would fit. Raises UserError if not even the weights do."""
    load = max(loads, key=lambda load: estimate(card, options, load))
    weights, peak = estimate(card, options, load)
    text = f"GPU memory: about {peak / GIB:.1f} GiB, {weights / GIB:.1f} of them weights."
    if free is not None and peak <= free:
        return f"{text} {free / GIB:.1f} GiB are free."
    smaller: dict[str, float] = {}
    for remedy in _REMEDIES:
        changed = options.model_copy(update=remedy | {"backend": "fast"})
        if (less := estimate(card, changed, load)[1]) < min([peak, *smaller.values()]) - GIB / 10:
            smaller[" ".join(f"--{key.replace('_', '-')}" for key in remedy)] = less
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
