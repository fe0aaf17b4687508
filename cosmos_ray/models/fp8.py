"""A linear layer for sampling that multiplies in FP8, with a scale for each token and each row."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosmos_ray.errors import UserError

FP8 = torch.float8_e4m3fn
_LARGEST, _SIDE_MULTIPLE, _LEAST_CAPABILITY = torch.finfo(FP8).max, 16, (8, 9)


def require_fp8(device: torch.device, key: str) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        raise UserError(
            f"{key}: {torch.cuda.get_device_name(device)} has no FP8 arithmetic, which came "
            "with Ada and Hopper. Remove it."
        )


class Fp8Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: Tensor | None, home: torch.device) -> None:
        super().__init__()
        if inputs % _SIDE_MULTIPLE or outputs % _SIDE_MULTIPLE:
            raise UserError(
                f"FP8 needs layers whose sides are multiples of {_SIDE_MULTIPLE}, but this model "
                f"has one of {inputs} by {outputs}. Run it without quantization."
            )
        # All are parameters, since only those travel with an offloaded block.
        self.weight = nn.Parameter(torch.zeros(outputs, inputs, dtype=FP8, device=home), False)
        self.scale = nn.Parameter(torch.zeros(outputs, device=home), False)
        self.one = nn.Parameter(torch.ones((), device=home), False)
        self.bias = bias

    @torch.no_grad()
    def load(self, weight: Tensor, rows: slice = slice(None)) -> None:
        """In place, so that a recorded CUDA graph sees it."""
        values, scale = _quantized(weight)
        self.weight[rows].copy_(values)
        self.scale[rows].copy_(scale[:, 0])

    def forward(self, states: Tensor) -> Tensor:
        values, scale = _quantized(states)
        scaled = self._product(values, states.dtype) * scale * self.scale
        return (scaled if self.bias is None else scaled + self.bias).to(states.dtype)

    def _product(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        if values.is_cpu:  # the same numbers, and no faster
            return F.linear(values.float(), self.weight.float()).to(dtype)
        # The fastest kernels take one scale for all. The real ones fuse into whatever follows.
        # The public `F.scaled_mm` cannot be compiled in torch 2.11.
        return torch._scaled_mm(values, self.weight.T, self.one, self.one, out_dtype=dtype)


def quantize(library: nn.Module, within: Iterable[nn.Module], device: torch.device) -> None:
    """Replace the linear layers of these parts, one at a time. An adapter stays as it is."""
    chosen = {module for part in within for module in part.modules()}
    if any(getattr(module, "lora_magnitude_vector", None) for module in chosen):
        raise UserError("A DoRA adapter reads its layers' weights, so it cannot run in FP8.")
    for name, layer in list(library.named_modules()):
        if layer in chosen and isinstance(layer, nn.Linear) and ".lora_" not in name:
            small = Fp8Linear(
                layer.in_features, layer.out_features, layer.bias, layer.weight.device
            )
            small.load(layer.weight.to(device))
            library.set_submodule(name, small)
            del layer.weight


def assign(library: nn.Module, name: str, tensor: Tensor) -> None:
    """Set a parameter from its plain values, whether or not its layer is quantized."""
    path, _, own = name.rpartition(".")
    if isinstance(layer := library.get_submodule(path), Fp8Linear) and own == "weight":
        layer.load(tensor)
    else:
        library.get_parameter(name).copy_(tensor)


def _quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = rows.float()
    scale = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / _LARGEST
    return (rows / scale).to(FP8), scale
