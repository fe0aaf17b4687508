"""Score an output folder's samples, and write and show the results."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.evaluation.scoring import Score, score
from cosmos_ray.inference.batch.records import ARGUMENTS, RESULT
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.progress import Progress
from cosmos_ray.storage import Place, files_in, write_atomically

METRICS, AGGREGATE = "metrics.json", "metrics_aggregate.json"
_MAX_NUMBER = 10**50  # beyond it, sums of squares overflow

Means = dict[str, dict[str, Any]]  # {metric: {mean, count}}


def samples_in(output: Place) -> list[str]:
    """Those that were begun, by their folders."""
    parts = [name.rpartition("/") for name in files_in(output)]
    if not (names := {folder for folder, _, file in parts if file in (ARGUMENTS, RESULT)} - {""}):
        raise UserError(
            f"--output-dir: no folder in {output} holds a sample's {RESULT}. Name the folder that "
            "`generate` was given, or add -i and --checkpoint-path."
        )
    return sorted(names)


def evaluate(
    output: Place, samples: Mapping[str, Sample | None], progress: Progress
) -> list[Score]:
    scores, by_mode = list[Score](), defaultdict[str, list[Score]](list)
    for name, sample in samples.items():
        progress.doing(f"scoring {name}, {len(scores) + 1} of {len(samples)}")
        scores.append(each := score(name, output / name, sample))
        by_mode[each.mode].append(each)
        if each.status == "bad_reference":
            progress.say(f"{name}: {each.message}")
        with suppress(FileNotFoundError, NotADirectoryError):  # it failed to make its folder
            _write(output / name / METRICS, each.record())
    aggregate = {mode: means_of(by_mode[mode]) for mode in sorted(by_mode)}
    _write(output / AGGREGATE, aggregate)
    for mode, means in aggregate.items():
        progress.say("\n".join(["", *_table(mode, by_mode[mode], means)]))
    progress.say(f"\nwrote {output / AGGREGATE}")
    return scores


def means_of(scores: Sequence[Score]) -> Means:
    values = defaultdict[str, list[float]](list)
    for each in scores:
        for metric, value in each.values.items():
            values[metric].append(value)
    values["scored"] = [each.status == "scored" for each in scores]
    means: Means = {k: {"mean": statistics.fmean(v), "count": len(v)} for k, v in values.items()}
    pairs = [
        [float(side) for side in each.marked if side is not None]
        for each in scores
        if each.marked
        and all(isinstance(side, Decimal) and side.copy_abs() < _MAX_NUMBER for side in each.marked)
    ]
    labels, predictions = ([pair[side] for pair in pairs] for side in (0, 1))
    if len(set(labels)) > 1 and len(set(predictions)) > 1:
        with suppress(statistics.StatisticsError):  # their spread underflows
            correlation = statistics.correlation(labels, predictions)
            means["pearson_correlation"] = {"mean": correlation, "count": len(pairs)}
    return means


def _table(mode: str, scores: Sequence[Score], means: Means) -> Iterator[str]:
    counts = Counter(each.status.replace("_", " ") for each in scores)
    others = [f", {count} {status}" for status, count in counts.items() if status != "scored"]
    yield f"{mode}: {counts['scored']} of {len(scores)} scored{''.join(sorted(others))}"
    for metric, entry in means.items():
        mean, count = entry["mean"], entry["count"]
        if metric.endswith("_passed"):
            missed = [each.name for each in scores if each.values.get(metric) is False]
            named = f"; FAIL: {', '.join(missed[:3])}{', ...' * (len(missed) > 3)}" * bool(missed)
            yield f"  {metric:<20}{count - len(missed):>10}  of {count}{named}"
        elif metric != "scored":
            yield f"  {metric:<20}{mean:>10.4g}  over {count}"


def _write(file: Place, value: Any) -> None:
    write_atomically(file, json.dumps(value, indent=2, sort_keys=True, allow_nan=False) + "\n")
