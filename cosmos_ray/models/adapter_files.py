"""The files of a saved PEFT adapter, and which of its options can be followed. Needs no torch."""

from pathlib import Path
from typing import Any

from cosmos_ray.errors import UserError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HONOURED = ("r", "lora_alpha", "use_dora", "use_rslora", "rank_pattern", "alpha_pattern")
_REFUSED = (
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
    "lora_bias",
    "modules_to_save",
)


def honoured_options(config: dict[str, Any], file: Path, setting: str) -> dict[str, Any]:
    start = config.get("init_lora_weights")
    refused = [key for key in _REFUSED if config.get(key)]
    refused += ["peft_type"] * (config.get("peft_type") != "LORA")
    # The other ways to start one change the base weights too.
    refused += ["init_lora_weights"] * (isinstance(start, str) and start not in ("gaussian", "eva"))
    if refused:
        raise UserError(
            f"{setting}: {refused[0]}={config.get(refused[0])} in {file} is not supported. Merge "
            "the adapter with PEFT, and use the result as the model."
        )
    return {key: config[key] for key in _HONOURED if key in config}
