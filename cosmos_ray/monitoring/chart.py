"""Where a chart's lines and ticks go, in percent of its width and height from the top left."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from cosmos_ray.monitoring.curves import STRETCHES, Curve, Point

MAX_POINTS = 2 * STRETCHES  # a longer curve is thinned
MAX_DOTS = 40
Tick = tuple[float, str]  # place, label


@dataclass(frozen=True)
class Axis:
    """In decimals, which neither overflow nor blur a tick's label."""

    low: Decimal
    high: Decimal
    spacing: Decimal

    def place(self, value: float | Decimal) -> float:
        return round(float((Decimal(str(value)) - self.low) / (self.high - self.low) * 100), 2)

    def ticks(self) -> list[Tick]:
        first, last = math.ceil(self.low / self.spacing), math.floor(self.high / self.spacing)
        values = [i * self.spacing for i in range(first, last + 1)]
        plain = Decimal("1e-4") <= self.spacing < 1_000_000
        return [
            (self.place(v), format(v.normalize(), ",f" if plain or not v else "e")) for v in values
        ]


def _spacing(span: Decimal) -> Decimal:
    """1, 2 or 5 times a power of ten, for at most five intervals."""
    power = Decimal(1).scaleb((span / 5).adjusted())
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= span)


def value_axis(lowest: float, highest: float) -> Axis:
    low, high = Decimal(str(lowest)), Decimal(str(highest))
    size = max(abs(low), abs(high))
    if high - low <= size / 10_000:  # flat, or so nearly that its ticks would be rounding noise
        low, high = (low - size / 10, high + size / 10) if size else (low, Decimal(1))
    spacing = _spacing(high - low)
    return Axis(math.floor(low / spacing) * spacing, math.ceil(high / spacing) * spacing, spacing)


def step_axis(first: float, last: float) -> Axis:
    low, high = Decimal(int(first)), Decimal(int(last))
    if low <= 1:
        low = Decimal(0)
    high = max(high, low + 1)
    return Axis(low, high, max(_spacing(high - low), Decimal(1)))


@dataclass(frozen=True)
class Line:
    label: str
    last: float
    points: list[Point]
    band: list[Point]  # only of a thinned curve, whose points are means
    dots: list[tuple[Point, Point]]  # place; step and value


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def draw(title: str, curves: Mapping[str, Curve], steps: Axis) -> Chart:
    outlines = {
        label: c.band() if len(c.values) > MAX_POINTS else [*zip(c.steps, c.values, strict=True)]
        for label, c in curves.items()
    }
    shown = [value for outline in outlines.values() for _, value in outline]
    values = value_axis(min(shown), max(shown))

    def placed(points: list[Point]) -> list[Point]:
        return [(steps.place(x), round(100 - values.place(y), 2)) for x, y in points]

    lines = []
    for label, outline in outlines.items():
        curve, points = curves[label], placed(outline)
        if len(curve.values) > MAX_POINTS:
            lines.append(Line(label, curve.values[-1], placed(curve.means()), points, []))
        else:
            dots = [*zip(points, outline, strict=True)] if len(points) <= MAX_DOTS else []
            lines.append(Line(label, curve.values[-1], points, [], dots))
    y_ticks = [(round(100 - place, 2), label) for place, label in values.ticks()]
    x_ticks = steps.ticks()
    if steps.spacing >= 1000:  # in full they would touch
        x_ticks = [(place, re.sub(",000$", "k", label)) for place, label in x_ticks]
    return Chart(title, lines, x_ticks, y_ticks)
