"""From latents to tokens and back, and where each token stands in time and space."""

import math
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import get_3d_mrope_ids_vae_tokens
from torch import Tensor

from cosmos_ray.protocols.flow import FlowRow, Track

FRAMES_PER_LATENT = 4
_grid_ids = lru_cache(32)(get_3d_mrope_ids_vae_tokens)


def grid(track: Track, patch: int) -> tuple[int, int, int]:
    """Its tokens by frame, line and column."""
    if track.kind != "vision":
        return len(track.noisy), 1, 1
    _, frames, height, width = track.clean.shape
    return frames, math.ceil(height / patch), math.ceil(width / patch)


def as_tokens(latents: Tensor, patch: int) -> Tensor:
    """For a stack of tracks of one shape: [tracks, tokens, width]."""
    if latents.dim() == 3:
        return latents.mT
    padded = F.pad(latents, (0, -latents.shape[4] % patch, 0, -latents.shape[3] % patch))
    patches = padded.unflatten(4, (-1, patch)).unflatten(3, (-1, patch))
    return patches.permute(0, 2, 3, 5, 4, 6, 1).flatten(4).flatten(1, 3)


def as_latents(tokens: Tensor, track: Track, patch: int) -> Tensor:
    if track.kind != "vision":
        return tokens.mT
    patches = tokens.view(len(tokens), *grid(track, patch), patch, patch, -1)
    whole = patches.permute(0, 6, 1, 2, 4, 3, 5).flatten(5).flatten(3, 4)
    return whole[..., : track.clean.shape[2], : track.clean.shape[3]]


def frame_time(row: FlowRow, config: Any) -> float:
    """How far a latent frame of the row's video stands from the one before."""
    return config.base_fps / row.tracks[0].fps if config.enable_fps_modulation else 1


def positions(row: FlowRow, config: Any) -> Tensor:
    """[3, tokens] for the row's context and then its tracks. Sound and actions keep its time."""
    start = len(row.text) + config.unified_3d_mrope_temporal_modality_margin
    placed = []
    for track in (*row.context, *row.tracks):
        ids, end = _grid_ids(
            *grid(track, config.latent_patch_size),
            temporal_offset=start,
            reset_spatial_indices=config.unified_3d_mrope_reset_spatial_ids,
            fps=track.fps if config.enable_fps_modulation else None,
            base_fps=float(config.base_fps),
            temporal_compression_factor=FRAMES_PER_LATENT if track.kind == "vision" else 1,
            base_temporal_compression_factor=1 if track.kind == "sound" else FRAMES_PER_LATENT,
            start_frame_offset=(track.kind == "action") - track.lead,  # a move leads to a frame
        )
        placed.append(ids.float())
        if track in row.context and not row.aligned:
            start = end
    places = torch.cat(placed, dim=1)
    if row.link.start:
        places[0] += row.link.start * frame_time(row, config)
    return places
