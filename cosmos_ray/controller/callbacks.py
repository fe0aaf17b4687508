"""Users' code that the loop calls after a step, a validation or a save. Early stopping is one."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cosmos_ray.config.sections import CallbackSettings, Recipe
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.plugins import describe_failure, load_object
from cosmos_ray.protocols.algorithm import Goal
from cosmos_ray.protocols.batch import Metrics
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.storage import Place, locate

HOOKS = ("on_step", "on_validation", "on_save")


@dataclass
class Event:
    step: int
    metrics: Metrics  # what is added here before a save is logged with the step
    state: dict[str, Any]  # the callback's own, as JSON; checkpoints keep it
    goal: Goal
    output_dir: Place
    checkpoint: Place | None = None
    reason_to_stop: str | None = None

    def stop(self, reason: str) -> None:
        """End the run as if this were its last step."""
        self.reason_to_stop = reason


class EarlyStopping:
    """Stops after `patience` validations that did not beat the best by more than `min_delta`."""

    def __init__(
        self,
        patience: int = 3,
        min_delta: float = 0.0,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        if patience < 1 or min_delta < 0:
            raise ValueError("patience must be at least 1, and min_delta at least 0")
        if mode not in (("min", "max") if metric else (None,)):
            raise ValueError("metric and mode (min or max) go together")
        self._patience, self._min_delta = patience, min_delta
        self._goal = Goal(metric, mode == "max") if metric else None

    def on_validation(self, event: Event) -> None:
        goal, state = self._goal or event.goal, event.state
        if goal.metric not in event.metrics:
            raise ValueError(f"no metric {goal.metric}.{did_you_mean(goal.metric, event.metrics)}")
        score = event.metrics[goal.metric] * (1 if goal.higher_is_better else -1)
        if state.get("metric") != goal.metric or score > state["best"] + self._min_delta:
            state.update(metric=goal.metric, best=score, step=event.step, waited=0)
            return
        state["waited"] += 1
        if state["waited"] >= self._patience:
            event.stop(f"{goal.metric} has not improved since step {state['step']}")


class Callbacks:
    def __init__(self, recipe: Recipe, goal: Goal, saved: dict[str, Any] | None = None) -> None:
        self._goal, self._folder = goal, locate(recipe.job.output_dir)
        self._callbacks: dict[str, Any] = {}
        for settings in recipe.rl.callbacks:
            label = settings.name.rpartition(":")[2]
            while label in self._callbacks:
                label += "'"
            self._callbacks[label] = callback = _build(settings)
            if isinstance(callback, EarlyStopping) and not recipe.rl.validation.enabled:
                raise UserError("rl.callbacks: early_stopping needs rl.validation.enabled=true.")
        self._states = {label: (saved or {}).get(label, {}) for label in self._callbacks}
        self.reason_to_stop: str | None = None

    def call(self, hook: str, step: int, metrics: Metrics, checkpoint: Place | None = None) -> None:
        for label, callback in self._callbacks.items():
            if hasattr(callback, hook):
                event = Event(
                    step, metrics, self._states[label], self._goal, self._folder, checkpoint
                )
                try:
                    getattr(callback, hook)(event)
                    metrics.update({str(name): float(value) for name, value in metrics.items()})
                    json.dumps(event.state)
                except (Exception, SystemExit) as error:
                    raise UserError(
                        f"rl.callbacks: {label}.{hook} failed at step {step}: "
                        f"{describe_failure(error)}"
                    ) from error
                self.reason_to_stop = self.reason_to_stop or event.reason_to_stop

    def states(self) -> dict[str, Any]:
        """A copy, since a checkpoint is committed some steps after it was begun."""
        return json.loads(json.dumps(self._states))


def signature_of(callbacks: Sequence[CallbackSettings]) -> str:
    return f"{seed_for(repr([(c.name.rpartition(':')[2], c.args) for c in callbacks])):x}"


def _build(settings: CallbackSettings) -> Any:
    name = settings.name
    if name != "early_stopping" and not {":", "."} & set(name):
        raise UserError(f"rl.callbacks: write early_stopping or FILE.py:CLASS, not {name}.")
    kind = EarlyStopping if name == "early_stopping" else load_object(name, "rl.callbacks")
    if not inspect.isclass(kind) or not any(hasattr(kind, hook) for hook in HOOKS):
        raise UserError(f"rl.callbacks: {name} must be a class with one of {', '.join(HOOKS)}.")
    try:
        return kind(**settings.args)
    except Exception as error:
        raise UserError(f"rl.callbacks: {name}: {describe_failure(error)}") from error
