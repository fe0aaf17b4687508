"""A scene's final prompts."""

from dataclasses import dataclass, replace

from cosmos_ray.config.sizes import nearest_ratio, whole_latents
from cosmos_ray.inference.modes.scene import Scene
from cosmos_ray.inference.samples.schema import ACTION_MODES
from cosmos_ray.models.cosmos3 import prompts
from cosmos_ray.models.cosmos3.card import Card


@dataclass(frozen=True)
class Wording:
    prompt: str
    negative: str
    system: str | None


def wording_of(scene: Scene, card: Card) -> Wording:
    if card.chunking:  # a longer video goes on as the clips did, and its prompt says no more
        frames = min(map(len, scene.controls.values()), default=scene.frames)
        scene = replace(scene, frames=min(whole_latents(frames), card.chunking.clip_frames))
    sample, negative = scene.sample, scene.sample.negative_prompt or ""
    size, timing = (scene.width, scene.height), (scene.frames, scene.fps)
    if sample.model_mode in ACTION_MODES:
        if scene.robot:
            return Wording(scene.robot.caption, negative, _system(scene, card))
        prompt = prompts.for_action(sample.prompt, sample.view_point, *size, *timing)
        return Wording(prompt, negative, _system(scene, card))
    sentences = _metadata(scene, inverse=False)
    prompt = prompts.described(sample.prompt, sentences, *size, ratio_of(scene), *timing)
    if sample.emphasize_control_in_prompt:
        prompt = prompts.emphasized(prompt, sample.hints)
    if sample.negative_metadata_mode != "none" or sample.negative_prompt_keep_metadata:
        inverse = sample.negative_metadata_mode == "inverse"
        negative = prompts.with_sentences(negative, *_metadata(scene, inverse))
    return Wording(prompt, negative, _system(scene, card))


def ratio_of(scene: Scene) -> str:
    sample = scene.sample
    return sample.aspect_ratio or nearest_ratio(str(sample.resolution), scene.width, scene.height)


def _metadata(scene: Scene, inverse: bool) -> list[str]:
    names = [f"{'inverse_' * inverse}{name}_template" for name in ("duration", "resolution")]
    own = [getattr(scene.sample, name) for name in names]
    return prompts.size_sentences(scene.width, scene.height, scene.frames, scene.fps, inverse, own)


def _system(scene: Scene, card: Card) -> str | None:
    sample = scene.sample
    if sample.system_prompt is not None:
        return sample.system_prompt
    if sample.hints or sample.model_mode == "image2image":
        return prompts.usual_system(card.pipeline, "transfer" if sample.hints else "edit")
    return prompts.usual_system(card.pipeline, "video" if scene.frames > 1 else "image")
