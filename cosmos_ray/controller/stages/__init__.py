"""Recipes that list stages. What is offered here takes a recipe without stages too."""

from cosmos_ray.controller.stages.checks import dry_run
from cosmos_ray.controller.stages.listing import Staged, load, recipes_of
from cosmos_ray.controller.stages.running import run, run_on_ray

__all__ = ["Staged", "dry_run", "load", "recipes_of", "run", "run_on_ray"]
