"""FSDP2 over a model's blocks, and loading only this rank's part of each weight."""

from collections.abc import Callable, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from cosmos_ray.parallel.mesh import Mesh
from cosmos_ray.parallel.tensor import unsplit_parts
from cosmos_ray.protocols.model import Model


def shard(model: Model, mesh: Mesh, compute: torch.dtype, absent: Set[str]) -> None:
    """Gradients are summed over ranks in fp32: the loss already has its global divisor."""
    # One rank has nothing to split, and FSDP would keep a second copy of what it need not cast.
    alone, named = mesh.world.size == 1, dict(model.library.named_parameters())
    left: set[Any] = {p for n, p in named.items() if n in absent or (alone and p.dtype == compute)}
    if len(left) == len(named):
        return
    policy = MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False)
    tp = mesh.settings.tp

    def make_unit(module: Any, across_tensor: bool) -> None:
        fully_shard(
            module,
            mesh=mesh.across_tensor if across_tensor else mesh.beside_tensor,
            mp_policy=policy,
            reshard_after_forward=not alone and module is not model,
            ignored_params=left,
        )
        left.update(module.parameters())  # the root also reaches them by the library's own tree
        if not alone:
            module.set_gradient_divide_factor(float(tp if across_tensor else 1))  # these are alike
            module.set_force_sum_reduction_for_comms(True)

    for block in model.blocks():
        for part in unsplit_parts(block) if tp > 1 else ():
            make_unit(part, across_tensor=True)
        make_unit(block, across_tensor=False)
    make_unit(model, across_tensor=True)


def keep_whole(model: Any, weights: bool, gradients: bool) -> None:
    """Past the next backward pass. A lone rank then copies these once for all its passes."""
    if isinstance(model, FSDPModule):
        model.set_reshard_after_backward(not weights)
        model.set_requires_gradient_sync(not gradients)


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


def allocate(library: nn.Module, device: torch.device, absent: Set[str] = frozenset()) -> None:
    """Give meta parameters memory, keeping ties, and move the computed buffers along."""
    for parameter in (p for name, p in library.named_parameters() if name not in absent):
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
def load_shards(
    library: nn.Module,
    device: torch.device,
    read: Callable[[str, slice], Tensor],
    absent: Set[str] = frozenset(),
) -> None:
    allocate(library, device, absent)
    for name, tensor in weights_of(library).items():
        if name not in absent and (mine := local(tensor)).numel():
            rows, *others = _place_of(tensor)
            stored = read(name, rows)
            mine.copy_(stored[:, *others] if others else stored)


def _place_of(tensor: Tensor) -> list[slice]:
    """Where this rank's part lies in the whole, as a checkpoint would record it."""
    if not isinstance(tensor, DTensor):
        return [slice(0, len(tensor) if tensor.dim() else None)]
    (chunk,) = tensor.__create_chunk_list__()
    return [slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True)]
