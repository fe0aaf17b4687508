"""A rollout of AlpaSim as a `Simulator`: a step is a trajectory, and the last has the reward."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from cosmos_ray import extras
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.protocols.simulator import Case, Step, View
from cosmos_ray.simulators.alpagym.settings import DISTANCE, checked
from cosmos_ray.simulators.alpagym.track import planned

if TYPE_CHECKING:
    from cosmos_ray.simulators.alpagym.rollout import Rollout

PLACES, TURNS = "observation/ego_history_xyz", "observation/ego_history_rot"
ROUTE, ROUTE_VALID = "observation/route", "observation/route_valid"


class AlpaGym:
    takes_chunks = True
    sensors: tuple[str, ...] = (PLACES, TURNS, ROUTE, ROUTE_VALID)

    def __init__(self, **args: Any) -> None:
        self._settings = settings = checked(args)
        try:
            from cosmos_ray.simulators.alpagym.driver import Driver
        except ImportError as error:
            raise UserError(f"{error}: {extras.missing('alpagym', 'AlpaGym')}") from None
        self._pictures = {
            f"observation/{camera}" + f"_minus_{age}" * bool(age): (camera, age)
            for camera in settings.cameras
            for age in range(settings.frames)
        }
        self.cameras, self.fps = tuple(self._pictures), settings.fps
        self._driver = Driver(settings)
        self._last: Rollout | None = None  # which can still be observed once it is over

    def reset(self, case: Case) -> None:
        from cosmos_ray.simulators.alpagym.rollout import Rollout

        if not 0 <= case.task < len(scenes := self._settings.scenes):
            raise UserError(
                f"simulator.args.scenes has tasks 0 to {len(scenes) - 1}, and no {case.task}."
            )
        self._end()
        self._last, self._driver.rollout = None, (rollout := Rollout(self._settings))
        seed = case.start % 2**63 + 1  # 0 would ask for a random one
        rollout.begin(scenes[case.task], seed, self._driver.address)
        with self._ending_on_error():
            if not (question := rollout.turn()):
                rollout.metrics()
                raise rollout.failure("the rollout ended without asking for a trajectory")
        self._last, self._question = rollout, question

    def observe(self, keys: Collection[str], side: int) -> View:
        if self._last is None:
            raise RuntimeError("no rollout has begun")
        senses, now, numbers = self._last.senses, self._question.time_now_us, {}
        if PLACES in keys or TURNS in keys:
            history = senses.history(now)
            numbers[PLACES], numbers[TURNS] = history.places, history.turns.as_matrix()
        if ROUTE in keys or ROUTE_VALID in keys:
            numbers[ROUTE], numbers[ROUTE_VALID] = senses.route(now)
        view: View = {key: values.astype(np.float32).ravel() for key, values in numbers.items()}
        view |= {
            key: senses.picture(*at, side) for key, at in self._pictures.items() if key in keys
        }
        return view | {"prompt": self._settings.prompt}

    def step(self, command: np.ndarray) -> Step:
        from cosmos_ray.simulators.alpagym.wire import messages

        if (rollout := self._driver.rollout) is None:
            raise RuntimeError("no rollout is under way")
        now, until = self._question.time_now_us, self._question.time_query_us
        if (plan := planned(command, now, self.fps)).times[-1] < until:
            raise UserError(
                f"alpagym: {len(command)} waypoints at {self.fps} a second do not cover the "
                f"runtime's step of {(until - now) / 1e6:g} s. Send more of them."
            )
        poses = plan.placed_at(rollout.senses.driven.at([now])).as_poses()
        with self._ending_on_error():
            if question := rollout.turn(messages.DriveResponse(trajectory={"poses": poses})):
                self._question = question
                return Step()
            self._end()
            return self._scored(rollout)

    def close(self) -> None:
        self._end()
        self._driver.close()

    def _scored(self, rollout: "Rollout") -> Step:
        settings, metrics = self._settings, rollout.metrics()
        if not metrics:
            raise rollout.failure("the rollout has no metrics. Is its evaluation switched on?")

        def metric(name: str, key: str) -> float:
            if name == DISTANCE:
                return rollout.senses.distance_to_recording()
            if name not in metrics:
                hint = did_you_mean(name, metrics) or f" It has {', '.join(sorted(metrics))}."
                raise UserError(f"simulator.args.{key}: AlpaSim gave no metric {name}.{hint}")
            if not math.isfinite(metrics[name]):
                raise rollout.failure(f"its metric {name} is {metrics[name]}")
            return metrics[name]

        terms = [w * metric(name, "reward") for name, w in settings.reward.items() if w]
        failures = [metric(name, "failures") != 0 for name in settings.failures]
        if settings.min_progress is not None:
            failures.append(metric("progress", "min_progress") < settings.min_progress)
        return Step(sum(terms), success=not any(failures), ended=True)

    def _end(self) -> None:
        if rollout := self._driver.rollout:
            rollout.end()
            self._driver.rollout = None

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._end()
            raise
