"""Pixels and sound become latents on the trainer's device, since loaders have no card."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3 import latent_cache
from cosmos_ray.models.cosmos3.codecs import SoundCodec, VideoCodec, as_pixels
from cosmos_ray.models.cosmos3.fitting import on_canvas
from cosmos_ray.models.cosmos3.parts import Parts
from cosmos_ray.protocols.batch import Fields
from cosmos_ray.protocols.flow import Recording

PIXELS_AT_ONCE = 2**21  # 32 frames of 320 x 192
NO_SOUND_ENCODER = "data.sound: the checkpoint's sound_tokenizer has no encoder. Set it to false."


@dataclass(frozen=True, eq=False)
class Raw:
    """A row's `media` or one of its `controls`, where the cache lacks its latents."""

    frames: np.ndarray  # bytes [T, H, W, 3]
    fps: float
    given: int = 0  # latent frames
    canvas: tuple[int, int] | None = None  # the width and height that a robot's view is padded to
    wave: np.ndarray | None = None  # [channels, samples], as the sound tokenizer takes them
    slot: str | None = None  # the cache's file for its latents

    def kept_in(self, slot: str) -> "Raw":
        return replace(self, slot=slot)


class Recorder:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @cached_property
    def _video(self) -> VideoCodec:
        return VideoCodec(self._parts.vae, PIXELS_AT_ONCE)

    @torch.no_grad()
    def prepare(self, fields: Fields) -> Fields:
        """The fields with `media` turned into the first `recordings`, and `controls` encoded."""
        if controls := fields.get("controls"):
            made = (self._recorded(each)[0] if isinstance(each, Raw) else each for each in controls)
            fields = fields | {"controls": tuple(made)}
        if (raw := fields.get("media")) is None:
            return fields
        recordings = (*self._recorded(raw), *fields.get("recordings", ()))
        return {k: v for k, v in fields.items() if k != "media"} | {"recordings": recordings}

    def _recorded(self, raw: Raw) -> list[Recording]:
        codec = self._video
        if raw.canvas:
            pixels, *size = on_canvas(raw.frames, *raw.canvas, exact=True)
            across, down = (max(side // codec.stride, 1) for side in size)
            latents = codec.encode(pixels)[:, :, :down, :across]
        else:
            latents = codec.encode(as_pixels(raw.frames, self._parts.device))
        recordings = [Recording("vision", _on_host(latents), raw.fps, raw.given)]
        if raw.wave is not None:
            if not (sound := SoundCodec(self._parts.sound)).encodes:
                raise UserError(NO_SOUND_ENCODER)
            heard = sound.encode(torch.tensor(raw.wave))
            fps = float(self._parts.card.transformer.get("sound_latent_fps", 25))
            recordings.append(Recording("sound", _on_host(heard), fps))
        if raw.slot:
            latent_cache.store(raw.slot, recordings)
        return recordings


def _on_host(latents: torch.Tensor) -> np.ndarray:
    """Laid out as the cache gives them back, since sums depend on their order."""
    return latents.contiguous().cpu().numpy()
