"""Gives a schedule's trials to Ray Tune, and their news back to the schedule."""

import logging
import os
import signal
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

from ray import tune

from cosmos_ray.controller.plan import layout_for
from cosmos_ray.errors import UserError
from cosmos_ray.processes import environment
from cosmos_ray.progress import Progress
from cosmos_ray.tuning.room import Room, on_cores
from cosmos_ray.tuning.schedule import Running, Schedule
from cosmos_ray.tuning.trial import TrialDriver

_QUIET_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",  # which prints its banner at any verbosity
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would kill the trials before they save
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # each run keeps its own records
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # the ledger takes the place of Tune's state
    "TUNE_WARN_THRESHOLD_S": str(10**9),
}


def conduct(schedule: Schedule, room: Room, progress: Progress, stop: threading.Event) -> None:
    """Until no trial is left, or all have saved after a `stop`."""
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # failures are told in our words
    while schedule.has_more and not stop.is_set():
        with (
            environment(_QUIET_TUNE),
            tempfile.TemporaryDirectory(prefix="cosmos-ray-") as scratch,
            suppress(_Halt),
        ):
            # `Tuner` would pickle the searcher, to be restored from.
            tune.run(
                TrialDriver,
                num_samples=-1,
                search_alg=_Starter(schedule, room, stop),
                callbacks=[_Listener(schedule, room, progress, stop)],
                max_failures=schedule.search.base.cluster.max_restarts,
                storage_path=scratch,
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
            )


class _Halt(Exception):
    """Has Tune withdraw the requests of trials that have not started."""


class _Starter(tune.search.Searcher):
    def __init__(self, schedule: Schedule, room: Room, stop: threading.Event) -> None:
        super().__init__()
        self._schedule, self._room, self._stop = schedule, room, stop

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        schedule, room = self._schedule, self._room
        while not self._stop.is_set() and len(schedule.running) < room.parallel:
            if (trial := schedule.next_trial()) is None:
                break
            trial.cores = trial.cores if trial.scores else room.cores()
            try:
                recipe = on_cores(schedule.search.recipe(trial.changes, trial.label), trial.cores)
                bundles = room.layout(recipe).bundles
            except UserError as error:  # values that are valid one by one need not be together
                schedule.end(trial, str(error))
                continue
            schedule.start(trial, recipe)
            order = {"number": trial.number, "recipe": recipe.model_dump_json(), "bundles": bundles}
            order |= {"device": room.device, "cwd": os.getcwd()}
            return order | {"folder": str(schedule.lease.folder), "token": schedule.lease.token}
        return None if schedule.has_more and not self._stop.is_set() else self.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The listener hears of it."""

    def save(self, checkpoint_path: str) -> None:
        """The ledger has it all."""


class _Listener(tune.Callback):
    """Acts between Tune's steps, where Tune does not wrap our errors in its own."""

    def __init__(
        self, schedule: Schedule, room: Room, progress: Progress, stop: threading.Event
    ) -> None:
        self._schedule, self._room, self._progress, self._stop = schedule, room, progress, stop
        self._news: list[tuple[Running, str, Any]] = []
        self._busy_at, self._shown, self._stopping = time.monotonic(), "", False

    def setup(self, *_: Any, **info: Any) -> None:
        if threading.current_thread() is threading.main_thread():  # Tune has taken this one
            signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGTERM))

    def on_trial_result(self, *, trial: Any, result: dict[str, Any], **info: Any) -> None:
        run = self._run_of(trial)
        run.actor = result.pop("actor")
        self._news += [(run, kind, content) for kind, content in result.pop("news")]
        if result["done"]:
            self._news.append((run, "ended", ""))
        elif self._stop.is_set() or run.trial.state != "unfinished":
            run.actor.ask_to_stop.remote()

    def on_trial_recover(self, *, trial: Any, **info: Any) -> None:
        run = self._run_of(trial)
        run.actor, run.activity = None, "waiting for resources"
        self._news.append((run, "say", "warning: its driver died. Starting it again."))

    def on_trial_error(self, *, trial: Any, **info: Any) -> None:
        cause = f"Its driver failed: more often than cluster.max_restarts.\n{trial.get_error()}"
        self._news.append((self._run_of(trial), "ended", cause))

    def on_step_end(self, **info: Any) -> None:
        schedule, (news, self._news) = self._schedule, (self._news, [])
        for run, kind, content in news:
            if kind == "ended":
                schedule.end(run.trial, content)
            else:
                schedule.hear(run, kind, content)
        schedule.tick()
        runs = list(schedule.running.values())
        if (
            doing := "; ".join(f"trial {r.trial.number}: {r.activity}" for r in runs)
        ) != self._shown:
            self._progress.doing(doing)
            self._shown = doing
        if self._stop.is_set() and not self._stopping:
            self._progress.say("Trials save after their steps. Ctrl-C again quits at once.")
            self._stopping = True
        if news or any(run.actor for run in runs):
            self._busy_at = time.monotonic()
        if not any(run.actor for run in runs):
            if self._stopping or not (runs or schedule.has_more):
                raise _Halt
            self._require_places(runs)

    def _require_places(self, runs: list[Running]) -> None:
        """Trials wait for each other without a limit, but not for a cluster that runs none."""
        schedule, limit = self._schedule, self._schedule.search.base.cluster.placement_timeout_s
        if not runs or time.monotonic() < self._busy_at + limit:
            return
        short = self._room.lack(layout_for(runs[0].recipe, self._room.device))
        waited = (
            f"Waited for cluster.placement_timeout_s={limit:g}. {short or 'The cluster is busy.'}"
        )
        if not short or self._room.lack(layout_for(schedule.search.base, self._room.device)):
            raise UserError(f"{waited} The same command continues the search.")
        schedule.end(runs[0].trial, waited)  # only its own values ask for too much
        schedule.running.clear()
        raise _Halt

    def _run_of(self, trial: Any) -> Running:
        return self._schedule.running[trial.config["number"]]
