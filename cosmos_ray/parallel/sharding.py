"""FSDP2 over a model's blocks, and loading only this rank's part of each weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from cosmos_ray.parallel.world import World
from cosmos_ray.protocols.model import Model


def shard(model: Model, world: World, compute: torch.dtype) -> None:
    """Gradients are summed over ranks in fp32: the loss already has its global divisor."""
    # One rank has nothing to split, and FSDP would keep a second copy of what it need not cast.
    parameters = set(model.library.parameters())
    left = {p for p in parameters if p.dtype == compute} if world.size == 1 else set()
    if left == parameters:
        return
    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False)
    modules: list[Any] = [*model.blocks(), model]
    for module in modules:
        regather = world.size > 1 and module is not model
        # The root also reaches a block's parameters by the library's own tree.
        others: set[Any] = left | {p for p in module.parameters() if isinstance(p, DTensor)}
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=policy,
            reshard_after_forward=regather,
            ignored_params=others,
        )
        if world.size > 1:
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def release_gathered(model: Any) -> None:
    """Without a backward pass, FSDP would keep the gathered copies in the parameters' place."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()


def weights_of(library: nn.Module) -> dict[str, Tensor]:
    """Parameters and stored buffers by the library's names; a tied weight appears once."""
    stored = library.state_dict().keys()
    named = [*library.named_parameters(), *library.named_buffers()]
    return {name: tensor for name, tensor in named if name in stored}


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def allocate(library: nn.Module, device: torch.device) -> None:
    """Give meta parameters memory, keeping ties, and move the computed buffers along."""
    for parameter in library.parameters():
        empty = torch.empty_like(parameter, device=device)
        torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
    for module in library.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def freeze_as(library: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `to`, it leaves the buffers their precision."""
    for parameter in library.requires_grad_(False).parameters():
        parameter.data = parameter.data.to(dtype)


@torch.no_grad()
def load_shards(library: nn.Module, world: World, read: Callable[[str, slice], Tensor]) -> None:
    allocate(library, world.device)
    for name, tensor in weights_of(library).items():
        mine = local(tensor)
        first = world.rank * -(-len(tensor) // world.size) if isinstance(tensor, DTensor) else 0
        if mine.numel():
            mine.copy_(read(name, slice(first, first + len(mine) if mine.dim() else None)))
