"""Which ranks work together, and at what. From the outside in: stage, replica, shard, cp, tp."""

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from cosmos_ray.config.training import ParallelSettings
from cosmos_ray.parallel.context import ALONE, Context
from cosmos_ray.parallel.world import COLLECTIVE_TIMEOUT, World


class Mesh:
    """Building one is a collective. Neighbouring ranks talk most, so they should share a node."""

    def __init__(self, world: World, settings: ParallelSettings) -> None:
        self.world, self.settings = world, settings
        tp, cp, pp, replicas = settings.tp, settings.cp, settings.pp, settings.replicate
        self.stage_size = world.size // pp
        self.stage, within = divmod(world.rank, self.stage_size)
        # The ranks of one lane compute the same rows.
        self.lanes, self.lane = self.stage_size // (cp * tp), within // (cp * tp)
        self.speaks_for_lane = self.stage == pp - 1 and within % (cp * tp) == 0

        shards = self.stage_size // replicas
        main = self._grid("shard", pp=pp, replicate=replicas, shard=shards // tp, tp=tp)
        wide = self._grid("shard", pp=pp, replicate=replicas, shard=shards) if tp > 1 else main
        axes = ("replicate", "shard") if replicas > 1 else ("shard",)
        # FSDP's: for weights beside those that tp has split, and for all others.
        self.beside_tensor, self.across_tensor = main[axes], wide[axes]
        self.tensor = main["tp"] if tp > 1 else None
        self.pipeline = main.get_group("pp") if pp > 1 else None
        self.context = ALONE
        if cp > 1:
            grid = self._grid("cp", others=pp * self.lanes, cp=cp, tp=tp)
            self.context = Context(grid.get_group("cp"))

    def _grid(self, always: str, **sizes: int) -> DeviceMesh:
        axes = {name: size for name, size in sizes.items() if size > 1 or name == always}
        device = self.world.device.type
        grid = init_device_mesh(device, tuple(axes.values()), mesh_dim_names=tuple(axes))
        for group in grid.get_all_groups() if len(axes) > 1 else ():
            group.set_timeout(COLLECTIVE_TIMEOUT)
        return grid
