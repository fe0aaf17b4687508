"""Loads each step's rows and has them collected, up to `rl.staleness` steps before their turn."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.team import Team
from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.protocols.algorithm import Algorithm
from cosmos_ray.protocols.batch import Batch, Metrics


class Feed:
    """Engines with the weights of step v collect all the steps up to v + staleness + 1.

    They take weights only when they have done so, and then the trainer must wait for them. That
    happens every `staleness // 2 + 1` steps, which leaves either side about as much slack.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        recipe: Recipe,
        team: Team,
        link: Link,
        load: Callable[[int], Iterator[Batch]],
        done: int,
    ) -> None:
        """`load` gives the rows of the steps after a step."""
        self._algorithm, self._team, self._link, self._load = algorithm, team, link, load
        self._staleness, self._last = recipe.staleness, recipe.rl.max_steps
        self._loaded = done
        self._rows: deque[Batch | Exception] = deque()  # loaded, and not yet trained

    def start_loading(self) -> None:
        self._batches = self._load(self._loaded)

    def order(self, done: int) -> bool:
        """After that step, order all that is due. False if a signal came first."""
        steps = range(self._loaded + 1, min(done + self._staleness + 1, self._last) + 1)
        if not steps or (self._rows and done % (self._staleness // 2 + 1)):
            return True
        team, progress = self._team, self._link.progress
        if team.collector.overlaps:
            progress.doing(f"step {self._loaded}: collecting")
            if not team.collector.finish(self._link.stop):
                return False
            team.refresh_engines()
        loaded = {}
        try:
            for step in steps:  # all before any order, since `spare_rows` has the same encoder
                progress.doing(f"step {step}: loading its rows")
                with team.clock.time("data"):
                    loaded[step] = self._next_rows()
                self._rows.append(loaded[step])
                self._loaded = step
        except (UserError, RunError) as error:  # it waits, so that the steps before it count
            self._rows.append(error)
            self._last = self._loaded
        for step, rows in loaded.items():
            if rows.rows:
                team.collector.order(partial(self._algorithm.collect, team, rows, step))
        return True

    def rows(self) -> Batch:
        """Those of the next step."""
        if isinstance(rows := self._rows.popleft(), Exception):
            raise rows
        return rows

    def collected(self, step: int) -> tuple[Batch, Metrics]:
        batch, metrics = self._team.collector.take()
        if not self._staleness:
            return batch, metrics
        batch = batch.with_rows(replace(row, age=step - 1 - row.version) for row in batch.rows)
        if (age := max((row.age for row in batch.rows), default=0)) > self._staleness:
            raise RunError(
                f"A row of step {step} is {age} versions old, over rl.staleness={self._staleness}. "
                "`collect` must return the engines' new rows, each with the `version` it came with."
            )
        return batch, metrics

    def _next_rows(self) -> Batch:
        while True:
            try:
                return next(self._batches)
            except Fault as fault:
                self._link.recover(fault, "Starting new ones.")
                self.start_loading()
