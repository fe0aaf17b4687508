"""How many ranks a replica has, and how they divide its work. Needs neither Ray nor torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cosmos_ray import extras
from cosmos_ray.errors import UserError
from cosmos_ray.inference.settings import GenerateSettings, ModelOptions
from cosmos_ray.models.cosmos3.card import Card

_MAX_AUTO_CP = 32  # as in Cosmos-Framework


@dataclass(frozen=True)
class Layout:
    """Each group of `cp` ranks takes some of a pass's rows: guidance branches, and samples."""

    ranks: int = 1
    cp: int = 1
    shards: int = 1  # of the weights; 0 is one for each rank, but only if they do not fit whole

    @property
    def groups(self) -> int:
        return self.ranks // self.cp

    def __str__(self) -> str:
        return f"{self.ranks} ranks (--cfgp-size {self.groups} --cp-size {self.cp})"


ONE_RANK = Layout()


def generator_layout(options: ModelOptions, card: Card, gpus: int = 1) -> Layout:
    """`gpus` are those that a replica may fill. It gets more if the sizes ask for more."""
    cp, cfgp, shards = options.cp_size, options.cfgp_size, options.dp_shard_size
    heads = card.transformer["num_attention_heads"]
    if heads % (cp or 1):
        fitting = ", ".join(map(str, _divisors(heads)))
        raise UserError(f"--cp-size {cp} must divide the model's {heads} heads: {fitting}.")
    if options.parallelism_preset != "throughput" and options.backend == "fast":
        room = max(gpus // (shards or 1), 1) * (shards or 1)
        # Sizes that do not divide a sharded replica would add ranks to it.
        sizes = _divisors(room) if shards > 1 else range(1, room + 1)
        guided = not card.sigmas  # a distilled model has one branch
        cfgp = cfgp or (2 if guided and 2 * (cp or 1) in sizes else 1)
        usable = (each for each in _divisors(heads) if each <= _MAX_AUTO_CP)
        cp = cp or max((each for each in usable if each * cfgp in sizes), default=1)
    ranks = math.lcm((cp or 1) * (cfgp or 1), shards or 1)
    return Layout(ranks, cp or 1, _shards(options, ranks))


def gpus_for_each(settings: GenerateSettings, batches: int, nodes: Sequence[int], idle: int) -> int:
    """The GPUs that one replica of `generate` may fill, given how many each node has."""
    replicas = settings.dp_replicate_size
    if settings.parallelism_preset:
        return max(sum(nodes) // (replicas or 1), 1)
    if settings.offload != "none":  # each rank would take as much of the host's memory
        return 1
    return max(min(idle // (replicas or batches), max(nodes)), 1)


def filling(options: ModelOptions, card: Card, ranks: int | None) -> Layout:
    """For a replica of just so many ranks. Those that the sizes leave over take rows."""
    if ranks is None:
        return generator_layout(options, card)
    asked = math.lcm((options.cp_size or 1) * (options.cfgp_size or 1), options.dp_shard_size or 1)
    if ranks % asked:
        raise UserError(
            f"--world-size {ranks} must be a multiple of {asked}, which --cp-size, --cfgp-size and "
            "--dp-shard-size take. Change it, or leave it out."
        )
    if ranks > 1 and options.backend == "diffusers":
        raise UserError(f"--world-size {ranks} needs --backend fast.")
    cp = math.gcd(generator_layout(options, card, ranks).cp, ranks)
    return Layout(ranks, cp, _shards(options, ranks))


def reasoner_layout(options: ModelOptions, device: str) -> Layout:
    if (size := options.tensor_parallel_size) > 1:
        flag = f"--tensor-parallel-size {size}"
        if device == "cpu":
            raise UserError(f"{flag} needs vLLM, which runs only on GPUs. Or leave it out.")
        extras.require("vllm", flag, "leave it out")
    return Layout(size)


def _shards(options: ModelOptions, ranks: int) -> int:
    return options.dp_shard_size or int(ranks == 1 or options.offload != "none" or options.in_fp8)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
