"""What can be checked of a stage before the weights that it starts from exist."""

import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

from cosmos_ray.config.generator import FlowRecipe
from cosmos_ray.config.policy import EpisodeRecipe
from cosmos_ray.config.regime import Regime
from cosmos_ray.config.sections import ModelSource, Recipe
from cosmos_ray.config.stages import REFERENCE, START
from cosmos_ray.controller import driver
from cosmos_ray.controller.callbacks import Callbacks
from cosmos_ray.controller.folder import OUTPUTS, require_writable
from cosmos_ray.controller.model_check import RESOLVED, exported, pin_models
from cosmos_ray.controller.plan import algorithm_of
from cosmos_ray.controller.regime_check import check_teachers
from cosmos_ray.controller.stages import record
from cosmos_ray.controller.stages.handover import sources_for
from cosmos_ray.controller.stages.listing import Stage, Staged
from cosmos_ray.controller.start import with_start
from cosmos_ray.data.files import training_files, validation_files
from cosmos_ray.errors import UserError, blamed_on
from cosmos_ray.models.cosmos3.card import read_card
from cosmos_ray.models.source import model_folder
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.roles import RewardSpec
from cosmos_ray.rewards.function import RewardFunction
from cosmos_ray.simulators import suite_of
from cosmos_ray.storage.runs import has_stages


def check_stages(staged: Staged, progress: Progress) -> None:
    """The folder, and all that unfinished stages name. Reads no rows."""
    require_writable(folder := staged.folder)
    foreign = [name for name in (RESOLVED, *OUTPUTS) if (folder / name).exists()]
    if foreign and not has_stages(folder):
        raise UserError(
            f"job.output_dir: {folder} is not a run with stages, yet has {foreign[0]}. Choose "
            "another job.name or job.output_dir."
        )
    record.refuse_changes(staged)
    for stage in staged.stages:
        if not record.skipped_at(stage, staged):
            progress.doing(f"checking stage {stage.name}")
            with blamed_on(f"stage {stage.name}"):
                _find_inputs(stage)
                _check_teacher(stage, staged, progress)


def _find_inputs(stage: Stage) -> None:
    recipe = stage.recipe
    specs = (algorithm := algorithm_of(recipe)).roles()
    Callbacks(recipe, algorithm.goal)
    for term in [t for spec in specs.values() if isinstance(spec, RewardSpec) for t in spec.terms]:
        if not any(source.path in repr(term.args) for source in stage.sources.values()):
            RewardFunction(term)
    if isinstance(recipe, EpisodeRecipe):
        suite_of(recipe.simulator.name, "simulator.name")
    else:
        for source, key in zip(recipe.data.sources(), recipe.data.source_keys(), strict=True):
            training_files(source, key)
        if (validation := recipe.rl.validation).enabled and validation.data.path:
            validation_files(validation.data, recipe.data)
    for name, model in recipe:  # `model` may yet need converting, which its own plan checks
        other = isinstance(model, ModelSource) and name != "model"
        if other and not REFERENCE.search(stage.values.get(name, {}).get("path") or "${start:}"):
            found = model.model_copy(update={"path": exported(model.path, f"{name}.path")})
            model_folder(found, weights=False, key=f"{name}.path")


def _check_teacher(stage: Stage, staged: Staged, progress: Progress) -> None:
    """A generator's, unless a stage will make it. No stage changes the VAE or the tokenizer."""
    teacher = stage.values.get("teacher", {}).get("path")
    if not (teacher and isinstance(stage.recipe, FlowRecipe) and stage.after):
        return
    inherits = REFERENCE.search(stage.values["model"]["path"])
    if inherits and (teacher == START or not REFERENCE.search(teacher)):
        with ExitStack() as stack:
            start = _start_of(staged, stack, progress)
            recipe = pin_models(stage.recipe_with(dict.fromkeys(stage.sources, start)), progress)
            check_teachers(recipe, read_card(recipe.model, "model.path"))


def dry_run(
    loaded: Recipe | Staged, progress: Progress, config_only: bool, gpu_gib: float | None = None
) -> None:
    """The starting model stands in for the results that are not there yet."""
    if isinstance(loaded, Recipe):
        driver.dry_run(loaded, progress, config_only, gpu_gib)
        return
    for note in loaded.about.notes:
        progress.say(note)
    if not config_only:
        check_stages(loaded, progress)
    unchecked = []
    with ExitStack() as stack:
        stand_in = None
        for stage in loaded.stages:
            progress.say(loaded.heading(stage))
            if not config_only and (step := record.skipped_at(stage, loaded)):
                progress.say(f"finished at step {step}")
                continue
            sources = {} if config_only else sources_for(stage, loaded)
            missing = [] if config_only else [ref for ref in stage.sources if ref not in sources]
            with blamed_on(f"stage {stage.name}"):
                if missing and not stand_in:
                    stand_in = _start_of(loaded, stack, progress)
                if not (missing and stand_in):
                    driver.dry_run(stage.recipe_with(sources), progress, config_only, gpu_gib)
                    continue
                progress.say(f"the starting model stands in for {' and '.join(missing)}")
                try:
                    recipe = stage.recipe_with(sources | dict.fromkeys(missing, stand_in))
                    driver.dry_run(recipe, progress, False, gpu_gib, _regime_before(stage, loaded))
                except UserError as error:
                    # An earlier stage may give the model what it lacks, such as a robot's spaces.
                    if not re.search(
                        rf"\bmodel\.path|{re.escape(stand_in.path)}(?![\w.-])", str(error)
                    ):
                        raise
                    progress.say(f"warning: it cannot stand in: {error}")
                    unchecked.append(stage.name)
    rest = f" The rows of {' and '.join(unchecked)} were not checked." * bool(unchecked)
    progress.say(f"\nThe recipe's stages are valid.{rest}")


def _regime_before(stage: Stage, staged: Staged) -> Regime | None:
    """The chunks that an earlier stage will teach, and a stand-in lacks."""
    earlier = (algorithm_of(each.recipe).roles() for each in staged.stages[: len(stage.after)])
    taught = [getattr(specs["trainer"], "regime", None) for specs in earlier]
    return next((regime for regime in reversed(taught) if regime and regime.chunking), None)


def _start_of(staged: Staged, stack: ExitStack, progress: Progress) -> ModelSource:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cosmos-ray-")))
    first = stack.enter_context(with_start(staged.stages[0].recipe, scratch, progress, False))
    return ModelSource(path=first.model.path, revision=first.model.revision)
