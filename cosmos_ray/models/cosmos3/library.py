"""Diffusers' transformer without its weights, as training and as sampling need it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import Cosmos3OmniTransformer
from torch import Tensor, nn

from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.lora import add_adapter
from cosmos_ray.models.cosmos3.towers import Tower
from cosmos_ray.models.source import read_json
from cosmos_ray.models.stored import StoredWeights
from cosmos_ray.models.tuning import plain_name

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


def blank_transformer(
    folder: Path, dtype: torch.dtype, adapter: str | None, held: bool
) -> tuple[Any, Callable[[str, slice], Tensor]]:
    """Frozen, on the host, with stand-ins that take no memory; and what reads their rows."""
    library = whole_transformer(folder)
    stored = StoredWeights(whole_transformer(folder), folder, held=held)
    published = set(library.state_dict())
    for name, parameter in library.named_parameters():
        precision = torch.float32 if name.startswith("time_embedder") else dtype  # as Diffusers
        blank = torch.zeros((), dtype=precision).expand(parameter.shape)
        torch.utils.swap_tensors(parameter, nn.Parameter(blank))
    if adapter:
        add_adapter(library, adapter)
    del library.lm_head  # only the reasoner reads it

    def read(name: str, rows: slice) -> Tensor:
        own, source = library.get_parameter(name), plain_name(name)
        return (stored.read(source, rows) if source in published else own[rows]).to(own.dtype)

    return library.requires_grad_(False).eval(), read


def adaptable(library: Any, usual: bool) -> list[str]:
    return [
        name
        for name, module in library.named_modules()
        if isinstance(module, nn.Linear)
        and module.weight.requires_grad
        and not name.startswith("time_embedder")  # its precision is read from its weight
        and (not usual or name.endswith(USUAL_TARGETS))
    ]
