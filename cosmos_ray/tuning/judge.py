"""Turns what trials log into scores, and decides by ASHA which of them go on."""

from types import SimpleNamespace

from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.protocols.batch import Metrics
from cosmos_ray.tuning.ledger import Ledger, Trial
from cosmos_ray.tuning.search import Search


class Judge:
    """Tune would kill a trial that its scheduler stops. Asked from here, it can save and end."""

    def __init__(self, search: Search, ledger: Ledger) -> None:
        self._search, self._ledger, self._metric = search, ledger, search.goal.metric
        self._halving = None
        if grace := search.grace_steps:
            mode, factor = "max" if ledger.higher_is_better else "min", search.settings.reduction
            self._halving = ASHAScheduler(
                "step", "score", mode, 2**40, grace, factor, stop_last_trials=False
            )
        for trial in ledger.trials:  # so that new trials have to beat those from before a resume
            for step, score in sorted(trial.scores.items()):
                self._is_weak(trial, step, score)

    def hear(self, trial: Trial, record: Metrics, last_step: int) -> None:
        if trial.state != "unfinished":
            return  # it is still on its way to the end that it was asked for
        step, validates = int(record["step"]), self._metric.startswith("val/")
        if (score := record.get(self._metric)) is not None:
            trial.scores[step] = score
            # The baseline runs to its end, where the others are compared with it.
            if step < last_step and self._is_weak(trial, step, score) and trial.number:
                trial.state = "stopped"
        elif "timer/validation_s" in record if validates else step > 0:
            self._require_known(trial, record, last_step)
            if validates:  # records leave out what is not finite
                self._diverged(trial, step)

    def finish(self, trial: Trial, record: Metrics) -> None:
        """With the record of its last step, which a run that was complete has not logged now."""
        self.hear(trial, record, step := int(record["step"]))
        if trial.state == "unfinished" and self._metric in record:
            trial.state = "finished"
        elif trial.state == "unfinished" and self._metric.startswith(("val/", "train/")):
            self._diverged(trial, step)
        elif trial.state == "unfinished":  # a callback's, which may only have left it out
            trial.state = "failed"
            trial.cause = f"It logged no finite {self._metric} at its last step, {step}."

    def _diverged(self, trial: Trial, step: int) -> None:
        trial.state, trial.cause = "diverged", f"{self._metric} is not finite at step {step}."

    def _require_known(self, trial: Trial, record: Metrics, last_step: int) -> None:
        """A wrong name shows in the baseline. A callback's metric may come only with some steps."""
        due = self._metric.startswith(("val/", "train/")) or record["step"] == last_step
        seen = any(each.scores for each in self._ledger.trials)
        if due and not (trial.number or seen or self._metric == self._search.own_goal.metric):
            names = sorted(name for name in record if name.startswith(("val/", "train/")))
            raise UserError(
                f"--metric: the recipe logs no {self._metric}.{did_you_mean(self._metric, record)} "
                f"It has {', '.join(names)}."
            )

    def _is_weak(self, trial: Trial, step: int, score: float) -> bool:
        if self._halving is None:
            return False
        known_as = SimpleNamespace(trial_id=trial.label)  # Tune's own ids change with a resume
        self._halving.on_trial_add(None, known_as)
        verdict = self._halving.on_trial_result(None, known_as, {"step": step, "score": score})
        return bool(verdict == TrialScheduler.STOP)
