"""A policy of any family. The version before the newest stays while a connection holds it."""

import gc
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.inference.batch.worker import require_usable
from cosmos_ray.inference.jobs import Failure
from cosmos_ray.inference.policies.opening import open_policy
from cosmos_ray.models.robots.spaces import denormalised
from cosmos_ray.models.robots.transforms import (
    blank_observation,
    commands_of,
    from_libero,
    observation_of,
)
from cosmos_ray.protocols.policy import Decision, Observation, Policy
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.messages import Act, Describe, Held, Refusal
from cosmos_ray.serving.models.base import Model, Seat, Ticket


@dataclass(frozen=True)
class _Loaded:
    policy: Policy
    conventions: Conventions


class PolicyModel(Model):
    keeps_its_version = True

    def __init__(self, served: Served, seat: Seat) -> None:
        self.served, self._seat = served, seat
        self._versions: dict[str, _Loaded] = {}
        self._holds: dict[str, Ticket] = {}
        self._adopter(served)()

    def choose(self, waiting: Sequence[Ticket]) -> list[Ticket]:
        chosen, room = [], self._seat.batch
        for ticket in waiting:
            size = len(ticket.request.sent) if isinstance(ticket.request, Act) else 0
            if size <= room or room == self._seat.batch:
                chosen.append(ticket)
                room -= size
        return chosen

    def work(self, tickets: Sequence[Ticket]) -> None:
        acts: dict[str, list[Ticket]] = {}
        for ticket in tickets:
            if not isinstance(ticket.request, Act):
                self._hold(ticket)
            elif ticket.request.hold is None:
                acts.setdefault(self.served.version, []).append(ticket)
            elif hold := self._holds.get(ticket.request.hold):
                acts.setdefault(hold.version, []).append(ticket)
            else:
                ticket.tell(Refusal(503, "The connection was closed. Connect again."))
        for version, together in acts.items():
            self._start(version, together)
        self._holds = {key: hold for key, hold in self._holds.items() if not hold.dropped}
        needed = {self.served.version, *(hold.version for hold in self._holds.values())}
        for version in self._versions.keys() - needed:
            del self._versions[version]
            gc.collect()

    def read(self, served: Served) -> Callable[[], None] | None:
        return self._adopter(served) if len(self._versions) == 1 else None

    def _adopter(self, served: Served) -> Callable[[], None]:
        rules = served.conventions
        assert rules
        policy = open_policy(served.setup, rules, self._seat.device)

        def adopt() -> None:
            policy.act([blank_observation(rules)])  # so that no robot waits for the compiler
            self._versions[served.version] = _Loaded(policy, rules)

        return adopt

    def _hold(self, ticket: Ticket) -> None:
        asked = ticket.request
        version = getattr(asked, "version", None) or self.served.version
        if version not in self._versions:
            ticket.tell(Refusal(503, "This connection's version is gone. Connect again."))
            return
        ticket.start(version, 1)
        held = Held(version, self._versions[version].conventions)
        if isinstance(asked, Describe):
            ticket.finish(held)
        else:
            self._holds[asked.key] = ticket
            ticket.tell(held)

    def _start(self, version: str, tickets: Sequence[Ticket]) -> None:
        loaded, seen = self._versions[version], {}
        for ticket in tickets:
            ticket.start(version, len(tickets))
            with ticket.alone():
                seen[ticket] = _observations(ticket.request, loaded.conventions)
        self._act(loaded, seen)

    def _act(self, loaded: _Loaded, seen: dict[Ticket, list[Observation]]) -> None:
        """Together, and if that fails, one by one."""
        flat, size = list(itertools.chain(*seen.values())), self._seat.batch
        try:
            batches = [loaded.policy.act(flat[at : at + size]) for at in range(0, len(flat), size)]
        except Exception as error:  # noqa: BLE001
            failure = Failure.of(error)
        else:
            decisions = itertools.chain(*batches)
            for ticket in seen:
                own = list(itertools.islice(decisions, len(seen[ticket])))
                with ticket.alone():
                    ticket.finish(_replies(own, ticket.request, loaded.conventions))
            return
        require_usable(self._seat.device, failure)
        for ticket in seen:
            if len(seen) == 1:
                ticket.fail(failure)
            else:
                self._act(loaded, {ticket: seen[ticket]})


def _observations(asked: Act, rules: Conventions) -> list[Observation]:
    turns = range(asked.turn, asked.turn + len(asked.sent))
    seeds = [_seed(sent, turn, rules) for sent, turn in zip(asked.sent, turns, strict=True)]
    read = from_libero if asked.libero else observation_of
    return [read(sent, rules, seed) for sent, seed in zip(asked.sent, seeds, strict=True)]


def _seed(sent: Mapping[str, Any], turn: int, rules: Conventions) -> int:
    if rules.deterministic_seed:
        return rules.seed
    if (
        type(seed := sent.get("seed", seed_for(rules.seed, turn))) is not int
        or not 0 <= seed < 2**63
    ):
        raise UserError("seed: send a whole number from 0 to 2^63 - 1, or none.")
    return seed


def _replies(decisions: list[Decision], asked: Act, rules: Conventions) -> list[Decision]:
    if asked.libero:
        return [replace(each, actions=denormalised(each.actions, rules)) for each in decisions]
    pairs = zip(decisions, asked.sent, strict=True)
    return [replace(each, actions=commands_of(each.actions, sent, rules)) for each, sent in pairs]
