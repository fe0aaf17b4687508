"""The weights that a stage takes from those before it."""

import yaml

from cosmos_ray.checkpoint.store import CheckpointStore, exported_step, find_checkpoint
from cosmos_ray.config.sections import ModelSource, Recipe
from cosmos_ray.config.stages import START
from cosmos_ray.controller.model_check import RESOLVED
from cosmos_ray.controller.stages import record
from cosmos_ray.controller.stages.listing import Stage, Staged
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.roles import LIVE
from cosmos_ray.storage import Place, locate


def sources_for(stage: Stage, staged: Staged) -> dict[str, ModelSource]:
    """Those of its references whose weights exist now."""
    found: dict[str, ModelSource] = {}
    for earlier in staged.stages[: len(stage.after)]:
        if step := record.finished_at(earlier):
            results = earlier.results().items()
            found |= {r: ModelSource(path=str(p)) for r, p in results if exported_step(p) == step}
            if not earlier.after and START in stage.sources:
                found[START] = _start_of(earlier)
    return {reference: found[reference] for reference in stage.sources if reference in found}


def hand_over(stage: Stage, staged: Staged, progress: Progress) -> dict[str, ModelSource]:
    """Exports what it needs of finished stages, where that is not there, or not whole."""
    for earlier in staged.stages[: len(stage.after)]:
        for reference, place in earlier.results().items():
            if reference in stage.sources and exported_step(place) != record.finished_at(earlier):
                _export(earlier, place, progress)
    return sources_for(stage, staged)


def by_itself(stage: Stage, staged: Staged) -> Recipe:
    """From what the earlier stages have left in the run's folder, whatever their keys are now."""
    if not stage.after:
        return stage.recipe
    first = staged.stages[0]
    sources = {START: _start_of(first)} if (first.folder / RESOLVED).is_file() else {}
    for reference, source in stage.sources.items():
        if reference != START and exported_step(locate(source.path)) is None:
            raise UserError(
                f"stage {stage.name} needs {source.path}, which is not there. Run `train` with "
                "this recipe and job, at least until that stage begins."
            )
    return stage.recipe_with(sources)


def _export(stage: Stage, target: Place, progress: Progress) -> None:
    from cosmos_ray.checkpoint.export import export  # it imports torch

    progress.doing(f"exporting {target}")
    # A stage that resumed another run at its last step has saved nothing itself.
    borrowed = stage.recipe.rl.resume != "auto" and not CheckpointStore(stage.folder).committed()
    last = find_checkpoint(locate(stage.recipe.rl.resume) if borrowed else stage.folder)
    last.verify()
    form, weights = (None, None) if target.name == "export" else ("merged", LIVE)
    progress.say(f"exported {target}{export(last, target, form=form, weights=weights)}")


def _start_of(first: Stage) -> ModelSource:
    """As its plan settled it: pinned, converted, or drawn at random in its folder."""
    from cosmos_ray.checkpoint.origin import START_PREFIX  # it imports torch

    model = yaml.safe_load((first.folder / RESOLVED).read_bytes())["model"]
    own = first.folder / model["path"].rpartition("/")[2]
    if own.name.startswith(START_PREFIX) and own.is_dir():  # it moves with its run
        return ModelSource(path=str(own))
    return ModelSource(path=model["path"], revision=model["revision"])
