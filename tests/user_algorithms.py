"""Algorithms as a user would write them."""

import threading
from dataclasses import replace

from cosmos_ray.algorithms.grpo import GRPO
from cosmos_ray.algorithms.policy_loss import LogprobProbe


class Meeting(GRPO):
    """It gets on only if each update runs beside the next step's `collect`."""

    def __init__(self, recipe):
        super().__init__(recipe)
        self._both = threading.Barrier(2, timeout=20)

    def collect(self, roles, rows, step):
        collected = super().collect(roles, rows, step)
        if step > 1:
            self._both.wait()
        return collected

    def update(self, roles, batch, step):
        metrics = super().update(roles, batch, step)
        if step < self.rl.max_steps:
            self._both.wait()
        return metrics


class Crossing(GRPO):
    """Each half calls the other's roles."""

    def collect(self, roles, rows, step):
        batch, metrics = super().collect(roles, rows, step)
        batch, _ = roles.trainer().infer(batch, LogprobProbe("own"))
        own = sum(float(fields["own"].sum()) for fields in batch.fetch(batch.rows).values())
        return batch, metrics | {"train/own": own}

    def update(self, roles, batch, step):
        _, scores = roles.reward().score(batch, step)
        return super().update(roles, batch, step) | {"train/again": scores["reward_mean"]}


class Hoarding(GRPO):
    def collect(self, roles, rows, step):
        batch, metrics = super().collect(roles, rows, step)
        return batch.with_rows(replace(row, version=0) for row in batch.rows), metrics


class WithoutEngines(GRPO):
    def roles(self):
        return {"trainer": super().roles()["trainer"]}
