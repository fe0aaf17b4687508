"""Which engine samples a model's tokens."""

from pathlib import Path
from typing import Any

from cosmos_ray.config.base import Device
from cosmos_ray.config.sampling import RolloutSettings
from cosmos_ray.errors import UserError
from cosmos_ray.models.kinds import DENSE_TYPES, attends_plainly, config_in

# Above this, vLLM's Python no longer holds the card up, and it frees the weights between turns.
MAX_NATIVE_PARAMETERS = 3.5e9
_HEAD_WIDTHS, _MAX_HEADS_PER_KEY = (16, 32, 64, 128), 32


def engine_for(settings: RolloutSettings, device: Device, folder: Path) -> str:
    engine = settings.engine_on(device)
    only_vllm = settings.tensor_parallel_size > 1 or settings.engine_args
    if engine == "native" or (engine == "vllm" and settings.engine == "auto" and not only_vllm):
        why = _why_not_native(config := config_in(folder))
        if why and engine == "native":
            raise UserError(f"rollout.engine=native cannot run this model: {why}. Remove it.")
        if not why and _parameters(config) <= MAX_NATIVE_PARAMETERS:
            return "native"
    return engine


def _why_not_native(config: Any) -> str | None:
    if config.model_type not in DENSE_TYPES:
        return f"it knows {', '.join(DENSE_TYPES)}, and not {config.model_type}"
    if not attends_plainly(config):
        return "it has a sliding window, or positions that depend on the length"
    if _head_width(config) not in _HEAD_WIDTHS:
        return f"its heads are {_head_width(config)} wide, and not one of {_HEAD_WIDTHS}"
    if config.num_attention_heads > _MAX_HEADS_PER_KEY * config.num_key_value_heads:
        return f"over {_MAX_HEADS_PER_KEY} of its heads share their keys"
    return None


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _parameters(config: Any) -> int:
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * _head_width(config)
    layers = config.num_hidden_layers * (heads + 3 * config.intermediate_size)
    return config.hidden_size * (layers + config.vocab_size * (2 - config.tie_word_embeddings))
