"""Forward dynamics (actions to video), inverse dynamics (video to actions) and wam (both)."""

import numpy as np
import torch

from cosmos_ray.errors import UserError
from cosmos_ray.inference.modes.fitting import on_canvas
from cosmos_ray.inference.modes.scene import Result, Scene
from cosmos_ray.inference.modes.sound import Soundtrack
from cosmos_ray.inference.modes.studio import Studio, Task, noise_for, vision_track
from cosmos_ray.models.cosmos3.codecs import as_frames, latent_frames
from cosmos_ray.protocols.flow import Track


def make(scene: Scene, studio: Studio) -> Task:
    assert scene.pictures is not None
    sample, codec, sound = scene.sample, studio.video, Soundtrack(scene, studio)
    pixels, width, height = on_canvas(scene.pictures, scene.width, scene.height, bool(scene.robot))
    given = latent_frames(scene.frames) if sample.model_mode == "inverse_dynamics" else 1
    down, across = (max(side // codec.stride, 1) for side in (height, width))
    latents = codec.opening(pixels, given, scene.frames)[:, :, :down, :across].contiguous()
    tracks = [vision_track(scene, latents, range(given)), *sound.tracks, _actions(scene, studio)]
    latents, *heard, moves = yield studio.job(scene, noise_for(sample), tracks)
    moves = moves[: sample.raw_action_dim, -sample.action_chunk_size :]
    action = moves.T.cpu().numpy() if scene.actions is None else None
    if scene.robot and not scene.robot.watches:
        return Result(np.zeros((0, height, width, 3), np.uint8), latents, None, action)
    return Result(as_frames(codec.decode(latents)), latents, sound.finished(heard), action)


def _actions(scene: Scene, studio: Studio) -> Track:
    sample, channels = scene.sample, studio.parts.card.transformer["action_dim"]
    lead, width = len(scene.robot.state) if scene.robot else 0, sample.raw_action_dim
    clean = torch.zeros(channels, lead + sample.action_chunk_size)
    if scene.robot and lead:
        clean[:width, :lead] = torch.from_numpy(scene.robot.state).T
    if scene.actions is not None:
        if (width := scene.actions.shape[1]) > channels:
            raise UserError(f"action_path: the model's actions have at most {channels} channels.")
        clean[:width] = torch.from_numpy(scene.actions).T
    noisy = (False,) * lead + (scene.actions is None,) * sample.action_chunk_size
    clean = clean.to(studio.parts.device)
    return Track("action", clean, noisy, scene.fps, sample.domain_id or 0, width, lead)
