"""A video as one job for the sampler, or as one for each chunk if the model is causal."""

from collections.abc import Generator
from copy import copy, deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cosmos_ray.config.regime import Chunking
from cosmos_ray.engines.flow import FlowJob
from cosmos_ray.protocols.chunks import Chain
from cosmos_ray.protocols.flow import FlowRow


class Sampled(NamedTuple):
    latents: list[Tensor]  # by track
    trail: list[Tensor]  # the state that each step began at, if the job keeps them


def sampled(whole: FlowJob, chunking: Chunking | None) -> Generator[FlowJob, list[Tensor], Sampled]:
    """Each guidance branch has a history of its own, of the same latents."""
    if chunking is None:
        latents = yield whole
        return Sampled(latents, whole.trail or [])
    guides = whole.active_guides
    chains = [Chain(row, chunking) for row in (whole.row, *(guide.row for guide in guides))]
    pieces, trails, finished = [], [], tuple[FlowRow, ...]()
    for at, span in enumerate(spans := chains[0].spans):
        row, *others = rows = [chain.chunk(span) for chain in chains]
        own = tuple(replace(guide, row=each) for guide, each in zip(guides, others, strict=True))
        job = replace(whole, row=row, schedule=deepcopy(whole.schedule), guides=own)
        job = replace(job, finished=finished, place=(at, len(spans)), trail=copy(whole.trail))
        (piece,) = yield job
        finished = tuple(chain.finish(row, piece) for chain, row in zip(chains, rows, strict=True))
        pieces.append(piece)
        trails.append([state.view(piece.shape) for state in job.trail or ()])
    trail = [torch.cat(step, dim=1).flatten() for step in zip(*trails, strict=True)]
    return Sampled([torch.cat(pieces, dim=1)], trail)
