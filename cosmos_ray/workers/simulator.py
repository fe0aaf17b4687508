"""One actor's simulators. An error in one costs only its own episode."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from cosmos_ray.cluster.group import Member
from cosmos_ray.errors import UserError
from cosmos_ray.plugins import describe_failure, failing_as
from cosmos_ray.protocols.batch import Payload
from cosmos_ray.protocols.episodes import Offer, Order, Report, Staging
from cosmos_ray.simulators.lane import Lane


class SimulatorWorker:
    def __init__(self, member: Member, staging: Staging) -> None:
        self._staging = staging
        self._lanes: dict[int, Lane] = {}

    def describe(self) -> tuple[Offer, Payload]:
        with failing_as("The simulator did not start"):
            return self._lane(0).offer, {}

    def turn(
        self, moves: Mapping[int, Order | np.ndarray | None]
    ) -> tuple[dict[int, Report], Payload]:
        """By lane: begin an episode, or go on with commands."""
        reports, payload = {}, {}
        for number, move in moves.items():
            try:
                lane = self._lane(number)
                done = lane.begin(move) if isinstance(move, Order) else lane.advance(move)
                reports[number], payload[number] = done
            except UserError:
                raise
            except (Exception, SystemExit) as error:  # noqa: BLE001
                reports[number] = Report(error=describe_failure(error).removesuffix("."))
                self._drop(number)
        return reports, payload

    def close(self) -> None:
        for number in list(self._lanes):
            self._drop(number)

    def _lane(self, number: int) -> Lane:
        if number not in self._lanes:
            self._lanes[number] = Lane(self._staging)
        return self._lanes[number]

    def _drop(self, number: int) -> None:
        with suppress(Exception):  # it is broken already, or was never built
            self._lanes.pop(number).close()
