"""The course of a search: which trial starts next, and what becomes of each. Needs no cluster."""

import time
from dataclasses import dataclass
from typing import Any

from cosmos_ray.checkpoint.origin import START_PREFIX
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.folder import as_yaml
from cosmos_ray.progress import Progress
from cosmos_ray.storage import names_in, remove_tree, write_atomically
from cosmos_ray.storage.lease import Lease
from cosmos_ray.tuning import table
from cosmos_ray.tuning.judge import Judge
from cosmos_ray.tuning.ledger import Ledger, Trial
from cosmos_ray.tuning.sampler import propose
from cosmos_ray.tuning.search import Search
from cosmos_ray.tuning.space import as_overrides

SAVE_EVERY_S = 2.0  # for scores alone; a trial's start and end are saved at once


@dataclass
class Running:
    trial: Trial
    recipe: Recipe
    activity: str = "waiting for resources"
    actor: Any = None  # once it has started


class Schedule:
    def __init__(self, search: Search, ledger: Ledger, lease: Lease, progress: Progress) -> None:
        self.search, self.ledger, self.lease, self._progress = search, ledger, lease, progress
        self._judge = Judge(search, ledger)
        self.running: dict[int, Running] = {}
        self._used_up, self._due_at = False, float("inf")
        self._cleared: set[int] = set()
        self.recipe_changed = False
        for trial in ledger.trials:
            trial.kept |= search.settings.keep_weights == "all"

    @property
    def has_more(self) -> bool:
        may_draw = len(self.ledger.trials) < self.search.settings.trials and not self._used_up
        return (may_draw or self._waiting() is not None) and not self.recipe_changed

    def next_trial(self) -> Trial | None:
        """Those that were interrupted come first."""
        if self.has_more and self.search.has_changed():
            self.recipe_changed = True
            self._progress.say("warning: the recipe's file has changed. No more trials will start.")
        if not self.has_more:
            return None
        if waiting := self._waiting():
            return waiting
        search, trials = self.search, self.ledger.trials
        seed = search.settings.seed
        values = propose(search.space, self.ledger, seed) if trials else search.baseline
        if values is None:
            self._used_up = True
            self._progress.say(f"The space has no more than these {len(trials)} trials.")
            return None
        trials.append(trial := Trial(number=len(trials), values=values))
        remove_tree(search.folder / trial.label)  # left by a search that this one replaces
        return trial

    def start(self, trial: Trial, recipe: Recipe) -> None:
        self.running[trial.number] = Running(trial, recipe)
        trial.kept |= self.search.settings.keep_weights == "all"
        self.save()
        values = " ".join(as_overrides(trial.values)) + " (baseline)" * (not trial.number)
        self.say(trial, values)

    def hear(self, run: Running, kind: str, content: Any) -> None:
        trial = run.trial
        if kind == "doing":
            run.activity = content
        elif kind == "say" and content.startswith(("warning", "resuming", "restarting")):
            self.say(trial, content)
        elif kind == "record" and trial.state == "unfinished":
            self._judge.hear(trial, content, run.recipe.rl.max_steps)
            if self.ledger.metric in content:
                self._due_at = min(self._due_at, time.monotonic() + SAVE_EVERY_S)
                if self.ledger.metric.startswith("val/"):
                    self.say(trial, table.standing(trial, self.ledger, int(content["step"])))
            if trial.state != "unfinished":
                self.save()
        elif kind == "finished":
            self._judge.finish(trial, content)
        elif kind == "failed" and trial.state == "unfinished":
            trial.state, trial.cause = "failed", content

    def end(self, trial: Trial, failure: str = "") -> None:
        """Its run has ended, or cannot start."""
        self.running.pop(trial.number, None)
        if failure and trial.state == "unfinished":
            trial.state, trial.cause = "failed", failure
        self.say(trial, f"{trial.state}. {table.brief(trial.cause)}".strip())
        self.save()
        self.tidy()

    def say(self, trial: Trial, text: str) -> None:
        self._progress.say(f"trial {trial.number:3d}  {text}")

    def tick(self) -> None:
        if time.monotonic() > self._due_at or self.lease.lost:
            self.save()

    def save(self) -> None:
        self.lease.require()
        self.ledger.save(self.search.folder)
        write_atomically(self.search.folder / table.TRIALS, table.as_csv(self.ledger))
        self._due_at = float("inf")

    def tidy(self) -> None:
        """Write the best recipe so far, and free the disk of the trials that it has beaten."""
        if best := self.ledger.best():
            recipe = self.search.recipe(best.changes, "best")
            write_atomically(self.search.folder / table.BEST, as_yaml(recipe))
        for trial in self.ledger.trials:
            may_resume = trial.state in ("unfinished", "failed")
            needed = trial is best or trial.kept or may_resume
            if not needed and trial.number not in self._cleared | self.running.keys():
                for name in names_in(folder := self.search.folder / trial.label):
                    if name in ("checkpoints", "export") or name.startswith(START_PREFIX):
                        remove_tree(folder / name)
                self._cleared.add(trial.number)

    def _waiting(self) -> Trial | None:
        unfinished = (trial for trial in self.ledger.trials if trial.state == "unfinished")
        return next((trial for trial in unfinished if trial.number not in self.running), None)
