"""Diffusers' transformer as training needs it: without weights, and with its text tower frozen."""

from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from diffusers import Cosmos3OmniTransformer
from torch import nn

from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.towers import Tower
from cosmos_ray.models.source import read_json

USUAL_TARGETS = ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")


def whole_transformer(folder: Path) -> Any:
    config = read_json(folder / "config.json")
    if (kind := config.get("_class_name")) != Cosmos3OmniTransformer.__name__:
        raise UserError(f"model.path: {folder} is a {kind}, not Cosmos3.")
    config.pop("dtype", None)  # the checkpoint may name it, and Diffusers would warn
    with init_empty_weights(include_buffers=False):
        return Cosmos3OmniTransformer.from_config(config).eval()


def empty_generator(folder: Path) -> Any:
    library = whole_transformer(folder)
    del library.lm_head, library.norm  # only the reasoner reads them
    for module in (library.embed_tokens, *Tower(library.layers, text=True).blocks):
        module.requires_grad_(False)
    return library


def adaptable(library: Any, usual: bool) -> list[str]:
    return [
        name
        for name, module in library.named_modules()
        if isinstance(module, nn.Linear)
        and module.weight.requires_grad
        and not name.startswith("time_embedder")  # its precision is read from its weight
        and (not usual or name.endswith(USUAL_TARGETS))
    ]
