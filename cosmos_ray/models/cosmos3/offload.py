"""Keep a tower's weights on the host, and only two of its blocks on the card."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from cosmos_ray.models.cosmos3.towers import Block, Tower


def offload(tower: Tower, device: torch.device, pinned: bool) -> None:
    """Pinned weights copy several times faster, but must stay in the host's memory."""
    if pinned:
        for parameter in (p for block in tower.blocks for p in block.parameters()):
            parameter.data = parameter.data.pin_memory()
    tower.walk = partial(_in_turn, device=device, side=torch.cuda.Stream(device))


def _in_turn(
    blocks: Sequence[Block], device: torch.device, side: torch.cuda.Stream
) -> Iterator[Block]:
    """The next block is copied while this one computes."""
    main = torch.cuda.current_stream(device)

    def fetch(block: Block) -> list[Tensor]:
        copies = [torch.empty_like(parameter, device=device) for parameter in block.parameters()]
        side.wait_stream(main)  # that memory may have held the block before last
        with torch.cuda.stream(side):
            for copy, parameter in zip(copies, block.parameters(), strict=True):
                copy.copy_(parameter, non_blocking=True)
        return copies

    coming = fetch(blocks[0])
    for depth, block in enumerate(blocks, 1):
        main.wait_stream(side)
        here, coming = coming, fetch(blocks[depth]) if depth < len(blocks) else []
        _exchange(block, here)
        try:
            yield block
        finally:
            _exchange(block, here)
            main.wait_stream(side)  # after an error, no copy may outlive its memory
            here.clear()


def _exchange(block: Block, tensors: list[Tensor]) -> None:
    for index, parameter in enumerate(block.parameters()):
        parameter.data, tensors[index] = tensors[index], parameter.data
