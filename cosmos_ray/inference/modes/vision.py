"""Images and videos from text, from their first frames, or from a picture to edit."""

from cosmos_ray.engines.chunked import sampled
from cosmos_ray.inference.modes.scene import Result, Scene
from cosmos_ray.inference.modes.sound import Soundtrack
from cosmos_ray.inference.modes.studio import Studio, Task, noise_for, vision_track
from cosmos_ray.models.cosmos3.codecs import as_frames, as_pixels, latent_frames


def make(scene: Scene, studio: Studio) -> Task:
    sample, codec, sound = scene.sample, studio.video, Soundtrack(scene, studio)
    chunking = studio.parts.card.chunking
    frames = chunking.whole(scene.frames) if chunking else scene.frames
    latents, given, context = codec.blank(frames, scene.height, scene.width), [], []
    if scene.pictures is not None and sample.model_mode == "image2image":
        context = [vision_track(scene, codec.encode(as_pixels(scene.pictures)), None)]
    elif scene.pictures is not None:
        given = list(sample.condition_frame_indexes_vision)
        latents = codec.opening(as_pixels(scene.pictures), max(given) + 1, frames)
    tracks = [vision_track(scene, latents, given), *sound.tracks]
    job = studio.job(scene, noise_for(sample), tracks, context)
    latents, *heard = (yield from sampled(job, chunking)).latents
    latents = latents[:, : latent_frames(scene.frames)].contiguous()
    return Result(as_frames(codec.decode(latents)), latents, sound.finished(heard))
