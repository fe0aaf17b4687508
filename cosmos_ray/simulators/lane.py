"""One simulator, and the episode that it is playing."""

import math
from collections import defaultdict, deque
from typing import Any

import numpy as np

from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.plugins import describe_failure, load_object
from cosmos_ray.protocols.batch import Fields
from cosmos_ray.protocols.episodes import Offer, Order, Report, Staging
from cosmos_ray.protocols.simulator import Step, View

SCRIPTED_STEPS = 8  # in one turn


class Lane:
    def __init__(self, staging: Staging) -> None:
        self._staging, kind = staging, load_object(staging.factory, "simulator")
        try:
            self._simulator: Any = kind(**staging.args)
            told = [getattr(self._simulator, name, ()) for name in ("cameras", "sensors")]
            if any(isinstance(keys, str) for keys in told):
                raise TypeError("`cameras` and `sensors` must be tuples of keys, not one text")
            self.offer = Offer(tuple(told[0]), tuple(told[1]), self._simulator.fps)
        except (TypeError, AttributeError) as error:
            raise UserError(f"Cannot start {staging.factory}: {describe_failure(error)}") from None
        offer, sight = self.offer, staging.sight
        self._cameras = offer.cameras if sight.cameras is None else sight.cameras
        self._sensors = offer.sensors if sight.sensors is None else sight.sensors
        every = (*offer.cameras, *offer.sensors)
        self._recorded = every if staging.recorded is None else staging.recorded
        self._past: deque[View] = deque(maxlen=max(sight.history - 1, 0))
        self._order: Order | None = None

    def begin(self, order: Order) -> tuple[Report, Fields]:
        self._simulator.reset(order.case)
        self._order, self._steps, self._seen = order, 0, dict[str, Any]()
        self._film: list[np.ndarray] = []
        self._record: dict[str, list[Any]] = defaultdict(list)
        self._past.clear()
        view = self._look()
        self._prompt = view["prompt"]
        return Report(), {"view": view}

    def advance(self, commands: np.ndarray | None) -> tuple[Report, Fields]:
        """Until the commands or the episode end."""
        if (order := self._order) is None:
            raise RuntimeError("its actor was replaced")
        moves: Any = [None] * SCRIPTED_STEPS if commands is None else commands
        if commands is not None and getattr(self._simulator, "takes_chunks", False):
            moves = [commands]
        reward = 0.0
        for command in moves:
            reward += float((step := self._step(command)).reward)
            ended = bool(step.ended or (step.success and not step.truncated))
            if over := ended or step.truncated or self._steps >= self._staging.max_steps:
                break
        if not math.isfinite(reward):
            raise ArithmeticError("its reward is not finite")
        if not over:
            return Report(reward, self._steps), {"view": self._look()}
        fields: Fields = {"view": self._look(order.looks_last and not ended)}
        fields["film"] = np.stack(self._film) if self._film else None
        fields["record"] = {key: np.stack(rows) for key, rows in self._record.items()}
        self._order = None
        last = Report(reward, self._steps, True, bool(step.success), not ended, self._prompt)
        return last, fields

    def close(self) -> None:
        getattr(self._simulator, "close", lambda: None)()

    def _step(self, command: np.ndarray | None) -> Step:
        if command is None:
            if not hasattr(self._simulator, "demonstrate"):
                raise UserError("--scripted: this simulator has no `demonstrate`.")
            command = self._simulator.demonstrate()
        if self._past.maxlen:
            self._past.append(self._observe(self._sensors))
        before = {key: self._observe(self._recorded)[key] for key in self._recorded}
        step = self._simulator.step(np.array(command))
        if not isinstance(step, Step):
            raise UserError(
                f"The simulator's `step` must return a {Step.__module__}.Step. Name a Gymnasium "
                "environment as gym:FILE.py:CLASS."
            )
        self._steps, self._seen = self._steps + 1, {}
        if before:
            before |= {"action": np.asarray(command, np.float32).ravel()}
            before |= {"reward": np.float32(step.reward), "success": np.bool_(step.success)}
            for key, value in before.items():
                self._record[key].append(value)
        return step

    def _look(self, wanted: bool = True) -> View:
        """A film takes a frame whenever the policy looks, and at the end."""
        keys = (*self._cameras, *self._sensors) if wanted else ()
        filmed = self.offer.cameras[:1] if self._order and self._order.filmed else ()
        seen = self._observe((*keys, *filmed, "prompt"))
        self._film += [seen[camera] for camera in filmed]
        view = {key: seen[key] for key in ("prompt", *keys)}
        for key in self._sensors if wanted and self._past else ():
            view[key] = np.stack([np.atleast_1d(each[key]) for each in (*self._past, seen)])
        return view

    def _observe(self, keys: tuple[str, ...]) -> View:
        """Nothing is rendered twice in one state."""
        if new := [key for key in dict.fromkeys(keys) if key not in self._seen]:
            view = self._simulator.observe({*new} - {"prompt"}, self._staging.sight.side)
            self._seen["prompt"] = str(view.get("prompt", ""))
            for key in (key for key in new if key != "prompt"):
                if key not in view:
                    known = [*self.offer.cameras, *self.offer.sensors]
                    raise UserError(
                        f"The simulator has no {key}.{did_you_mean(key, known)} It gives "
                        f"{', '.join(known)}: set the policy's camera_keys and state_keys."
                    )
                self._seen[key] = value = np.array(view[key])  # it may use its buffers again
                if key in self.offer.cameras and (value.dtype, value.shape[2:]) != (np.uint8, (3,)):
                    raise UserError(
                        f"The simulator's {key} must be uint8 [height, width, 3]. It is "
                        f"{value.dtype} {list(value.shape)}."
                    )
                if value.dtype.kind == "f" and not np.isfinite(value).all():
                    raise ArithmeticError(f"its {key} is not finite")
        return self._seen
