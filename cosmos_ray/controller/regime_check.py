"""A generator that is causal or distilled, or teaches another, checked against its recipe."""

from collections.abc import Mapping

from cosmos_ray.config.generator import FlowRecipe
from cosmos_ray.config.sections import Recipe
from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.card import Card, card_of
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.roles import RoleSpec, TrainerSpec

_LATENTS = ("_class_name", "scale_factor_spatial", "latents_mean", "latents_std")


def check_regime(recipe: Recipe, specs: Mapping[str, RoleSpec], progress: Progress) -> None:
    if not isinstance(recipe, FlowRecipe):
        return
    card, path = card_of(recipe.model, recipe.rl.adapters.path), recipe.model.path
    if card.sigmas and recipe.needs_many_steps:
        progress.say(
            f"warning: {path} is distilled to {len(card.sigmas)} steps, and {recipe.algorithm} "
            "will undo the distillation. Train the model that it came from, and distil that again."
        )
    for key in ("sound", "robot") if card.chunking else ():
        if recipe.data.has(key):
            raise UserError(f"data.{key}: {path} is causal, and makes pictures and video alone.")
    for name, spec in specs.items():
        if isinstance(spec, TrainerSpec) and not spec.optimizer and spec.model != recipe.model:
            _require_fit_teacher(card_of(spec.model, None, f"{name}.path"), card)


def _require_fit_teacher(teacher: Card, student: Card) -> None:
    from cosmos_ray.models.cosmos3.parts import tokenizer_of  # it imports torch

    who = f"{teacher.key}: {teacher.source.path}"
    if teacher.sigmas:
        raise UserError(f"{who} is distilled itself. Name the many-step model that it came from.")
    if any(teacher.vae.get(key) != student.vae.get(key) for key in _LATENTS):
        raise UserError(f"{who} has another VAE than model.path. Both must share their latents.")
    if tokenizer_of(teacher).get_vocab() != tokenizer_of(student).get_vocab():
        raise UserError(f"{who} has another tokenizer than model.path. Both must share their text.")
