"""New values for a weight that does not start from the checkpoint."""

import torch
from torch import Tensor, nn

from cosmos_ray.protocols.seeds import seed_for


def fresh_weight(library: nn.Module, name: str, seed: int) -> Tensor:
    """Whole, and the same on every rank. Each layer keeps the size of what passes through it."""
    shape, parts = library.get_parameter(name).shape, name.split(".")
    if "bias" in parts or len(shape) == 1:
        return torch.full(shape, float(parts[-1] == "weight" and "bias" not in parts))
    owner, above = (library.get_submodule(".".join(parts[:-up])) for up in (1, 2))
    inputs = shape[1]
    if isinstance(owner, nn.Embedding):  # of tokens, or of a whole matrix for each embodiment
        inputs = getattr(above, "input_size", 1)
    generator = torch.Generator().manual_seed(seed_for(seed, "fresh", name))
    return torch.randn(shape, generator=generator) * (3 * inputs) ** -0.5
