"""From latents to tokens and back, and where each token stands in time and space."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import get_3d_mrope_ids_vae_tokens
from torch import Tensor

from cosmos_ray.protocols.flow import FlowRow, Track

FRAMES_PER_LATENT = 4


def grid(track: Track, patch: int) -> tuple[int, int, int]:
    """Its tokens by frame, line and column."""
    if track.kind != "vision":
        return len(track.noisy), 1, 1
    _, frames, height, width = track.clean.shape
    return frames, math.ceil(height / patch), math.ceil(width / patch)


def as_tokens(latents: Tensor, patch: int) -> Tensor:
    if latents.dim() == 2:
        return latents.T
    padded = F.pad(latents, (0, -latents.shape[3] % patch, 0, -latents.shape[2] % patch))
    patches = padded.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return patches.permute(1, 2, 4, 3, 5, 0).flatten(3).flatten(0, 2)


def as_latents(tokens: Tensor, track: Track, patch: int) -> Tensor:
    if track.kind != "vision":
        return tokens.T
    patches = tokens.view(*grid(track, patch), patch, patch, -1).permute(5, 0, 1, 3, 2, 4)
    return patches.flatten(4).flatten(2, 3)[:, :, : track.clean.shape[2], : track.clean.shape[3]]


def positions(row: FlowRow, config: Any) -> Tensor:
    """[3, tokens] for the row's context and then its tracks. Sound and actions keep its time."""
    start = len(row.text) + config.unified_3d_mrope_temporal_modality_margin
    placed = []
    for track in (*row.context, *row.tracks):
        ids, end = get_3d_mrope_ids_vae_tokens(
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
    return torch.cat(placed, dim=1)
