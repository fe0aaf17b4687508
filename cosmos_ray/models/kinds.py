"""What a language model's config says about it. None of this imports a model's code."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from cosmos_ray.errors import UserError

DENSE_TYPES = ("llama", "mistral", "qwen2", "qwen3")  # their blocks have the same parts
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")  # the others depend on a pass's longest row


def config_in(folder: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise unusable(folder, str(error)) from None


def unusable(folder: Path, reason: str) -> UserError:
    return UserError(f"Cannot use {folder} as a language model: {reason.splitlines()[0]}")


def attends_plainly(text_config: Any) -> bool:
    """Each token sees all before it, at positions that do not depend on the other rows."""
    window, rope = getattr(text_config, "sliding_window", None), text_config.rope_parameters
    return not window and rope["rope_type"] in _FIXED_ROPE
