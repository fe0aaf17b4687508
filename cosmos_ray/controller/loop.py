"""The one loop: collect, update, publish, validate, record, save."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from cosmos_ray.checkpoint.store import Manifest
from cosmos_ray.cluster.group import GroupFactory
from cosmos_ray.config.base import Device
from cosmos_ray.config.sections import Overlap
from cosmos_ray.controller.callbacks import Callbacks, signature_of
from cosmos_ray.controller.feed import Feed
from cosmos_ray.controller.journal import METRICS, Journal, read_records
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.plan import Plan, algorithm_of
from cosmos_ray.controller.row_check import encoder_of
from cosmos_ray.controller.saver import Saver
from cosmos_ray.controller.showcase import Showcase, final_status, write_report
from cosmos_ray.controller.team import Team
from cosmos_ray.controller.undecodable import Undecodable
from cosmos_ray.data.stream import Stream
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.protocols.algorithm import Audited
from cosmos_ray.protocols.batch import Batch, Metrics, Transcript, merge_metrics
from cosmos_ray.protocols.roles import RolloutSpec
from cosmos_ray.storage import Place

MAX_SKIPPED_STEPS = 10  # in a row, for gradients that are not finite
Load = Callable[[Stream, int, int], Iterator[Batch]]  # from a position, for so many steps


@dataclass(frozen=True)
class RunResult:
    output_dir: Place
    metrics: Metrics  # of the last step
    step: int
    finished: bool  # false when a signal stopped the run early


def conclude(plan: Plan) -> RunResult:
    """End a run that takes no further step. Its last controller may have died before the report."""
    ending = "Finished" if plan.complete else "Stopped"
    write_report(plan, plan.folder, final_status(plan, ending, plan.first_step))
    done = [r for r in read_records(plan.folder / METRICS) if r["step"] <= plan.first_step]
    return RunResult(plan.folder, done[-1] if done else {}, plan.first_step, plan.complete)


class Loop:
    def __init__(self, plan: Plan, device: Device, link: Link, load: Load = Stream.read) -> None:
        self._plan, self._device, self._link, self._load = plan, device, link, load
        self._progress, self._stop = link.progress, link.stop
        recipe, self._rl = plan.recipe, plan.recipe.rl
        self._algorithm = algorithm_of(recipe)
        specs, order = self._algorithm.roles(), plan.data.order(self._rl.seed)
        encoder = partial(encoder_of(recipe, specs), precision=recipe.trainer.precision(device))
        self._stream = Stream(plan.data.training, order, self._algorithm.rows_per_step, encoder)
        self._team = Team(specs, recipe, self._stream, link)
        self._feed = Feed(
            self._algorithm, recipe, self._team, link, self._rows_after, plan.first_step
        )
        self._samples = isinstance(self._rl, Overlap) or any(
            isinstance(spec, RolloutSpec) for spec in specs.values()
        )
        states = plan.resume.manifest.callbacks if plan.resume else None
        self._callbacks = Callbacks(recipe, self._algorithm.goal, states)
        self._finished = False
        self._step = plan.first_step
        self._rows_seen = plan.resume.manifest.rows_seen if plan.resume else 0
        self._skipped_steps = 0
        self._undecodable = Undecodable(
            getattr(recipe.data, "max_undecodable", 0),
            len(plan.data.training),
            self._progress,
            plan.resume.manifest.undecodable if plan.resume else 0,
        )

    def run(self, new_group: GroupFactory) -> RunResult:
        plan, team = self._plan, self._team
        with team:
            self._feed.start_loading()  # first, so that the loader starts while the roles do
            team.start(new_group, self._device)
            if plan.resume:
                self._progress.doing(f"restoring {plan.resume.folder}")
                for learner in team.learners():
                    learner.on_all("restore", plan.resume.folder / learner.name)
            team.publish(self._step)
            with Showcase(plan) as showcase, Journal(plan, self._link) as journal:
                saver = Saver(plan, team.learners(), self._callbacks, self._link, showcase.upload)
                ending = "Interrupted"
                try:
                    self._train(journal, saver)
                    ending = "Finished" if self._finished else "Stopped"
                except Exception:
                    saver.rescue()
                    raise
                finally:
                    showcase.status = final_status(plan, ending, self._step)
        return RunResult(plan.folder, journal.last, self._step, self._finished)

    def _train(self, journal: Journal, saver: Saver) -> None:
        rl, validation, callbacks = self._rl, self._rl.validation, self._callbacks
        metrics: Metrics = {}
        if validation.enabled and validation.before_training and self._step == 0:
            self._validate(metrics, journal)
            if metrics:
                journal.log(0, metrics)
        while not self._finished and not self._stop.is_set() and self._order():
            rows = self._next_rows(saver)
            self._step += 1
            metrics = self._take_step(rows, journal)
            saver.commit(wait=False)
            callbacks.call("on_step", self._step, metrics)
            periodic = validation.every_steps and self._step % validation.every_steps == 0
            if validation.enabled and (self._is_last() or periodic):
                self._validate(metrics, journal)
            journal.log(self._step, metrics)
            self._link.restarts.reach(self._step)
            self._finished, score = self._is_last(), self._score(metrics)
            urgent = self._link.save.is_set()
            if urgent or saver.is_due(self._step, score) or (self._finished and rl.save_final):
                saver.begin(self._manifest(score), metrics)
            if urgent:
                saver.commit(wait=True)
                self._link.save.clear()
        if not self._finished and self._step > saver.last_step:
            saver.begin(self._manifest(None), metrics)
        saver.commit(wait=True)
        if self._finished and self._step < rl.max_steps:
            self._progress.say(f"Ended after step {self._step}: {callbacks.reason_to_stop}.")

    def _is_last(self) -> bool:
        return self._step == self._rl.max_steps or self._callbacks.reason_to_stop is not None

    def _order(self) -> bool:
        self._team.clock.read()
        with self._team.clock.time("e2e_step"):
            return self._feed.order(self._step)

    def _next_rows(self, saver: Saver) -> Batch:
        try:
            rows, seen = self._feed.rows(), self._rows_seen + self._algorithm.rows_per_step
            self._undecodable.in_training(rows.skipped, seen)
            return rows
        except (UserError, RunError):  # a bad file need not cost the steps before it
            if self._step > saver.last_step:
                saver.begin(self._manifest(None), {})
            raise

    def _take_step(self, rows: Batch, journal: Journal) -> Metrics:
        team, step, drawn = self._team, self._step, self._algorithm.rows_per_step
        self._rows_seen += drawn
        metrics: Metrics = {"train/epoch": self._rows_seen / len(self._plan.data.training)}
        if rows.skipped:
            metrics["train/undecodable_row_count"] = len(rows.skipped)
        # Only their decoded media could show that these are too long.
        if overlong := drawn - len(rows.groups()) - len(rows.skipped):
            metrics["train/overlong_row_count"] = overlong
            self._progress.say(f"warning: step {step}: left out {overlong} overlong rows")
        batch = rows
        with team.clock.time("e2e_step"):
            if rows.rows:
                self._progress.doing(f"step {step}: collecting")
                batch, collected = self._feed.collected(step)
                self._progress.doing(f"step {step}: updating")
                metrics |= collected | self._algorithm.update(team, batch, step)
            team.publish(step)
            if isinstance(self._algorithm, Audited):
                self._algorithm.audit(team, rows, batch, metrics, step)
        if rows.rows:
            journal.show(step, "train", batch.transcripts)
        self._watch_skipped_updates(metrics)
        return metrics | self._pace(batch)

    def _pace(self, batch: Batch) -> Metrics:
        metrics, rows = self._team.clock.read(), batch.rows
        metrics["perf/tokens_per_s"] = sum(row.cost for row in rows) / metrics["timer/e2e_step_s"]
        if self._samples and rows:
            ages = [self._step - 1 - row.version for row in rows]
            metrics["train/staleness_mean"] = sum(ages) / len(ages)
            metrics["train/staleness_max"] = max(ages)
        if restarts := self._link.restarts.by_role.total():
            metrics["cluster/restarts"] = restarts
        return metrics

    def _validate(self, metrics: Metrics, journal: Journal) -> None:
        """Adds to `metrics`, unless a signal cuts it short."""
        rows, size = self._plan.data.validation, self._rl.validation.batch_size
        assert rows is not None
        parts: list[Metrics] = []
        sizes, divisors, skipped = [], [], 0
        shown: list[Transcript] = []
        wanted = getattr(self._rl.validation, "shown", 0)  # without it, the first batch's
        with self._team.clock.time("validation"):
            if self._is_last():
                self._team.collector.cancel()
            self._team.collector.finish(None if self._is_last() else self._stop)
            for start in range(0, len(rows), size):
                if self._stop.is_set() and not self._is_last():
                    return  # whoever sent the signal may not wait for the rest
                self._progress.doing(f"validating: {start}/{len(rows)} rows done")
                chunk = range(start, min(start + size, len(rows)))
                encoded = self._stream.encode(rows, chunk, chunk)
                self._undecodable.in_validation(encoded.skipped, skipped, len(rows))
                skipped += len(encoded.skipped)
                if encoded.rows:
                    batch, part = self._algorithm.validate(self._team, encoded, self._step)
                    if not parts or len(shown) < wanted:
                        shown += batch.transcripts
                    sizes.append(len(encoded.groups()))
                    divisors.append(part.pop("val/divisor_count", sizes[-1]))
                    parts.append(part)
            journal.show(self._step, "val", shown[: wanted or None])
        if not parts:
            raise UserError("rl.validation: with their media, all held-out rows are overlong.")
        if skipped:
            metrics["val/undecodable_row_count"] = skipped
        if overlong := len(rows) - sum(sizes) - skipped:
            metrics["val/overlong_row_count"] = overlong
        losses = [{k: v for k, v in part.items() if k == "val/loss_avg"} for part in parts]
        metrics |= merge_metrics(parts, sizes) | merge_metrics(losses, divisors)
        metrics["timer/validation_s"] = self._team.clock.read()["timer/validation_s"]
        self._callbacks.call("on_validation", self._step, metrics)

    def _rows_after(self, step: int) -> Iterator[Batch]:
        """Only trained rows count as seen, so a resumed run collects the others again."""
        start = self._rows_seen + (step - self._step) * self._algorithm.rows_per_step
        return self._load(self._stream, start, self._rl.max_steps - step)

    def _watch_skipped_updates(self, metrics: Metrics) -> None:
        skipped = metrics.get("train/skipped_update_count")
        self._skipped_steps = self._skipped_steps + 1 if skipped else 0
        if skipped:
            self._progress.say(
                f"warning: step {self._step}: skipped a gradient that was not finite"
            )
        if self._skipped_steps >= MAX_SKIPPED_STEPS:
            raise RunError(f"The gradient was not finite in {MAX_SKIPPED_STEPS} steps running.")

    def _score(self, metrics: Metrics) -> float | None:
        goal = self._algorithm.goal
        value = metrics.get(goal.metric)
        return value if value is None or goal.higher_is_better else -value

    def _manifest(self, score: float | None) -> Manifest:
        plan, precision = self._plan, self._plan.recipe.trainer.precision(self._device)
        early = self._finished and self._step < self._rl.max_steps
        return Manifest(
            self._step,
            self._rows_seen,
            plan.identity,
            precision,
            score,
            plan.yardstick,
            self._callbacks.states(),
            signature_of(self._rl.callbacks) if early else "",
            self._undecodable.count,
        )
