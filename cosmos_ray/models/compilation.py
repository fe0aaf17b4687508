"""Compile a function once for packs of every length."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

Varying = Callable[..., Iterable[tuple[Tensor, int]]]
# Otherwise short and long packs each get a program of their own.
_OPTIONS = ("triton.mix_order_reduction_non_strict_mode",)


def compile_for_any_length(function: Callable[..., Any], varying: Varying) -> Callable[..., Any]:
    """`varying` takes the function's arguments, and names the dimensions that change."""
    known = torch._inductor.list_options()
    compiled = torch.compile(function, options={name: True for name in _OPTIONS if name in known})

    def run(*args: Any, **kwargs: Any) -> Any:
        for tensor, dim in varying(*args, **kwargs):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return compiled(*args, **kwargs)

    return run
