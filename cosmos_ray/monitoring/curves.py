"""A run's records as one curve for each metric, and a long curve's outline."""

import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

Point = tuple[float, float]  # step, value
STRETCHES = 150


class Curve:
    def __init__(self) -> None:
        self.steps, self.values = array("d"), array("d")

    def band(self, stretches: int = STRETCHES) -> list[Point]:
        """Out by each stretch's highest point and back by its lowest, so no spike is lost."""
        highs, lows = [], []
        for start, end in self._stretches(stretches):
            values = self.values[start:end].tolist()
            highs.append(start + values.index(max(values)))
            lows.append(start + values.index(min(values)))
        return [(self.steps[i], self.values[i]) for i in (0, *highs, -1, *reversed(lows))]

    def means(self, stretches: int = STRETCHES) -> list[Point]:
        return [
            (mean(self.steps[start:end]), mean(self.values[start:end]))
            for start, end in self._stretches(stretches)
        ]

    def _stretches(self, count: int) -> Iterator[tuple[int, int]]:
        return pairwise(sorted({len(self.values) * i // count for i in range(count + 1)}))


def mean(values: Sequence[float]) -> float:
    if math.isfinite(total := sum(values)):
        return total / len(values)
    return min(max(sum(v / len(values) for v in values), min(values)), max(values))


def read_curves(records: Iterable[dict[str, Any]]) -> dict[str, Curve]:
    """Leaves out whatever is not a finite number."""
    curves: dict[str, Curve] = defaultdict(Curve)
    largest = sys.float_info.max
    for record in records:
        step = record["step"]
        for name, value in record.items():
            if isinstance(value, (float, int)) and abs(value) <= largest:
                curve = curves[name]
                curve.steps.append(step)
                curve.values.append(value)
    return dict(curves)
