"""All that can be checked and decided before an actor starts or a weight is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosmos_ray.algorithms import algorithm_class
from cosmos_ray.checkpoint.resume import resume_point
from cosmos_ray.checkpoint.store import Checkpoint
from cosmos_ray.cluster.layout import Layout
from cosmos_ray.config.base import Device
from cosmos_ray.config.compose import compose
from cosmos_ray.config.policy import EpisodeRecipe, PolicyRecipe
from cosmos_ray.config.sections import Recipe
from cosmos_ray.config.validate import validate
from cosmos_ray.controller import policy, robot
from cosmos_ray.controller.callbacks import Callbacks, signature_of
from cosmos_ray.controller.engine_check import check_engine_settings
from cosmos_ray.controller.model_check import (
    check_codecs,
    check_reach,
    check_roles,
    fingerprints,
    local_folders,
    pin_models,
)
from cosmos_ray.controller.regime_check import check_lengths, check_regime
from cosmos_ray.controller.row_check import RowCheck
from cosmos_ray.controller.team import layout_of
from cosmos_ray.data.dataset import Dataset, load_dataset
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.algorithm import Algorithm
from cosmos_ray.protocols.roles import EMA, RewardSpec, RoleSpec, RolloutSpec, TrainerSpec
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.simulators.cases import own_file
from cosmos_ray.storage import Place, locate
from cosmos_ray.storage.copies import cache_for
from cosmos_ray.storage.lease import Lease
from cosmos_ray.storage.workdir import refuse_as_output


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    data: Dataset
    identity: dict[str, Any]
    yardstick: str  # validation scores compare only where this is the same
    resume: Checkpoint | None
    local_files: dict[str, str]  # paths that every node must have, by what they are
    longest_row: int = 0
    lease: Lease | None = None  # once the run holds its folder

    @property
    def first_step(self) -> int:
        """How many steps are done already."""
        return self.resume.manifest.step if self.resume else 0

    @property
    def complete(self) -> bool:
        rl, saved = self.recipe.rl, self.resume.manifest if self.resume else None
        return saved is not None and (
            saved.step == rl.max_steps or saved.stopped_by == signature_of(rl.callbacks)
        )

    @property
    def folder(self) -> Place:
        return locate(self.recipe.job.output_dir)

    @property
    def desk(self) -> Path:
        """Where the driver's node keeps the files that grow: the run's folder, if that is local."""
        return self.folder if isinstance(self.folder, Path) else cache_for("runs", self.folder)


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """One without stages; `stages.load` takes any."""
    return recipe_from(compose(name, overrides))


def recipe_from(values: dict[str, Any]) -> Recipe:
    """Validated, with the paths that actors will need made absolute."""
    recipe_type = algorithm_class(values.get("algorithm")).recipe_type
    recipe = validate(recipe_type, values)
    settled = recipe.model_dump()
    settled["job"]["output_dir"] = str(locate(recipe.job.output_dir, "job.output_dir"))
    refuse_as_output(settled["job"]["output_dir"], "job.output_dir")
    return validate(recipe_type, settled)


def algorithm_of(recipe: Recipe) -> Algorithm:
    return algorithm_class(recipe.algorithm)(recipe)


def layout_for(recipe: Recipe, device: Device) -> Layout:
    return layout_of(algorithm_of(recipe).roles(), device, recipe.data.workers)


def make_plan(recipe: Recipe, spool: Path, progress: Progress, weights: bool = True) -> Plan:
    """Checked rows go into the folder `spool`. Without `weights`, none are fetched or read."""
    if isinstance(recipe, PolicyRecipe):
        recipe = policy.with_conventions(
            pin_models(policy.with_model_kind(recipe), progress), progress
        )
    else:
        recipe = robot.with_conventions(pin_models(recipe, progress), progress)
    algorithm = algorithm_of(recipe)
    specs = algorithm.roles()
    Callbacks(recipe, algorithm.goal)
    check_reach(recipe, check_roles(specs, None if weights else progress), progress)
    check_engine_settings(recipe, specs)
    check_regime(recipe, progress)
    check = RowCheck(recipe, specs)
    if isinstance(recipe, EpisodeRecipe):
        data = policy.load_cases(recipe, spool)
    else:
        data = load_dataset(recipe.data, recipe.rl.validation, check.fits, spool, progress)
    check.finish(progress)
    check_lengths(recipe, data.training, progress)
    check_codecs(recipe, recipe.model, weights)
    recipe = robot.with_measured_statistics(recipe, data.training, progress)
    identity = {"algorithm": recipe.algorithm.rpartition(":")[2].lower(), "rl.seed": recipe.rl.seed}
    identity |= data.identity | _trained_weights(specs) | fingerprints(recipe, weights, progress)
    identity |= robot.robot_identity(recipe)
    resume = resume_point(locate(recipe.job.output_dir), recipe.rl.resume, identity)
    if resume and resume.manifest.step > recipe.rl.max_steps:
        raise UserError(
            f"rl.max_steps={recipe.rl.max_steps}, but {resume.folder} is already at step "
            f"{resume.manifest.step}. Raise it, or choose another job.name."
        )
    files = local_folders(recipe) | check.local_media | _files_of_roles(recipe, specs)
    yardstick = _yardstick(recipe, list(specs.values()), data)
    return Plan(recipe, data, identity, yardstick, resume, files, check.longest_row)


def _files_of_roles(recipe: Recipe, specs: Mapping[str, RoleSpec]) -> dict[str, str]:
    """The user's Python files and reward models that workers open."""
    paths = {"model.family": (recipe.model.family or "").rpartition(":")[0]}
    if isinstance(recipe, EpisodeRecipe):
        paths["simulator.name"] = str(own_file(recipe.simulator, "simulator.name"))
    for term in [t for spec in specs.values() if isinstance(spec, RewardSpec) for t in spec.terms]:
        model = term.args["path"] if term.function == "model" else None
        paths[f"rl.reward: {term.label}"] = model or term.function.rpartition(":")[0]
    return {key: path for key, path in paths.items() if path.startswith("/")}


def _trained_weights(specs: Mapping[str, RoleSpec]) -> dict[str, Any]:
    """The settings that decide which tensors a checkpoint holds, and what they mean."""
    keys: dict[str, Any] = {}
    for name, spec in specs.items():
        if isinstance(spec, TrainerSpec) and spec.optimizer:
            section = "rl" if name == "trainer" else name
            for key in ("train_keys", "freeze_keys"):
                keys[f"{section}.optimizer.{key}"] = sorted(getattr(spec.optimizer, key))
            if spec.model.part and not spec.robot:
                keys |= {"rl.ema.enabled": EMA in spec.copies, "model.reinit": sorted(spec.reinit)}
            adapters = spec.adapters.model_dump(mode="json", exclude={"path", "export"})
            keys |= {f"rl.adapters.{key}": value for key, value in adapters.items()}
    return keys


def _yardstick(recipe: Recipe, specs: list[RoleSpec], data: Dataset) -> str:
    schedule = {"before_training", "every_steps", "batch_size", "max_samples", "data"}
    parts: list[Any] = [
        data.validation_fingerprint,
        recipe.rl.validation.model_dump(exclude=schedule),
    ]
    parts += [recipe.model.media, algorithm_of(recipe).goal]
    parts += [
        (t.label, t.weight, t.args) for s in specs if isinstance(s, RewardSpec) for t in s.terms
    ]
    parts += [spec.settings.max_tokens for spec in specs if isinstance(spec, RolloutSpec)]
    return f"{seed_for(repr(parts)):x}"
