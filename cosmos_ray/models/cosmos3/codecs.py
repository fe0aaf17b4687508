"""Between pixels and latents by the Wan VAE, and between sound and latents."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cosmos_ray.models.cosmos3.layout import FRAMES_PER_LATENT


def latent_frames(frames: int) -> int:
    return (frames - 1) // FRAMES_PER_LATENT + 1


def as_pixels(frames: np.ndarray) -> Tensor:
    """From bytes [T, H, W, 3] to [3, T, H, W] between -1 and 1."""
    return torch.tensor(frames).permute(3, 0, 1, 2) / 127.5 - 1


def as_frames(pixels: Tensor) -> np.ndarray:
    """A few frames at a time: a whole video in fp32 would take gigabytes."""
    pieces = [(p.float() * 127.5 + 127.5).round().clamp(0, 255).byte() for p in pixels.split(8, 1)]
    return torch.cat(pieces, dim=1).permute(1, 2, 3, 0).contiguous().cpu().numpy()


class VideoCodec:
    def __init__(self, vae: Any) -> None:
        self._vae, self.stride = vae, int(vae.config.scale_factor_spatial)
        mean, deviation = (
            torch.tensor(values, dtype=vae.dtype, device=vae.device).view(-1, 1, 1, 1)
            for values in (vae.config.latents_mean, vae.config.latents_std)
        )
        self._mean, self._scale = mean, 1 / deviation

    def blank(self, frames: int, height: int, width: int) -> Tensor:
        size = (latent_frames(frames), height // self.stride, width // self.stride)
        return torch.zeros(len(self._mean), *size, device=self._mean.device)

    def encode(self, pixels: Tensor) -> Tensor:
        raw = self._vae.encode(pixels[None].to(self._mean)).latent_dist.mode()[0]
        return ((raw - self._mean) * self._scale).float()

    def opening(self, pixels: Tensor, given: int, frames: int) -> Tensor:
        """Latents for so many frames, of which the first `given` come from `pixels`, held at
        their last frame. The VAE is causal, so the frames after those need not be encoded."""
        latents = self.blank(frames, *pixels.shape[2:])
        if given:
            shown = torch.arange((given - 1) * FRAMES_PER_LATENT + 1)
            latents[:, :given] = self.encode(pixels[:, shown.clamp(max=pixels.shape[1] - 1)])
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        return self._vae.decode((latents.to(self._mean) / self._scale + self._mean)[None]).sample[0]


class SoundCodec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, config = tokenizer, tokenizer.config
        self.rate, self.channels = int(config.sampling_rate), int(config.dec_out_channels)
        self._hop = config.hop_size or math.prod(config.dec_strides)

    def blank(self, samples: int) -> Tensor:
        size = (self._tokenizer.config.vocoder_input_dim, math.ceil(samples / self._hop))
        return torch.zeros(size, device=self._tokenizer.device)

    @property
    def encodes(self) -> bool:
        return self._tokenizer.encoder is not None

    def encode(self, wave: Tensor) -> Tensor:
        encoded = self._tokenizer.encode(wave[None].to(self._tokenizer.device))
        return encoded.latent_dist.mode()[0].float()

    def decode(self, latents: Tensor) -> Tensor:
        return self._tokenizer.decode(latents.to(self._tokenizer.dtype)).float()
