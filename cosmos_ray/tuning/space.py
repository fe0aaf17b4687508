"""A search space, from overrides in Hydra's sweep grammar. A value is the text of an override."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, QuotedString, RangeSweep
from hydra.errors import HydraException
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from cosmos_ray.errors import UserError

FORMS = "a,b,c or range(START,STOP,STEP) or interval(LOW,HIGH) or tag(log,interval(LOW,HIGH))"
_CALL = re.compile(r"\s*(choice|range|interval|tag|int|float|sort|shuffle|glob)\s*\(")
Values = dict[str, str]  # by key


@dataclass(frozen=True)
class Choices:
    written: str
    options: tuple[str, ...]

    @property
    def distribution(self) -> Any:
        return CategoricalDistribution(self.options)

    def text(self, drawn: str) -> str:
        return drawn

    def drawn(self, text: str) -> str | None:
        return text if text in self.options else None

    def probes(self) -> Sequence[str]:
        return self.options


@dataclass(frozen=True)
class Numbers:
    written: str
    distribution: Any

    def text(self, drawn: float) -> str:
        """Short enough to read, and what the trial really uses."""
        if isinstance(self.distribution, IntDistribution):
            return str(round(drawn))
        low, high = self.distribution.low, self.distribution.high
        width = (high - low) / max(abs(low), abs(high))
        digits = 12 if self.distribution.step else 3 + max(int(-math.log10(width)), 0)
        return repr(min(max(float(f"{drawn:.{digits}g}"), low), high))

    def drawn(self, text: str) -> float | None:
        """None for a value that is not one of these."""
        try:
            number = float(text)
        except ValueError:
            return None
        low, high, step = self.distribution.low, self.distribution.high, self.distribution.step
        on_grid = not step or abs(math.remainder((number - low) / step, 1)) < 1e-9
        return number if low <= number <= high and on_grid else None

    def probes(self) -> Sequence[str]:
        """Both ends, and a value between them, which a key of whole numbers may refuse."""
        low, high, step = self.distribution.low, self.distribution.high, self.distribution.step
        inner = [low + step] if step else [low + (high - low) / n for n in (math.e, math.pi)]
        return [self.text(each) for each in (low, *inner, high)]


Dimension = Choices | Numbers


def split(overrides: Sequence[str]) -> tuple[list[str], dict[str, Dimension]]:
    """The fixed overrides and the space. Of a key in both, the baseline has the fixed value."""
    fixed, space = [], {}
    for override in overrides:
        key, _, text = override.partition("=")
        key = key.strip().lstrip("+")
        try:
            dimension = _dimension(text)
        except (ValueError, OverflowError) as error:
            raise UserError(f"{override}: {error}.") from None
        if dimension is None:
            fixed.append(override)
        elif key in space:
            raise UserError(f"{key} is searched twice. Keep one.")
        else:
            space[key] = dimension
    if not space:
        raise UserError(f"There is nothing to search. Add 'KEY=VALUES', with {FORMS}.")
    return fixed, space


def as_overrides(values: Values) -> list[str]:
    return [f"{key}={text}" for key, text in values.items()]


def _dimension(text: str) -> Dimension | None:
    try:
        sweep = OverridesParser.create().parse_override(f"key={text}").value()
    except HydraException as error:
        if _CALL.match(text):
            raise ValueError(f"{' '.join(str(error).split())}. Write {FORMS}") from None
        return None  # `train` takes more kinds of text than Hydra does
    if not isinstance(sweep, ChoiceSweep | RangeSweep | IntervalSweep):
        if _CALL.match(text):
            raise ValueError(f"write {FORMS}")
        return None
    log = "log" in sweep.tags
    if sweep.tags - {"log"} or (log and isinstance(sweep, ChoiceSweep)):
        raise ValueError("the only tag is log, for an interval or a range")
    if isinstance(sweep, ChoiceSweep):
        return Choices(text, tuple(dict.fromkeys(map(_text_of, sweep.list))))
    ends: Any = sweep
    if isinstance(sweep, IntervalSweep):
        low, high, step = ends.start, ends.end, 1 if isinstance(ends.start, int) else None
    elif ends.step <= 0:
        raise ValueError("the step must be above 0")
    else:  # as in Python, the range ends before its stop
        low, step = ends.start, ends.step
        high = low + step * (math.ceil(round((ends.stop - low) / step, 9)) - 1)
    if not -math.inf < low < high < math.inf:
        raise ValueError("it must have at least two values, all finite, from the lower end up")
    whole = isinstance(low, int) and isinstance(step, int)
    if log and (low <= 0 or step != (1 if whole else None)):
        raise ValueError("log needs values above 0, and takes no step")
    if whole:
        return Numbers(text, IntDistribution(low, high, log=log, step=step))
    high = float(f"{high:.12g}") if step else high
    return Numbers(text, FloatDistribution(low, high, log=log, step=step))


def _text_of(option: Any) -> str:
    if isinstance(option, str):
        return option
    return json.dumps(option, ensure_ascii=False, default=_unquoted)


def _unquoted(quoted: QuotedString) -> str:
    return quoted.text
