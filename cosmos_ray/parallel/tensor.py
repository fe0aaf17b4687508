"""Tensor parallelism: each rank has some of a block's heads, and some of its MLP's width."""

import logging

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

# By their names in Transformers' blocks and in the generator's.
_BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "q", "k", "v", "gate_proj", "up_proj", "fc1")
_BY_INPUT = ("o_proj", "out", "down_proj", "fc2")
_FOR_EACH_HEAD = ("q_norm", "k_norm", "shown_norm")
_READER_OF = {
    "input_layernorm": "self_attn.q_proj",
    "norm": "q",
    "post_attention_layernorm": "mlp.up_proj",
    "mlp_norm": "mlp.up_proj",
}


def split_layers(block: nn.Module) -> dict[str, ParallelStyle]:
    """Of an adapter, the half that faces the split side is split too."""
    plan: dict[str, ParallelStyle] = {}
    for name, module in block.named_modules():
        if (kind := name.rpartition(".")[2]) in _BY_OUTPUT + _BY_INPUT:
            style, half = (ColwiseParallel, "B") if kind in _BY_OUTPUT else (RowwiseParallel, "A")
            adapted = hasattr(module, "base_layer")
            layers = (".base_layer", f".lora_{half}.default") if adapted else ("",)
            plan |= {name + layer: style() for layer in layers}
    return plan


def split_block(block: nn.Module, mesh: DeviceMesh) -> None:
    plan, modules = split_layers(block), dict(block.named_modules())
    adapted = any(name.endswith("base_layer") for name in plan)
    for name, module in modules.items():
        if name.rpartition(".")[2] in _FOR_EACH_HEAD and any(True for _ in module.parameters()):
            plan[name] = SequenceParallel(sequence_dim=-2, use_local_output=True)
        elif _READER_OF.get(name) in plan and not adapted:
            # The layers that read it then add up their gradients before one all-reduce.
            plan[name] = PrepareModuleOutput(
                output_layouts=Replicate(),
                desired_output_layouts=Replicate(),
                use_local_output=False,
            )
    frozen = [name for name, parameter in block.named_parameters() if not parameter.requires_grad]
    for name, style in plan.items():
        parallelize_module(modules[name], mesh, style, src_data_rank=None)
    for name in frozen:  # SequenceParallel forgets it
        block.get_parameter(name).requires_grad_(False)
    # Every rank would warn that a weight split in two ways takes two steps to gather.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def unsplit_parts(block: nn.Module) -> list[nn.Module]:
    """Experts and recurrent layers, which each rank computes whole."""
    split = {name.partition(".")[0] for name in split_layers(block)}
    return [
        part
        for name, part in block.named_children()
        if name not in split and any(p.dim() > 1 for p in part.parameters())
    ]
