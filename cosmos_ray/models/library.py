"""Its library's own model for a checkpoint, without its weights."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from cosmos_ray.models.kinds import config_in, unusable
from cosmos_ray.models.source import is_diffusers


def empty_model(folder: Path) -> Any:
    """It has real buffers, and its parameters on the meta device."""
    if is_diffusers(folder):
        from cosmos_ray.models.cosmos3.library import empty_generator

        return empty_generator(folder)
    config = config_in(folder)
    try:
        if getattr(config, "quantization_config", None):
            raise ValueError("its weights are quantized")
        if config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder")
        kind = AutoModelForImageTextToText if sees(config) else AutoModelForCausalLM
        with init_empty_weights(include_buffers=False):
            model = kind.from_config(config, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise unusable(folder, str(error)) from None
    model.tie_weights()  # moving to the meta device untied them
    return model.eval()  # dropout would set the trainer apart from the sampler


def linear_layers(library: Any, usual: bool = False) -> list[str]:
    """Those that may take an adapter, which a head never does; or those that do by default."""
    if not isinstance(library, PreTrainedModel):
        from cosmos_ray.models.cosmos3.library import adaptable

        return adaptable(library, usual)
    within = library.get_decoder() if usual else library
    inside = set(within.modules()) & set(library.base_model.modules())
    return [
        name
        for name, module in library.named_modules()
        if module in inside and isinstance(module, nn.Linear | Conv1D)
    ]


def sees(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None
