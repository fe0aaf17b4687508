"""Simulators as a user would write them. Each notes what it does in a file, for any process."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from cosmos_ray.protocols.simulator import Step


class Counter:
    """Adds up its commands, and succeeds at 3 + start. `faults` strike in a start's second step."""

    cameras, sensors, fps = ("observation/image",), ("observation/state",), 5

    def __init__(self, log, faults=None, once=True, limit=None):
        self.log, self.faults, self.once, self.limit = Path(log), faults or {}, once, limit

    def note(self, words):
        with self.log.open("a") as file:
            file.write(f"{words} {self.case.task} {self.case.start}\n")

    def reset(self, case):
        self.case, self.total, self.steps = case, 0.0, 0
        self.note("reset")

    def observe(self, keys, side):
        view = {"prompt": f"count {self.case.task}", "observation/state": np.array([self.total])}
        if "observation/image" in keys:
            self.note("render")
            view["observation/image"] = np.full((side, side, 3), 20 * self.steps % 256, np.uint8)
        return view

    def step(self, command):
        self.steps += 1
        if self.steps == 2 and (fault := self.faults.get(str(self.case.start))):
            self.strike(fault)
        self.total += float(command[0])
        success = self.total >= 3 + self.case.start
        return Step(float(success), success, self.total < -5, self.steps == self.limit)

    def demonstrate(self):
        return np.ones(1)

    def strike(self, fault):
        if self.once and f"strike {self.case.task} {self.case.start}\n" in self.log.read_text():
            return
        self.note("strike")
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            time.sleep(600)
        elif fault == "nan":
            self.total = float("nan")
        else:
            raise OSError("the physics broke")


class Isolated(Counter):
    """Needs a package that only its own environment has, and no torch."""

    def __init__(self, log):
        import sys

        import only_over_there

        super().__init__(log)
        self.fps = only_over_there.FPS + 100 * ("torch" in sys.modules)


def noted(log, kind):
    lines = [line.split() for line in Path(log).read_text().splitlines()]
    return [(int(task), int(start)) for word, task, start in lines if word == kind]
