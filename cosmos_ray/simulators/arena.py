"""Play episodes: each once, whatever the policy does and however many simulators there are.

Lanes form cohorts. A cohort's lanes step together and share a batch of the policy, and cohorts
never wait for each other, so simulators step while the policy thinks. Which episodes share a batch
follows from the orders alone, not from who was quicker.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cosmos_ray.cluster.group import Group
from cosmos_ray.config.simulator import SimulatorSettings
from cosmos_ray.errors import Fault, RunError
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.batch import Handle, Inline
from cosmos_ray.protocols.episodes import Episode, Look, Offer, Order, Pilot, Report

Seat = tuple[int, int]  # an actor's rank, and one of its lanes


@dataclass
class _Round:
    pilot: Pilot
    finished: Callable[[Episode], None]
    patience: float  # how many episodes running may be lost
    lost: list[Episode] = field(default_factory=list)
    lost_running: int = 0


class Arena:
    def __init__(self, group: Group, settings: SimulatorSettings, progress: Progress) -> None:
        self._group, self._settings, self._progress = group, settings, progress
        self._lives = [0] * group.size

    @property
    def replaced(self) -> int:
        return sum(self._lives)

    def describe(self, fps: int | None = None) -> Offer:
        """Starts a simulator in each actor. One that cannot start is the user's to mend."""

        async def ask_all() -> list[Any]:
            ask, limit = self._group.ask, self._settings.timeout_s
            ranks = range(self._group.size)
            return await asyncio.gather(*(ask(rank, "describe", (), limit) for rank in ranks))

        self._progress.doing(f"starting {self._settings.name}")
        try:
            offer = asyncio.run(ask_all())[0][0]
        except Fault as fault:
            hint = "The simulator's constructor must return within its timeout_s."
            raise Fault(f"{fault} {hint}", fault.role, fault.ranks) from None
        if fps not in (None, offer.fps):
            self._progress.say(
                f"warning: the policy's fps is {fps}, and the simulator takes {offer.fps} commands "
                "a second."
            )
        return offer

    def play(
        self,
        orders: Sequence[Order],
        pilot: Pilot,
        batch_size: int,
        finished: Callable[[Episode], None],
    ) -> list[Episode]:
        """Hands each episode to `finished` as it ends. Returns those that errors kept from it.

        A lost one begins again after the others, alone in its actor: if it is what crashes the
        simulator, it takes no other with it.
        """

        async def then_rest() -> list[Episode]:
            try:
                return await self._rounds(orders, pilot, batch_size, finished)
            finally:
                await pilot.rest()

        return asyncio.run(then_rest())

    async def _rounds(
        self, orders: Sequence[Order], pilot: Pilot, size: int, finished: Callable[[Episode], None]
    ) -> list[Episode]:
        ranks, lanes = range(self._group.size), range(self._settings.lanes)
        seats = [(rank, lane) for lane in lanes for rank in ranks][: len(orders)]
        this = _Round(pilot, finished, patience=2 * len(seats) + 4)
        await self._round(this, orders, seats, size or math.ceil(len(seats) / 2 / pilot.engines))
        for _ in range(self._settings.retries):
            again, this = [each.order for each in this.lost], _Round(pilot, finished, math.inf)
            await self._round(this, again, seats[: len(ranks)], 1)
        return this.lost

    async def _round(
        self, this: _Round, orders: Sequence[Order], seats: list[Seat], size: int
    ) -> None:
        if not (ordered := sorted(orders, key=lambda order: order.case.task)):  # scenes load slowly
            return
        cohorts = [seats[at : at + size] for at in range(0, len(seats), size)]
        queues: list[deque[Order]] = [deque() for _ in cohorts]
        if size == 1:  # no batch depends on who takes what
            queues = queues[:1] * len(cohorts)
        for at, order in enumerate(ordered):
            queues[at % len(seats) // size].append(order)
        pairs = enumerate(zip(cohorts, queues, strict=True))
        await asyncio.gather(*(self._cohort(this, at, own, queue) for at, (own, queue) in pairs))

    async def _cohort(
        self, this: _Round, number: int, seats: list[Seat], queue: deque[Order]
    ) -> None:
        running: dict[Seat, Episode] = {}
        moves: dict[Seat, Any] = {}
        while queue or running:
            for seat in [seat for seat in seats if seat not in running][: len(queue)]:
                running[seat], moves[seat] = Episode(queue[0], lane=seat[1]), queue.popleft()
            looks: dict[Seat, Look] = {}
            for seat, (report, handle) in (await self._turn(moves)).items():
                episode, order = running[seat], running[seat].order
                episode.last, episode.ending = report, handle
                episode.rewards += [] if isinstance(moves[seat], Order) else [report.reward]
                if not report.error and (not report.over or report.truncated & order.looks_last):
                    turn = len(episode.rewards)
                    looks[seat] = Look(handle, seat[1], order.id, turn, Look.seed_of(order, turn))
            answers = await this.pilot.decide(number, list(looks.values())) if looks else []
            moves = {}
            for seat, answer in zip(looks, answers, strict=True):
                running[seat].values.append(answer.value)
                moves |= {} if running[seat].last.over else {seat: answer.commands}
            for seat in [seat for seat in running if seat not in moves]:
                self._conclude(this, running.pop(seat))

    async def _turn(self, moves: dict[Seat, Any]) -> dict[Seat, tuple[Report, Handle]]:
        by_rank: dict[int, dict[int, Any]] = defaultdict(dict)
        for (rank, lane), move in sorted(moves.items(), key=lambda pair: pair[0]):
            by_rank[rank][lane] = move
        replies = await asyncio.gather(*(self._ask(rank, own) for rank, own in by_rank.items()))
        return {
            (rank, lane): (report, handle)
            for rank, (reports, handle) in zip(by_rank, replies, strict=True)
            for lane, report in reports.items()
        }

    async def _ask(self, rank: int, moves: dict[int, Any]) -> tuple[dict[int, Report], Handle]:
        life = self._lives[rank]
        try:
            return await self._group.ask(rank, "turn", (moves,), self._settings.timeout_s)
        except Fault as fault:
            if life == self._lives[rank]:  # or else another cohort has seen to it
                self._lives[rank] += 1
                self._progress.say(f"warning: {fault} Replacing it.")
                self._group.renew(rank)
            return dict.fromkeys(moves, Report(error=str(fault).removesuffix("."))), Inline({})

    def _conclude(self, this: _Round, episode: Episode) -> None:
        if not (error := episode.last.error):
            this.lost_running = 0
            this.finished(episode)
            return
        this.lost.append(episode)
        this.lost_running += 1
        if this.lost_running > this.patience:
            raise RunError(f"The simulator lost {this.lost_running} episodes running: {error}.")
        if len(this.lost) <= self._group.size + 4:  # a crash loses all of an actor's lanes
            self._progress.say(f"warning: {episode.order.case} was cut short: {error}.")
