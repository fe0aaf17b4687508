"""What a search is over and what it aims at, checked before Ray starts."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller import stages
from cosmos_ray.controller.folder import settings_of
from cosmos_ray.controller.plan import algorithm_of
from cosmos_ray.controller.stages.handover import by_itself
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.roles import RewardSpec
from cosmos_ray.storage import locate
from cosmos_ray.tuning.settings import TuneSettings
from cosmos_ray.tuning.space import Choices, Values, as_overrides, split

_NOT_SEARCHED = ("about", "job", "cluster", "rl.resume")


class Search:
    def __init__(self, name: str, overrides: Sequence[str], settings: TuneSettings) -> None:
        self._name, self.settings = name, settings
        self._fixed, self.space = split(overrides)
        self._recipes: dict[tuple[str, ...], Recipe] = {}  # so `best.yaml` is what has run
        self.base = self._load(())
        if self.base.rl.resume != "auto":
            raise UserError("rl.resume: trials resume by themselves. Start them from a model.path.")
        own = f"tune_{settings.stage}" if settings.stage else "tune"
        self.folder = locate(self.base.job.output_dir) / own  # beside what `train` writes
        self.own_goal = algorithm_of(self.base).goal
        self.goal = self._goal()
        self._require_fit(self.base)
        self.baseline = {key: self._check(key) for key in self.space}

    def recipe(self, values: Values, label: str | None = None) -> Recipe:
        """With a `label`, as the run of that name in the search's folder."""
        if (overrides := tuple(as_overrides(values))) not in self._recipes:
            self._recipes[overrides] = self._load(overrides)
        self._require_fit(recipe := self._recipes[overrides])
        if label:
            own = {"name": f"{recipe.job.name}_{label}", "output_dir": str(self.folder / label)}
            recipe = recipe.model_copy(update={"job": recipe.job.model_copy(update=own)})
        return recipe

    def has_changed(self) -> bool:
        """Each trial's recipe is composed from the files anew."""
        try:
            return self._load(()) != self.base
        except UserError:
            return True

    @property
    def grace_steps(self) -> int | None:
        """The step of the first comparison, or None if there is none before the last step."""
        rl = self.base.rl
        every = rl.validation.every_steps if self.goal.metric.startswith("val/") else 1
        if not self.settings.early_stop or not every:
            return None
        wanted = self.settings.grace_steps or rl.max_steps / 10
        first = math.ceil(wanted / every) * every
        return first if first < rl.max_steps or "rl.max_steps" in self.space else None

    def describe(self) -> list[str]:
        aim = "highest" if self.goal.higher_is_better else "lowest"
        lines = [f"search: {self.settings.trials} trials for the {aim} {self.goal.metric}"]
        for key, dimension in self.space.items():
            lines.append(f"  {key}: {dimension.written} (baseline: {self.baseline[key]})")
        if first := self.grace_steps:
            factor = self.settings.reduction
            rungs = [s for n in range(40) if (s := first * factor**n) < self.base.rl.max_steps]
            steps = ", ".join(map(str, rungs or [first]))
            lines.append(f"early stopping: the best 1 in {factor} go on from step {steps}")
        elif self.settings.early_stop:
            lines.append(
                "warning: no trial can be stopped early, since none is compared before its last "
                "step. Set rl.validation.every_steps and --grace-steps below rl.max_steps."
            )
        return lines

    def _goal(self) -> Goal:
        metric, mode = self.settings.metric or self.own_goal.metric, self.settings.mode
        if not mode and metric != self.own_goal.metric:
            raise UserError(f"--metric {metric} needs --mode min or --mode max.")
        return Goal(metric, mode == "max" if mode else self.own_goal.higher_is_better)

    def _require_fit(self, recipe: Recipe) -> None:
        metric = self.goal.metric
        if metric.startswith("val/") and not recipe.rl.validation.enabled:
            raise UserError(
                f"Trials are compared by {metric}: set rl.validation.enabled=true, or choose "
                "another --metric."
            )
        if not recipe.rl.save_final:
            raise UserError("rl.save_final=false would leave the best trial no weights.")
        if not self.settings.metric and _measure_of(recipe) != _measure_of(self.base):
            raise UserError(
                f"This changes what {metric} measures, so trials could not be compared. Name a "
                "--metric that keeps its meaning, or held-out rows of their own in "
                "rl.validation.data.path if it is the data that you search."
            )

    def _check(self, key: str) -> str:
        """Tries the key's values in the recipe, and returns the recipe's own."""
        plain = re.sub(r"^stages\.[^.]+\.", "", key)
        if any(f"{plain}.".startswith(f"{part}.") for part in _NOT_SEARCHED):
            raise UserError(f"{key} does not change what a run learns. Give it one value.")
        dimension, own = self.space[key], settings_of(self.base)
        value = own.get(plain, "its own")
        is_word = plain not in own or (isinstance(value, str) and value.isidentifier())
        found = value if is_word else json.dumps(value, ensure_ascii=False)
        same = [text for text in dimension.probes() if self._probe(key, text) == self.base]
        if len(same) == len(dimension.probes()):
            raise UserError(f"{key}={dimension.written}: none of these values changes the recipe.")
        return same[0] if same and isinstance(dimension, Choices) else found

    def _probe(self, key: str, text: str) -> Recipe | None:
        try:
            return self.recipe({key: text})
        except UserError as error:
            reason = str(error)
        for end in (0, -1):  # it may be valid only together with another key's value
            others = {name: each.probes()[end] for name, each in self.space.items()}
            try:
                self.recipe(others | {key: text})
                return None
            except UserError:
                continue
        hint = " Search whole numbers with range(...)." * ("valid integer" in reason)
        raise UserError(f"{key}={self.space[key].written}: for {text}: {reason}{hint}")

    def _load(self, overrides: Sequence[str]) -> Recipe:
        loaded, wanted = stages.load(self._name, [*self._fixed, *overrides]), self.settings.stage
        if not isinstance(loaded, stages.Staged):
            if wanted:
                raise UserError("--stage: the recipe has no stages.")
            return loaded
        by_name = {stage.name: stage for stage in loaded.stages}
        if wanted not in by_name:
            raise UserError(f"--stage: name the one to search, of {', '.join(by_name)}.")
        return by_itself(by_name[wanted], loaded).model_copy(update={"job": loaded.job})


def _measure_of(recipe: Recipe) -> tuple[Any, ...]:
    """What its own metric is taken on, and by."""
    algorithm, validation = algorithm_of(recipe), recipe.rl.validation
    judges = [spec.terms for spec in algorithm.roles().values() if isinstance(spec, RewardSpec)]
    held_out_from = recipe.data.model_dump(include={"path", "subset", "mixture"})
    settings = validation.model_dump(exclude={"before_training", "every_steps", "batch_size"})
    return algorithm.goal, judges, settings, validation.data.path or held_out_from
