"""Each role as the algorithm sees it: one call, split over a group of workers and merged again."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from cosmos_ray.cluster.group import Group
from cosmos_ray.config.sampling import RolloutSettings, Sampling
from cosmos_ray.controller.clock import Clock
from cosmos_ray.controller.collector import Collector
from cosmos_ray.controller.delivery import Broadcast, Delivery
from cosmos_ray.controller.link import Link
from cosmos_ray.errors import Fault, UserError
from cosmos_ray.protocols.batch import Batch, Metrics, merge_metrics
from cosmos_ray.protocols.model import Objective, Probe
from cosmos_ray.protocols.roles import LIVE, EngineSpec, FlowOrder, GroupFunction

if TYPE_CHECKING:
    from cosmos_ray.workers.reward import Scored

MAX_UNSCORED = 64  # completions in a row
T = TypeVar("T")


def _added(by_rank: Iterable[Metrics]) -> Metrics:
    totals: Counter[str] = Counter()
    for sums in by_rank:
        totals.update(sums)
    return dict(totals)


@dataclass(frozen=True)
class Stage:
    """What a role needs of its team."""

    clock: Clock
    link: Link
    collector: Collector
    call_timeout_s: float
    take_turn: "Callable[[Role], None]"  # get the shared cards ready for this role
    rebuild: "Callable[[Role, Fault], None] | None"  # None if its state is only in checkpoints


class Role:
    def __init__(self, name: str, group: Group, stage: Stage) -> None:
        self.name, self.group, self._stage = name, group, stage

    @property
    def span(self) -> int:
        """How many ranks in a row work as one, and so are replaced together."""
        return 1

    def on_all(self, method: str, *args: Any) -> list[Any]:
        return self.group.on_all(method, *args)

    def redoing(self, work: Callable[[], T]) -> T:
        """Do `work`, and again with new workers for as long as this role's fail."""
        self._stage.collector.finish()  # this role is the collector's while that has orders
        return self._redoing(work)

    def _redoing(self, work: Callable[[], T]) -> T:
        stage, fault = self._stage, None
        while True:
            try:
                stage.collector.require_open()
                if fault and stage.rebuild:
                    stage.rebuild(self, fault)
                return work()
            except Fault as new:
                if new.role != self.name or stage.rebuild is None:
                    raise
                stage.collector.require_open()
                stage.link.recover(fault := new, "Replacing it, and redoing its work.")

    def _in_turn(self, work: Callable[[], T]) -> T:
        def timed() -> T:
            self._stage.take_turn(self)
            with self._stage.clock.time(self.name):
                return work()

        return self.redoing(timed)

    def _deal_groups(self, batch: Batch) -> list[Batch]:
        """Whole groups in turn, so that a batch always splits the same way."""
        groups, size = batch.groups(), self.group.size // self.span
        shares = batch.split([[r for g in groups[at::size] for r in g] for at in range(size)])
        return [share for share in shares for _ in range(self.span)]


class TrainerRole(Role):
    @property
    def span(self) -> int:
        return self.group.size

    def redoing(self, work: Callable[[], T]) -> T:
        """From one thread only, so that every rank gets its collectives in the same order."""
        return self._stage.collector.in_loop(partial(self._redoing, work))

    def prepare(self, batch: Batch) -> Batch:
        produced = self._in_turn(lambda: self.group.produce_all("prepare", batch))
        return replace(batch, handles=tuple(handle for _, handle in produced))

    def infer(self, batch: Batch, probe: Probe, weights: str = LIVE) -> tuple[Batch, Metrics]:
        produced = self._in_turn(lambda: self.group.produce_all("infer", batch, probe, weights))
        sums, handles = zip(*produced, strict=True)
        return batch + Batch(handles=handles), _added(sums)

    def evaluate(self, batch: Batch, objective: Objective, weights: str = LIVE) -> Metrics:
        return _added(self._compute("evaluate", batch, objective, weights))

    def backward(self, batch: Batch, objective: Objective) -> Metrics:
        return _added(self._compute("backward", batch, objective))

    def step(self, step: int) -> Metrics:
        return self._compute("step", step)[0]

    def blend(self, into: str, decay: float) -> None:
        self._compute("blend", into, decay)

    def _compute(self, method: str, *args: Any) -> list[Metrics]:
        return self._in_turn(lambda: self.on_all(method, *args))

    def saved(self, wait: bool) -> dict[str, str] | None:
        by_rank = self.on_all("saved", wait)
        if None in by_rank:
            return None
        return {name: value for checksums in by_rank for name, value in checksums.items()}


class EngineRole(Role):
    """It samples from the weights of the role `source`."""

    wanted: str | None = LIVE  # which set of the trained weights; None for the whole model

    def __init__(self, name: str, group: Group, stage: Stage, spec: EngineSpec) -> None:
        super().__init__(name, group, stage)
        self.source, self._settings = spec.source, spec.settings
        self.separate = spec.settings.placement == "separate"
        self.delivery = (
            Broadcast(group, name, stage.call_timeout_s) if self.separate else Delivery(group)
        )
        self.held: tuple[int, str | None] | None = None  # a version, and which of its sets

    def receive_weights(self, source: TrainerRole, version: int) -> None:
        """Trainers never wait for an engine, so one that dies costs only a new sync."""
        self.held = None
        self.redoing(lambda: self.delivery.send(source.group, self.wanted, version))
        self.held = version, self.wanted


class RolloutRole(EngineRole):
    wanted = None
    _settings: RolloutSettings

    @property
    def span(self) -> int:
        return self._settings.tensor_parallel_size

    def generate(self, prompts: Batch, sampling: Sampling, group_size: int, seed: int) -> Batch:
        shares = [(share, sampling, group_size, seed) for share in self._deal_groups(prompts)]
        produced = self._in_turn(lambda: self.group.produce("generate", shares))
        place = {row.id: index for index, row in enumerate(prompts.rows)}
        rows = sorted((row for rows, _ in produced for row in rows), key=lambda r: place[r.group])
        return Batch(tuple(rows), tuple(handle for _, handle in produced))


class FlowRolloutRole(EngineRole):
    def sample(self, prompts: Batch, order: FlowOrder, weights: str) -> Batch:
        self._stage.collector.finish()  # before `wanted` changes under it
        self.wanted = weights
        produced = self._in_turn(lambda: self.group.produce_all("sample", prompts, order))
        return sum((replace(index, handles=(handle,)) for index, handle in produced), Batch())


class RewardRole(Role):
    def __init__(self, name: str, group: Group, stage: Stage, transcripts: int) -> None:
        super().__init__(name, group, stage)
        self._progress, self._transcripts = stage.link.progress, transcripts
        self._unscored = 0

    def score(self, batch: Batch, step: int) -> tuple[Batch, Metrics]:
        shown = {group[0].id for group in batch.groups()[: self._transcripts]}
        shares = [(share, step, shown) for share in self._deal_groups(batch)]
        parts = self._in_turn(lambda: self.group.call("score", shares))
        by_id = {key: scored for part in parts for key, scored in part.items()}
        scores = [by_id[row.id] for row in batch.rows]
        rows = [replace(row, reward=s.reward) for row, s in zip(batch.rows, scores, strict=True)]
        transcripts = tuple(scored.transcript for scored in scores if scored.transcript)
        return Batch(
            tuple(rows), batch.handles, transcripts or batch.transcripts
        ), self._statistics(scores, step)

    def map_groups(self, batch: Batch, function: GroupFunction) -> Batch:
        shares = [(share, function) for share in self._deal_groups(batch)]
        parts = self._in_turn(lambda: self.group.call("map_groups", shares))
        revised = {row.id: row for rows in parts for row in rows}
        return batch.with_rows(revised[row.id] for row in batch.rows)

    def _statistics(self, scores: "list[Scored]", step: int) -> Metrics:
        rewards = [scored.reward for scored in scores if math.isfinite(scored.reward)]
        invalid, timeouts = len(scores) - len(rewards), sum(s.timed_out for s in scores)
        metrics: Metrics = {"reward_invalid_count": invalid, "reward_timeout_count": timeouts}
        if invalid:
            self._progress.say(
                f"warning: step {step}: {invalid} of {len(scores)} completions have no reward "
                f"({timeouts} timed out, {invalid - timeouts} scored None or not finite), and are "
                "left out"
            )
        self._unscored = 0 if rewards else self._unscored + len(scores)
        if self._unscored >= MAX_UNSCORED:
            raise UserError(
                f"rl.reward: the last {self._unscored} completions all went without a finite score."
            )
        if rewards:
            terms = [{f"reward/{k}_mean": v for k, v in s.terms.items()} for s in scores]
            metrics |= merge_metrics(terms)
            metrics |= {
                "reward_mean": statistics.fmean(rewards),
                "reward_std": statistics.pstdev(rewards),
                "reward_min": min(rewards),
                "reward_max": max(rewards),
            }
        return metrics
