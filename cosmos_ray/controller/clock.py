"""Where a step's time goes."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from cosmos_ray.protocols.batch import Metrics


class Clock(threading.local):
    """Seconds by phase since the last reading. Each thread has its own."""

    def __init__(self) -> None:
        self._seconds: Metrics = defaultdict(float)

    @contextmanager
    def time(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[f"timer/{phase}_s"] += time.perf_counter() - began

    def add(self, reading: Metrics) -> None:
        for name, seconds in reading.items():
            self._seconds[name] += seconds

    def read(self) -> Metrics:
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds
