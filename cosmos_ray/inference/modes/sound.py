"""A video's sound: generated with it, or given."""

import numpy as np
import torch
from torch import Tensor

from cosmos_ray.errors import UserError
from cosmos_ray.inference.modes.scene import Scene
from cosmos_ray.inference.modes.studio import Studio
from cosmos_ray.protocols.flow import Track
from cosmos_ray.video import Sound, read_sound


class Soundtrack:
    def __init__(self, scene: Scene, studio: Studio) -> None:
        self.tracks: list[Track] = []  # none for a silent video
        self._studio, self._given = studio, np.empty(0)
        if not scene.sample.enable_sound:
            return
        codec = studio.sound
        samples = int(scene.frames / scene.fps * codec.rate)
        latents = codec.blank(samples)
        if scene.sound_file:
            if not codec.encodes:
                raise UserError("sound_path: the checkpoint's sound_tokenizer has no encoder.")
            form = (codec.rate, codec.channels, samples)
            self._given = read_sound(scene.sound_file, "sound_path", *form)
            latents = codec.encode(torch.from_numpy(self._given))
        fps = float(studio.parts.transformer.config.sound_latent_fps)
        self.tracks = [Track("sound", latents, (not scene.sound_file,) * latents.shape[1], fps)]

    def finished(self, latents: list[Tensor]) -> Sound | None:
        """`latents` are those of its tracks."""
        if not self.tracks:
            return None
        codec = self._studio.sound
        wave = self._given if self._given.size else codec.decode(latents[0]).cpu().numpy()
        return Sound(wave, codec.rate)
