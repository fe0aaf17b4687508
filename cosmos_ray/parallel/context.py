"""Context parallelism: each rank has a run of the tokens, and in attention some of the heads."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor


class Context:
    """Tensors are [tokens, ...]. Gradients are those of the sum of all ranks' losses."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)

    def share_of(self, length: int) -> int:
        return -(-length // self.size)

    def run_of(self, length: int) -> slice:
        return slice(self.rank * self.share_of(length), (self.rank + 1) * self.share_of(length))

    def part(self, states: Tensor) -> Tensor:
        """This rank's run. Zeros make all runs equally long."""
        return states if self.size == 1 else self._runs(states)[self.rank]

    def joined(self, part: Tensor, length: int) -> Tensor:
        """The first `length` tokens of all the runs, on every rank."""
        if self.size == 1:
            return part
        return self._exchange(part.expand(self.size, *part.shape)).flatten(0, 1)[:length]

    def own_heads(self, states: Tensor) -> Tensor:
        """What `attend` would bring here of [tokens, heads, width] that every rank has whole."""
        return states if self.size == 1 else self._head_groups(states)[self.rank].contiguous()

    def attend(
        self, attention: Callable[..., Tensor], *states: Tensor, length: int | None = None
    ) -> Tensor:
        """`attention(*states)` over all the tokens, of which `length` are no padding."""
        if self.size == 1:
            return attention(*states)
        whole = (self._exchange(self._head_groups(each)).flatten(0, 1)[:length] for each in states)
        return self._exchange(self._runs(attention(*whole))).transpose(0, 1).flatten(1, 2)

    def _runs(self, states: Tensor) -> Tensor:
        padding = states.new_zeros(-len(states) % self.size, *states.shape[1:])
        return torch.cat([states, padding]).unflatten(0, (self.size, -1))

    def _head_groups(self, states: Tensor) -> Tensor:
        """With fewer key heads than ranks, each goes to all the ranks whose queries read it."""
        if (copies := self.size // math.gcd(states.shape[1], self.size)) > 1:
            states = states.repeat_interleave(copies, dim=1)
        return states.unflatten(1, (self.size, -1)).transpose(0, 1)

    def _exchange(self, by_rank: Tensor) -> Tensor:
        assert self._group is not None
        return wait_tensor(
            all_to_all_single_autograd(by_rank.contiguous(), None, None, self._group)
        )


ALONE = Context()
