"""One rank's share of a model. Each block is on one stage, and all else is on every stage."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from cosmos_ray.parallel import sharding
from cosmos_ray.parallel.divisible import Divisible, Part
from cosmos_ray.parallel.mesh import Mesh
from cosmos_ray.parallel.pipeline import PASSES_PER_STAGE, run_pipeline
from cosmos_ray.parallel.tensor import split_block
from cosmos_ray.protocols.model import MicroBatch, Model

Ask = Callable[[MicroBatch], Any]  # the model's inputs
Finish = Callable[[Any, MicroBatch], Tensor]  # from its outputs to a loss


def stages_of(model: Model, stages: int) -> dict[str, int]:
    """By the names of the blocks' parameters. Empty without a pipeline."""
    if stages == 1:
        return {}
    assert isinstance(model, Divisible)
    by_layer = [stage for stage in range(stages) for _ in model.anatomy.layers_of(stage, stages)]
    blocks = enumerate(model.blocks())
    by_id = {id(p): by_layer[at % len(by_layer)] for at, own in blocks for p in own.parameters()}
    return {name: by_id[id(p)] for name, p in model.library.named_parameters() if id(p) in by_id}


class Division:
    """The blocks of other stages stay in the model, on the meta device."""

    def __init__(self, model: Model, mesh: Mesh, compute: torch.dtype) -> None:
        self._model, self.mesh, self._compute = model, mesh, compute
        stages = mesh.settings.pp
        self._stage_of = stages_of(model, stages)
        self.absent = {name for name, stage in self._stage_of.items() if stage != mesh.stage}
        for parameter in model.library.parameters():
            if not parameter.requires_grad:  # it needs no master copy
                parameter.data = parameter.data.to(compute)
        if mesh.settings.splits_passes:
            assert isinstance(model, Divisible)
            layers = model.anatomy.layers_of(mesh.stage, stages)
            model.keep(Part(layers, mesh.stage == stages - 1, mesh.context))
        if mesh.tensor is not None:
            for block in model.blocks():
                split_block(block, mesh.tensor)
        sharding.shard(model, mesh, compute, self.absent)

    def run(self, micros: Sequence[MicroBatch], ask: Ask, finish: Finish, idle: int = 0) -> None:
        """With gradients enabled, also backward. An empty micro-batch is `idle` made-up tokens."""
        model: Any = self._model
        device, context = self.mesh.world.device, self.mesh.context

        def arguments(micro: MicroBatch) -> tuple[MicroBatch, Any]:
            return (micro, ask(micro)) if micro.rows else model.idle_rows(idle, device)

        def compute(micro: MicroBatch, *carried: Tensor | None) -> Tensor:
            if not micro.rows and not carried:
                result = model.idle_pass(idle, device)
            else:
                result = model(*arguments(micro), *carried)
                if self.mesh.stage == self.mesh.settings.pp - 1:
                    loss = finish(result, micro) if micro.rows else model.idle_loss(result)
                    result = loss / context.size  # each of these ranks has the whole loss
            if self.mesh.settings.replicate > 1 and result.requires_grad:
                # Replicas are far apart, so they add up their gradients only once.
                result.register_hook(lambda _: model.set_requires_all_reduce(micro is micros[-1]))
            return result

        if self.mesh.pipeline is None:
            # Gradients that are kept whole would lie beside those of an earlier call.
            first = all(parameter.grad is None for parameter in model.library.parameters())
            for micro in micros:
                if self.mesh.world.size == 1:
                    sharding.keep_whole(model, more := micro is not micros[-1], more and first)
                loss = compute(micro)
                if torch.is_grad_enabled():
                    loss.backward()
            return
        at_once = PASSES_PER_STAGE * self.mesh.settings.pp
        for run in (micros[at : at + at_once] for at in range(0, len(micros), at_once)):
            passes = [partial(compute, micro) for micro in run]
            tokens = [model.carried_tokens(*arguments(micro)) for micro in run]
            run_pipeline(self.mesh, passes, tokens, model.anatomy.width, self._compute)

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """That parameter, or its like, on every rank."""
        if name in self.absent:
            weight = torch.empty_like(tensor, device=self.mesh.world.device)
        else:
            weight = sharding.whole(tensor).detach().contiguous()
        if name in self._stage_of:
            dist.broadcast(weight, group=self.mesh.pipeline, group_src=self._stage_of[name])
        return weight

    def complete_gradients(self, gradients: Mapping[str, Tensor]) -> float:
        """Add up over the stages those that all of them hold. Returns the norm of everything."""
        mesh, by_copies = self.mesh, defaultdict[int, list[Tensor]](list)
        for name, gradient in gradients.items():
            holders = mesh.stage_size if name in self._stage_of else mesh.world.size
            if holders > mesh.stage_size:
                dist.all_reduce(sharding.local(gradient), group=mesh.pipeline)
            by_copies[holders // _pieces(gradient)].append(sharding.local(gradient))
        square = torch.zeros((), dtype=torch.float64, device=mesh.world.device)
        for copies, own in by_copies.items():
            square += torch.nn.utils.get_total_norm(own).double().square() / copies
        if mesh.world.size > 1:
            dist.all_reduce(square)
        return math.sqrt(square.item())


def _pieces(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())
