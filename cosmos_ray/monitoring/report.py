"""report.html: a run on one page that needs no script, server or network."""

import functools
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2

from cosmos_ray.monitoring import chart, wording
from cosmos_ray.monitoring.curves import Curve, mean, read_curves
from cosmos_ray.monitoring.samples import MAX_PICTURES, MAX_SHOWN, Embedder, pick

MAX_OTHERS = 60  # charts after the main ones, and as many constants
MAX_PHASES = 20
MAX_NAME, MAX_TEXT, MAX_RECIPE = 200, 2000, 50_000  # characters

_RESULTS = {  # the weightiest first
    "reward_mean": "reward",
    "success_rate": "success rate",
    "loss_avg": "loss",
    "dpo_accuracy": "pairs ranked rightly",
    "row_accuracy": "exact replies",
}
_MAIN = _RESULTS | {"grad_norm": "gradient norm"}
_STEP_TIME, _THROUGHPUT, _RESTARTS = "timer/e2e_step_s", "perf/tokens_per_s", "cluster/restarts"
_SPEED = {_STEP_TIME: "seconds per step", _THROUGHPUT: "tokens per second"}

Curves = dict[str, Curve]


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    note: str = ""
    before: str = ""


@dataclass(frozen=True)
class Phase:
    name: str
    mean: float
    total: float
    percent: float


def render_report(
    name: str,
    status: str,
    recipe: str,
    records: Iterable[dict[str, Any]],
    samples: Iterable[dict[str, Any]],
    read_grid: Callable[[str], bytes],
) -> str:
    """Reads `records` and `samples` once each, in the order in which they were logged."""
    curves = read_curves(records)
    steps = curves["step"].values if curves else [0.0]
    draw = functools.partial(chart.draw, steps=chart.step_axis(min(steps), max(steps)))
    groups = _grouped(curves)
    main = [draw(title, groups.pop(key)) for key, title in _MAIN.items() if key in groups]
    speed = [draw(title, groups.pop(key)) for key, title in _SPEED.items() if key in groups]
    flat = {key: group for key, group in groups.items() if all(map(_is_flat, group.values()))}
    varying = [key for key in groups if key not in flat]
    page = _template().render(
        name=name,
        status=status,
        recipe=recipe,
        figures=_figures(curves),
        main=main,
        phases=_phases(curves)[:MAX_PHASES],
        speed=speed,
        others=[draw(key, groups[key]) for key in varying[:MAX_OTHERS]],
        constants=list(flat.items())[:MAX_OTHERS],
        left_out=len(varying[MAX_OTHERS:]) + len(list(flat)[MAX_OTHERS:]),
        samples=pick(samples),
        embed=Embedder(read_grid),
    )
    return wording.printable(page)


def _is_phase(name: str) -> bool:
    return name.startswith("timer/") and name.endswith("_s") and name != _STEP_TIME


def _is_flat(curve: Curve) -> bool:
    return all(value == curve.values[0] for value in curve.values)


def _grouped(curves: Curves) -> dict[str, Curves]:
    """The curves of each chart by their split, which is empty for names without one."""
    groups: dict[str, Curves] = {}
    for name in sorted(curves):
        if name not in ("step", "time", _RESTARTS) and not _is_phase(name):
            split, _, key = name.partition("/")
            if split not in ("train", "val") or not key:
                split, key = "", name
            groups.setdefault(key, {})[split] = curves[name]
    return groups


def _figures(curves: Curves) -> list[Figure]:
    if not curves:
        return []
    figures = _results(curves, "val", "Held-out")[:2] or _results(curves, "train", "Training")[:1]
    figures.append(Figure("Steps", f"{curves['step'].values[-1]:,.0f}"))
    if times := curves.get(_STEP_TIME):
        note = f"median; {wording.duration(sum(times.values))} in all"
        median = statistics.median_low(times.values)
        figures.append(Figure("Time per step", wording.duration(median), note))
    if rates := curves.get(_THROUGHPUT):
        median = statistics.median_low(rates.values)
        figures.append(Figure("Tokens per second", wording.number(median), "median"))
    restarts = max(curves[_RESTARTS].values) if _RESTARTS in curves else 0
    return [*figures, Figure("Restarts", wording.number(restarts))]


def _results(curves: Curves, split: str, adjective: str) -> list[Figure]:
    figures = []
    for key, noun in _RESULTS.items():
        if curve := curves.get(f"{split}/{key}"):
            label, last = f"{adjective} {noun}", wording.number(curve.values[-1])
            if len(curve.values) == 1:
                figures.append(Figure(label, last, f"step {curve.steps[0]:,.0f}"))
            else:
                note = f"steps {curve.steps[0]:,.0f} and {curve.steps[-1]:,.0f}"
                figures.append(Figure(label, last, note, wording.number(curve.values[0])))
    return figures


def _phases(curves: Curves) -> list[Phase]:
    timers = {name: curve.values for name, curve in curves.items() if _is_phase(name)}
    totals = {name: sum(values) for name, values in timers.items()}
    whole = sum(totals.values())
    return [
        Phase(
            name.removeprefix("timer/").removesuffix("_s"),
            mean(timers[name]),
            total,
            total / whole * 100 if 0 < total <= whole < float("inf") else 0.0,
        )
        for name, total in sorted(totals.items(), key=lambda item: -item[1])
    ]


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        number=wording.number,
        duration=wording.duration,
        cut=wording.cut,
        points=lambda points: " ".join(f"{x:g},{y:g}" for x, y in points),
    )
    environment.globals.update(
        MAX_NAME=MAX_NAME,
        MAX_TEXT=MAX_TEXT,
        MAX_RECIPE=MAX_RECIPE,
        MAX_SHOWN=MAX_SHOWN,
        MAX_PICTURES=MAX_PICTURES,
        MAX_POINTS=chart.MAX_POINTS,
    )
    source = files("cosmos_ray.monitoring").joinpath("report.html.jinja").read_text("utf-8")
    return environment.from_string(source)
