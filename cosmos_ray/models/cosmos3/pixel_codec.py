"""Stands in for the Wan VAE in models that are trained from scratch: latents are coarse pixels."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosmos_ray.models.cosmos3.layout import FRAMES_PER_LATENT


class PixelCodec(nn.Module):
    """It has no weights. As in the VAE, the first frame has a latent frame to itself."""

    dtype = torch.float32

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self._stride = SimpleNamespace(**config), config["scale_factor_spatial"]
        self.register_buffer("_place", torch.empty(0))

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_place").device

    def encode(self, pixels: Tensor) -> Any:
        latents = F.avg_pool3d(pixels[:, :, ::FRAMES_PER_LATENT], (1, self._stride, self._stride))
        return SimpleNamespace(latent_dist=SimpleNamespace(mode=lambda: latents))

    def decode(self, latents: Tensor) -> Any:
        frames = F.interpolate(latents[0].transpose(0, 1), None, self._stride, "bicubic")
        pixels = frames.transpose(0, 1)[None]
        size = ((len(frames) - 1) * FRAMES_PER_LATENT + 1, *frames.shape[2:])
        pixels = F.interpolate(pixels, size, mode="trilinear", align_corners=True)
        return SimpleNamespace(sample=pixels.clamp(-1, 1))
