"""Which samples share a pass, and what their replicas must hold."""

from collections.abc import Sequence

from cosmos_ray.budget import runs_within
from cosmos_ray.inference import memory
from cosmos_ray.inference.jobs import Job, Setup, Shift, Tower
from cosmos_ray.plugins import user_folders

_BATCH = {"reasoner": 64, "generator": 1}


def batches_for(tower: Tower, jobs: Sequence[Job], setup: Setup) -> list[list[Job]]:
    settings = setup.settings
    upsamples = tower == "reasoner" and not settings.upsampler.endpoint_url
    limit = settings.max_model_len if tower == "generator" else None
    own = (job for job in jobs if job.tower == tower or (upsamples and job.awaits_upsampling))

    def tokens(job: Job) -> int:
        return memory.load_of([job.sample]).tokens if limit else 0

    usual = _BATCH[tower]
    if tower == "generator" and settings.parallelism_preset == "throughput":  # one for each rank
        usual = max(
            settings.dp_shard_size // (settings.cp_size or 1) // (settings.cfgp_size or 1), 1
        )
    return list(runs_within(limit or 0, own, tokens, settings.max_num_seqs or usual))


def loads_of(batches: Sequence[list[Job]]) -> tuple[memory.Load, ...]:
    return tuple({memory.load_of([job.sample for job in batch]) for batch in batches})


def shift_for(setup: Setup, tower: Tower, batches: list[list[Job]]) -> Shift:
    loads = loads_of(batches) if tower == "generator" else ()
    return Shift(setup, tower, max(map(len, batches)), loads, tuple(user_folders()))
