"""The transformer for sampling, with each block's weights divided between ranks by FSDP2."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from cosmos_ray.models.cosmos3.library import blank_transformer
from cosmos_ray.models.cosmos3.towers import Block
from cosmos_ray.parallel.sharding import load_shards


@dataclass(frozen=True)
class Share:
    """What one rank holds, on the host."""

    library: Any  # whose layers are on the meta device
    rows: dict[str, Tensor]  # this rank's, of each weight in those layers


def read_share(
    folder: Path, dtype: torch.dtype, adapter: str | None, shard: int, shards: int
) -> Share:
    library, read = blank_transformer(folder, dtype, adapter, held=False)
    rows = {}
    for name, parameter in library.named_parameters():
        in_layer, size = name.startswith("layers."), -(-len(parameter) // shards)
        own = slice(shard * size, (shard + 1) * size) if in_layer else slice(None)
        values = read(name, own).clone()  # the files may be replaced
        if in_layer:
            rows[name.removeprefix("layers.")] = values
        else:
            parameter.data = values
    library.layers.to("meta")
    return Share(library, rows)


class Gathering(nn.Module):
    """FSDP's root. Under it, each block is gathered for its turn while the one before computes."""

    def __init__(
        self, share: Share, blocks: list[Block], mesh: DeviceMesh, device: torch.device
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        for module in (*blocks, self):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        load_shards(share.library.layers, device, lambda name, _: share.rows.pop(name))
        share.rows.clear()

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()
