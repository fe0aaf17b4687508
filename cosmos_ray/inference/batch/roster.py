"""What each replica is at, and what its death means for the samples that it held."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

from cosmos_ray.errors import RunError
from cosmos_ray.inference.batch.records import Record
from cosmos_ray.inference.jobs import Failure, Job, Outcome
from cosmos_ray.progress import Progress

MAX_DEATHS = 3  # of replicas that hold one sample, or of replicas running that load the model


class Roster:
    def __init__(self, batches: Sequence[list[Job]], progress: Progress) -> None:
        self._batches, self._progress = batches, progress
        self.left = {job.label: job for batch in batches for job in batch}
        self.heard_at = time.monotonic()
        self.activities: dict[str, str] = {}  # of the replicas that are busy
        self._held: dict[str, list[str]] = {}  # of those that have loaded the model
        self._deaths, self._failed_loads = Counter[str](), 0

    def waiting(self) -> list[list[Job]]:
        """A sample that a replica died with goes alone, so that the guilty one is found."""
        left = [[job for job in batch if job.label in self.left] for batch in self._batches]
        calm = [[job for job in batch if job.label not in self._deaths] for batch in left]
        return [*filter(None, calm), *([self.left[k]] for k in self._deaths if k in self.left)]

    def doing(self, replica: str, activity: str | None) -> None:
        self.heard_at = time.monotonic()
        self.activities.pop(replica, None)
        if activity:
            self.activities[replica] = activity
        self._progress.doing("; ".join(list(self.activities.values())[-3:]) or "waiting for Ray")

    def holds(self, replica: str, labels: list[str]) -> None:
        self._held[replica], self._failed_loads = labels, 0

    def settles(self, outcome: Outcome) -> bool:
        return self.left.pop(outcome.label, None) is not None

    def died(self, replica: str, cause: str) -> Iterator[Outcome]:
        if (activity := self.activities.get(replica)) is None:
            return
        self.doing(replica, None)
        self._progress.say(f"warning: a replica died ({activity}): {cause}")
        self._failed_loads += replica not in self._held
        if self._failed_loads >= MAX_DEATHS:
            raise RunError(f"{MAX_DEATHS} replicas died before they had loaded the model: {cause}")
        for label in (label for label in self._held.pop(replica, ()) if label in self.left):
            self._deaths[label] += 1
            if self._deaths[label] >= MAX_DEATHS:
                message = f"{MAX_DEATHS} replicas died at this sample. Of the last, {cause}"
                with closing(Record(self.left.pop(label))) as record:
                    yield record.fail(Failure(message, by_user=False))
