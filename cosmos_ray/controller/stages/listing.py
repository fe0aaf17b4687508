"""A recipe with stages, validated: each stage is an ordinary recipe with a folder of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cosmos_ray.algorithms import algorithm_class
from cosmos_ray.config.base import Section
from cosmos_ray.config.compose import compose
from cosmos_ray.config.sections import About, JobSettings, ModelSource, Recipe
from cosmos_ray.config.stages import REFERENCE, START, Tree
from cosmos_ray.config.validate import validate
from cosmos_ray.controller.plan import algorithm_of, recipe_from
from cosmos_ray.errors import UserError, blamed_on, did_you_mean
from cosmos_ray.protocols.roles import EMA, TrainerSpec
from cosmos_ray.storage import Place, locate
from cosmos_ray.storage.runs import STAGES

Sources = Mapping[str, ModelSource]  # by the reference that stands for each


class _Whole(Section):
    about: About = About()
    job: JobSettings


@dataclass(frozen=True)
class Stage:
    name: str
    after: tuple[str, ...]  # the stages before it
    values: Tree  # with `${start:}` and `${stage:NAME}` as they are written
    sources: Sources  # of those, as far as the recipe alone tells
    recipe: Recipe

    @property
    def folder(self) -> Place:
        return locate(self.recipe.job.output_dir)

    @property
    def handed_on(self) -> Place:
        """Its live weights as a whole model, which its export is unless it averaged or adapted."""
        specs = algorithm_of(self.recipe).roles().values()
        averaged = any(isinstance(spec, TrainerSpec) and EMA in spec.copies for spec in specs)
        apart = averaged or self.recipe.rl.adapters.export == "adapter"
        return self.folder / ("live" if apart else "export")

    def results(self) -> dict[str, Place]:
        """By the reference that names each."""
        places = {"stage": self.handed_on, "stage_export": self.folder / "export"}
        return {f"${{{kind}:{self.name}}}": place for kind, place in places.items()}

    def recipe_with(self, sources: Sources) -> Recipe:
        return _recipe(self.values, {**self.sources, **sources})


@dataclass(frozen=True)
class Staged:
    about: About
    job: JobSettings
    stages: tuple[Stage, ...]

    @property
    def folder(self) -> Place:
        return locate(self.job.output_dir)

    def heading(self, stage: Stage) -> str:
        place = f"{len(stage.after) + 1}/{len(self.stages)}"
        return "\n" * bool(stage.after) + f"stage {place}: {stage.name} ({stage.recipe.algorithm})"


def load(name: str, overrides: Sequence[str] = ()) -> Recipe | Staged:
    """Any recipe. Every stage is validated."""
    values = compose(name, overrides, lambda named: algorithm_class(named).recipe_type)
    if "stages" not in values:
        return recipe_from(values)
    listed = values.pop("stages")
    whole, stages = validate(_Whole, values), list[Stage]()
    folder = locate(whole.job.output_dir, "job.output_dir")
    for own_name, own in listed.items():
        place = {
            "name": f"{whole.job.name}.{own_name}",
            "output_dir": f"{folder / STAGES / own_name}",
        }
        with blamed_on(f"stage {own_name}"):
            stages.append(_stage(own_name, own | {"job": whole.job.model_dump() | place}, stages))
    for stage in stages[:-1]:
        if not stage.recipe.rl.save_final:
            raise UserError(
                f"stage {stage.name}: rl.save_final=false would leave the next stage no weights. "
                f"Set stages.{stages[-1].name}.rl.save_final instead."
            )
    job = whole.job.model_copy(update={"output_dir": str(folder)})
    return Staged(whole.about, job, tuple(stages))


def recipes_of(loaded: Recipe | Staged) -> list[Recipe]:
    return [each.recipe for each in loaded.stages] if isinstance(loaded, Staged) else [loaded]


def _stage(name: str, values: Tree, before: Sequence[Stage]) -> Stage:
    first = before[0].recipe if before else recipe_from(values)
    known = {START: ModelSource(path=first.model.path, revision=first.model.revision)}
    for stage in before:
        known |= {ref: ModelSource(path=str(place)) for ref, place in stage.results().items()}
    named = {found[0] for text in _texts(values) for found in REFERENCE.finditer(text)}
    for reference in sorted(named - known.keys()):
        raise UserError(f"{reference} names no earlier stage.{did_you_mean(reference, known)}")
    made = first.model.path == START or getattr(first.model, "from_scratch", False)
    if START in named and not before and made:
        raise UserError(f"{START} is what this stage starts from, which is not made yet.")
    sources = {reference: known[reference] for reference in sorted(named)}
    after = tuple(stage.name for stage in before)
    return Stage(name, after, values, sources, _recipe(values, sources))


def _recipe(values: Tree, sources: Sources) -> Recipe:
    filled = _filled(values, sources)
    for name, section in values.items():  # a model on the Hub is named with its revision
        source = isinstance(section, dict) and section.get("path") == START and sources[START]
        if source and source.revision:
            filled[name] = {"revision": source.revision} | filled[name]
    return recipe_from(filled)


def _filled(value: Any, sources: Sources) -> Any:
    if isinstance(value, dict):
        return {key: _filled(each, sources) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled(each, sources) for each in value]
    if isinstance(value, str):
        return REFERENCE.sub(lambda found: sources[found[0]].path, value)
    return value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    elif isinstance(value, str):
        yield value
