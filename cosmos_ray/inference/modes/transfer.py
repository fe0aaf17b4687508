"""A video that follows control videos, chunk by chunk. Each chunk starts on the last one's end."""

from dataclasses import replace

import numpy as np

from cosmos_ray.engines.chunked import sampled
from cosmos_ray.inference.modes.scene import Result, Scene
from cosmos_ray.inference.modes.studio import Studio, Task, noise_for, vision_track
from cosmos_ray.models.cosmos3.codecs import as_frames, as_pixels, latent_frames
from cosmos_ray.models.cosmos3.fitting import mirrored_to


def make(scene: Scene, studio: Studio) -> Task:
    sample, codec, noise = scene.sample, studio.video, noise_for(scene.sample)
    total, overlap = len(next(iter(scene.controls.values()))), sample.num_conditional_frames
    known = as_pixels(np.zeros((0, scene.height, scene.width, 3), np.uint8))
    if scene.pictures is not None and total > 1:
        known = as_pixels(scene.pictures[: sample.num_first_chunk_conditional_frames])
    if chunking := studio.parts.card.chunking:  # its own chunks reach any length
        scene = replace(scene, frames=chunking.whole(total))
        known = known[:, : scene.frames]
    starts = range(0, total - overlap, scene.frames - overlap) if total > scene.frames else [0]
    pieces = []
    for start in starts:
        cuts = (mirrored_to(video[start:], scene.frames) for video in scene.controls.values())
        context = [vision_track(scene, codec.encode(as_pixels(cut)), None) for cut in cuts]
        given = latent_frames(known.shape[1])
        track = vision_track(scene, codec.opening(known, given, scene.frames), range(given))
        job = studio.job(scene, noise, [track], context)
        (latents,), _ = yield from sampled(job, chunking)
        pixels = codec.decode(latents)
        pieces.append(as_frames(pixels[:, overlap if start else 0 :]))
        known = pixels[:, scene.frames - overlap :].clone()
    return Result(np.concatenate(pieces)[:total], latents)
