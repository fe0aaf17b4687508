"""Checkpoints as the loop sees them: begun at a step's end, committed once every role is done."""

import contextlib
import time
from collections.abc import Callable

from cosmos_ray.checkpoint.store import CheckpointStore, Manifest
from cosmos_ray.controller.callbacks import Callbacks
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.plan import Plan
from cosmos_ray.controller.robot import policy_files
from cosmos_ray.controller.roles import TrainerRole
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.protocols.batch import Metrics
from cosmos_ray.storage import Place, write_atomically

RESCUE_TIMEOUT_S = 120.0


class Saver:
    def __init__(
        self,
        plan: Plan,
        learners: list[TrainerRole],
        callbacks: Callbacks,
        link: Link,
        keep_records: Callable[[], None],
    ) -> None:
        assert plan.lease is not None
        self._callbacks, self._link, self._keep_records = callbacks, link, keep_records
        self._lease, self._assets = plan.lease, policy_files(plan.recipe)
        self.store = CheckpointStore(plan.folder)
        self._learners, self._settings, self._progress = learners, plan.recipe.rl, link.progress
        self._pending: tuple[Place, Manifest, Metrics] | None = None
        self.store.update_pointers()  # a run may have died between a manifest and its pointer
        latest, best = self.store.latest(), self.store.best()
        self.last_step = latest.manifest.step if latest else 0
        self._best_score = (
            best.manifest.score if best and best.manifest.yardstick == plan.yardstick else None
        )

    def is_due(self, step: int, score: float | None) -> bool:
        every = self._settings.save_every
        return bool(every and step % every == 0) or (
            self._settings.keep_best and self._beats(score)
        )

    def begin(self, manifest: Manifest, metrics: Metrics) -> None:
        self.commit(wait=True)
        self._progress.doing(f"copying the state of step {manifest.step}")
        self._lease.require()
        folder = self.store.begin(manifest.step)
        for learner in self._learners:
            learner.on_all("save", folder / learner.name)
        for name, text in self._assets.items():  # an export copies these to its root
            write_atomically(folder / "trainer/assets" / name, text)
        self._pending, self.last_step = (folder, manifest, dict(metrics)), manifest.step
        if self._beats(manifest.score):
            self._best_score = manifest.score

    def commit(self, wait: bool) -> None:
        if self._pending is None:
            return
        folder, manifest, metrics = self._pending
        self._progress.doing(f"writing {folder}")
        checksums: dict[str, str] = {}
        for learner in self._learners:
            if (written := learner.saved(wait)) is None:
                return
            checksums |= {f"{learner.name}/{name}": value for name, value in written.items()}
        self._pending = None
        self._keep_records()  # a resumed run will not log these steps again
        self._lease.require()
        checkpoint = self.store.commit(folder, manifest, checksums)
        self.store.prune(self._settings.keep_model_last, self._settings.keep_best)
        self._progress.say(f"saved {folder}")
        self._link.saved(checkpoint, metrics)
        self._callbacks.call("on_save", manifest.step, metrics, folder)

    def rescue(self) -> None:
        """The run has failed; keep the save under way if its trainers can still finish it."""
        deadline = time.monotonic() + RESCUE_TIMEOUT_S
        with contextlib.suppress(RunError, UserError, OSError):
            while self._pending and time.monotonic() < deadline:
                self.commit(wait=False)
                time.sleep(0.1)

    def _beats(self, score: float | None) -> bool:
        return score is not None and (self._best_score is None or score > self._best_score)
