"""A generator's LoRA adapter, as PEFT or Diffusers saved it."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from cosmos_ray.errors import UserError
from cosmos_ray.models.adapter_files import CONFIG, WEIGHTS, honoured_options
from cosmos_ray.models.source import read_json
from cosmos_ray.storage import locate
from cosmos_ray.storage.copies import mirror
from cosmos_ray.storage.runs import last_stage

KEY = "--adapter-path"
_DIFFUSERS_WEIGHTS = "pytorch_lora_weights.safetensors"
_PREFIX = re.compile(r"^(base_model\.model\.|transformer\.)+")


def adapter_of_run(path: str) -> str:
    """A run's folder stands for its export."""
    export = last_stage(locate(path, KEY)) / "export"
    return str(export) if export.is_dir() else path


def adapter_file(path: str) -> Path:
    """Local, with its config beside it if it has one."""
    place = locate(path, KEY)
    names = [place.name] if place.is_file() else [WEIGHTS, _DIFFUSERS_WEIGHTS]
    folder = mirror(place.parent if place.is_file() else place, [*names, CONFIG])
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise UserError(f"{KEY}: {path} is no file, and no folder with {' or '.join(names)}.")


def is_for_reasoner(file: Path) -> bool:
    """Transformers' names for the layers start otherwise than Diffusers'."""
    return any(_PREFIX.sub("", key).startswith("model.") for key in _header(file)[0])


def add_adapter(library: Any, path: str) -> None:
    """Beside the weights. Folded into bf16, most of its small changes would be rounded away."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.utils import get_peft_model_state_dict, set_peft_model_state_dict
    from safetensors.torch import load_file
    from torch import nn

    file = adapter_file(path)
    tensors = {_PREFIX.sub("", key): tensor for key, tensor in load_file(file).items()}
    layers = sorted({key.partition(".lora_")[0] for key in tensors})
    linear = {name for name, module in library.named_modules() if isinstance(module, nn.Linear)}
    if strays := [name for name in layers if name not in linear] or ["nothing"] * (not layers):
        raise UserError(f"{KEY}: {file} adapts {strays[0]}, which is no linear layer of the model.")
    ranks = {key.partition(".lora_")[0]: len(t) for key, t in tensors.items() if ".lora_A" in key}
    unscaled = {"rank_pattern": ranks, "alpha_pattern": ranks}  # as Diffusers reads a bare file
    inject_adapter_in_model(
        LoraConfig(target_modules=layers, **_options(file) or unscaled), library
    )
    expected = {key: t.shape for key, t in get_peft_model_state_dict(library).items()}
    for key in sorted(expected | tensors):
        if expected.get(key) != (found := tensors[key].shape if key in tensors else None):
            raise UserError(
                f"{KEY}: {key} has the shape {found} in {file}, but the model and the adapter's "
                f"config imply {expected.get(key)}."
            )
    set_peft_model_state_dict(library, tensors)


def _options(file: Path) -> dict[str, Any]:
    if inside := _header(file)[1].get("lora_adapter_metadata"):
        config = {_PREFIX.sub("", key): value for key, value in json.loads(inside).items()}
        return honoured_options({"peft_type": "LORA"} | config, file, KEY)
    beside = file.with_name(CONFIG)
    return honoured_options(read_json(beside), beside, KEY) if beside.is_file() else {}


def _header(file: Path) -> tuple[list[str], dict[str, str]]:
    try:
        with safe_open(file, "np") as opened:
            return list(opened.keys()), opened.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{KEY}: {file} is not a safetensors file: {error}") from None
