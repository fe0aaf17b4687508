"""Between pixels and latents by the Wan VAE, and between sound and latents."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify
from torch import Tensor

from cosmos_ray.models.cosmos3.layout import FRAMES_PER_LATENT


def latent_frames(frames: int) -> int:
    return (frames - 1) // FRAMES_PER_LATENT + 1


def as_pixels(frames: np.ndarray, device: torch.device | None = None) -> Tensor:
    """From bytes [T, H, W, 3] to [3, T, H, W] between -1 and 1."""
    return torch.tensor(frames, device=device).permute(3, 0, 1, 2) / 127.5 - 1


def as_frames(pixels: Tensor) -> np.ndarray:
    """A few frames at a time: a whole video in fp32 would take gigabytes."""
    pieces = [(p.float() * 127.5 + 127.5).round().clamp(0, 255).byte() for p in pixels.split(8, 1)]
    return torch.cat(pieces, dim=1).permute(1, 2, 3, 0).contiguous().cpu().numpy()


class VideoCodec:
    def __init__(self, vae: Any, pixels_at_once: int = 0) -> None:
        self._vae, self.stride = vae, int(vae.config.scale_factor_spatial)
        self._at_once = pixels_at_once if isinstance(vae, AutoencoderKLWan) else 0
        mean, deviation = (
            torch.tensor(values, dtype=vae.dtype, device=vae.device).view(-1, 1, 1, 1)
            for values in (vae.config.latents_mean, vae.config.latents_std)
        )
        self._mean, self._scale = mean, 1 / deviation

    def blank(self, frames: int, height: int, width: int) -> Tensor:
        size = (latent_frames(frames), height // self.stride, width // self.stride)
        return torch.zeros(len(self._mean), *size, device=self._mean.device)

    def encode(self, pixels: Tensor) -> Tensor:
        video = pixels[None].to(self._mean)
        if (groups := self._at_once // (FRAMES_PER_LATENT * math.prod(video.shape[3:]))) > 1:
            raw = self._in_long_runs(video, groups * FRAMES_PER_LATENT)
        else:
            raw = self._vae.encode(video).latent_dist.mode()
        return ((raw[0] - self._mean) * self._scale).float()

    def _in_long_runs(self, video: Tensor, run: int) -> Tensor:
        """The encoder is causal, so longer runs give the same latents. Diffusers' runs of four
        small frames leave a card waiting for Python."""
        vae, used = self._vae, (latent_frames(video.shape[2]) - 1) * FRAMES_PER_LATENT + 1
        video = patchify(video[:, :, :used], vae.config.patch_size or 1)
        past: dict[int, Tensor | None] = defaultdict(lambda: None)  # by convolution
        runs = video.tensor_split(list(range(1, used, run)), dim=2)
        encoded = [vae.encoder(each, feat_cache=past, feat_idx=[0]) for each in runs]
        return vae.quant_conv(torch.cat(encoded, dim=2))[:, : len(self._mean)]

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
