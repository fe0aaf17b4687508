"""Forward dynamics (actions to video), inverse dynamics (video to actions) and wam (both)."""

from dataclasses import replace

import numpy as np
import torch

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.config.sizes import canvas_for
from cosmos_ray.errors import UserError
from cosmos_ray.inference.modes.scene import Result, Robot, Scene
from cosmos_ray.inference.modes.sound import Soundtrack
from cosmos_ray.inference.modes.studio import Studio, Task, noise_for, vision_track
from cosmos_ray.inference.samples.schema import OF_A_POLICY
from cosmos_ray.models.cosmos3 import prompts
from cosmos_ray.models.cosmos3.codecs import as_frames, latent_frames
from cosmos_ray.models.cosmos3.fitting import on_canvas
from cosmos_ray.models.robots import spaces
from cosmos_ray.models.robots.cameras import joined
from cosmos_ray.protocols.flow import Track


def as_trained(scene: Scene, rules: Conventions) -> Scene:
    """With the picture's size, the prompt and the statistics that the checkpoint was taught."""
    assert scene.pictures is not None
    sample = scene.sample
    rules = rules.model_copy(update=sample.model_dump(include=OF_A_POLICY, exclude_none=True))
    pictures = np.stack([joined([picture], rules) for picture in scene.pictures])
    width, height = canvas_for(str(sample.image_size), pictures.shape[2], pictures.shape[1])
    state = spaces.from_state(np.reshape(sample.state, (-1, rules.state_width)), rules)
    state = spaces.newest(spaces.normalised(state, rules), rules)
    robot = Robot(state, prompts.for_policy(sample.prompt, rules, width, height), watches=True)
    moves = None if scene.actions is None else spaces.normalised(scene.actions, rules)
    return replace(scene, width=width, height=height, pictures=pictures, actions=moves, robot=robot)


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
        clean[:width, lead:] = torch.from_numpy(scene.actions).T
    noisy = (False,) * lead + (scene.actions is None,) * sample.action_chunk_size
    clean = clean.to(studio.parts.device)
    return Track("action", clean, noisy, scene.fps, sample.domain_id or 0, width, lead)
