"""Pipeline parallelism by torch's schedules, for passes of any number and length."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.parallel.mesh import Mesh

PASSES_PER_STAGE = 8  # in one schedule, which keeps a buffer for each pass to its end
# From the states of the stage before, if there is one, to its own; on the last, to the loss.
Pass = Callable[[Tensor | None], Tensor]


class _Stage(nn.Module):
    """It hides FSDP from the schedule, which would keep every block gathered until the end."""

    def __init__(self, passes: Iterator[tuple[Pass, int]], longest: int, mesh: Mesh) -> None:
        super().__init__()
        self._passes, self._longest = passes, longest
        self.first, self.last = mesh.stage == 0, mesh.stage == mesh.settings.pp - 1

    def forward(self, padded: Tensor) -> Tensor:
        compute, tokens = next(self._passes)
        result = compute(None if self.first else padded[:tokens])
        if self.last:
            return result.float().reshape(1)
        return F.pad(result, (0, 0, 0, self._longest - tokens))


def run_pipeline(
    mesh: Mesh, passes: Sequence[Pass], tokens: Sequence[int], width: int, dtype: torch.dtype
) -> None:
    """With gradients enabled, also the backward passes. There must be a pass for each stage."""
    learning, device = torch.is_grad_enabled(), mesh.world.device
    module = _Stage(zip(passes, tokens, strict=True), max(tokens), mesh)
    # A schedule has one shape and one number of passes, so each batch gets a new one.
    states = torch.empty(max(tokens), width, dtype=dtype, device="meta", requires_grad=learning)
    nothing, loss = torch.zeros(len(passes)), torch.empty(1, device="meta", requires_grad=learning)
    stage = PipelineStage(
        module,
        mesh.stage,
        mesh.settings.pp,
        device,
        input_args=nothing[:1] if module.first else states,
        output_args=loss if module.last else states,
        group=mesh.pipeline,
    )
    schedule = (
        Schedule1F1B(stage, len(passes), lambda own, _: own.sum(), scale_grads=False)
        if learning
        else ScheduleGPipe(stage, len(passes), scale_grads=False)
    )
    try:
        schedule.step(*[nothing] * module.first, target=nothing, return_outputs=False)
    except RuntimeError as error:
        if isinstance(error.__cause__, UserError | RunError):  # the schedule wraps every error
            raise error.__cause__ from None
        raise
