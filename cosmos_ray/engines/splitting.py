"""Whether vLLM can split a model over several cards. It imports no torch, for dry runs."""

from collections.abc import Mapping
from typing import Any

_KEY_HEADS = "num_key_value_heads"
_SPLIT_SIZES = (
    "num_attention_heads",
    "num_heads",
    _KEY_HEADS,
    "linear_num_key_heads",
    "linear_num_value_heads",
    "intermediate_size",
    "moe_intermediate_size",
)


def why_not_split(config: Mapping[str, Any], ways: int) -> str | None:
    """`config` is a config.json. The reason is a clause, for the caller to add its own key to."""
    for section in ("", "text_config", "vision_config"):
        sizes = (config.get(section) or {}) if section else config
        for key in _SPLIT_SIZES:
            if not isinstance(size := sizes.get(key), int) or size % ways == 0:
                continue
            if key == _KEY_HEADS and ways % size == 0:  # several ranks then hold the same head
                continue
            name = f"{section}.{key}".lstrip(".")
            return f"the model's {name} is {size}, which cannot be split {ways} ways"
    return None
