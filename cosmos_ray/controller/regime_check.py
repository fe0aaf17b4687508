"""A generator that is causal or distilled, or teaches another, checked against its recipe."""

from typing import Any

from cosmos_ray.config.generator import FlowRecipe, GeneratorSource, OfflineFlowRecipe
from cosmos_ray.config.sections import Recipe
from cosmos_ray.data.rows import RowSet
from cosmos_ray.errors import UserError
from cosmos_ray.models import build_encoder
from cosmos_ray.models.cosmos3.card import Card, card_of, read_card
from cosmos_ray.progress import Progress

MEASURED_ROWS = 64
_LATENTS = ("_class_name", "scale_factor_spatial", "latents_mean", "latents_std")


def check_regime(recipe: Recipe, progress: Progress) -> None:
    if not isinstance(recipe, FlowRecipe):
        return
    card, path = card_of(recipe.model, recipe.rl.adapters.path), recipe.model.path
    if card.sigmas and recipe.needs_many_steps:
        progress.say(
            f"warning: {path} is distilled to {len(card.sigmas)} steps, and {recipe.algorithm} "
            "will undo the distillation. Train the model that it came from, and distil that again."
        )
    guided = {recipe.rollout.guidance, recipe.validation_sampling().guidance} != {1}
    only_shows = recipe.distils or isinstance(recipe, OfflineFlowRecipe)
    if card.sigmas and guided and not (recipe.needs_many_steps and only_shows):
        raise UserError(
            f"rollout.guidance, rl.validation.sampling.guidance: {path} is distilled to "
            f"{len(card.sigmas)} steps, unguided. Set them to 1."
        )
    if card.chunking and recipe.distils and recipe.data.num_frames != card.chunking.clip_frames:
        progress.say(
            f"warning: {path} learned its chunks on clips of {card.chunking.clip_frames} frames. "
            "Set data.num_frames to that, or this run trains it on other lengths than it samples."
        )
    for key in ("sound", "robot") if card.chunking else ():
        if recipe.data.has(key):
            raise UserError(f"data.{key}: {path} is causal, and makes pictures and video alone.")
    check_teachers(recipe, card)


def check_teachers(recipe: Recipe, student: Card) -> None:
    for name, source in recipe:
        if isinstance(source, GeneratorSource) and name != "model":
            _require_fit(read_card(source, f"{name}.path"), student)


def check_lengths(recipe: Recipe, rows: RowSet, progress: Progress) -> None:
    """Of a few clips, from all over the data."""
    if not (isinstance(recipe, FlowRecipe) and (least := recipe.least_frames())):
        return
    encoder: Any = build_encoder(recipe.model, recipe.data, None, recipe.rl.seed)
    spread = range(0, len(rows), -(-len(rows) // MEASURED_ROWS))
    if all(encoder.frames_of(example) < least for example in rows.examples(spread)):
        progress.say(
            f"warning: none of {len(spread)} clips that were opened has the {least} frames of a "
            "chunk with its whole history, so longer videos would be poor. Lower data.num_frames."
        )


def _require_fit(teacher: Card, student: Card) -> None:
    from cosmos_ray.models.cosmos3.parts import tokenizer_of  # it imports torch

    who = f"{teacher.key}: {teacher.source.path}"
    if teacher.sigmas:
        raise UserError(f"{who} is distilled itself. Name the many-step model that it came from.")
    if any(teacher.vae.get(key) != student.vae.get(key) for key in _LATENTS):
        raise UserError(f"{who} has another VAE than model.path. Both must share their latents.")
    if tokenizer_of(teacher).get_vocab() != tokenizer_of(student).get_vocab():
        raise UserError(f"{who} has another tokenizer than model.path. Both must share their text.")
