"""A search's results, for the terminal and as CSV."""

import csv
import io
import shlex

from cosmos_ray.storage import Place
from cosmos_ray.tuning.ledger import Ledger, Trial
from cosmos_ray.tuning.space import as_overrides

TRIALS, BEST = "trials.csv", "best.yaml"


def as_csv(ledger: Ledger) -> str:
    rows = [
        [t.number, t.state, t.step, t.score, *_values(t, ledger), t.cause] for t in ledger.ranked()
    ]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([_titles(ledger), *rows])
    return text.getvalue()


def as_lines(ledger: Ledger) -> list[str]:
    rows = [[*_titles(ledger)[:-1], ""]]
    for trial in ledger.ranked():
        score = "-" if trial.score is None else f"{trial.score:.5g}"
        note = f"{'baseline ' * (not trial.number)}{brief(trial.cause)}"
        rows.append([str(trial.number), trial.state, str(trial.step), score])
        rows[-1] += [*_values(trial, ledger), note]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def verdict(ledger: Ledger, best: Trial, folder: Place) -> list[str]:
    baseline, reached = ledger.trials[0], f"{ledger.metric} {best.score:.5g}"
    if best is baseline:
        first = f"No trial beat the recipe's own values, with {reached}."
    else:
        theirs = f"has {baseline.score:.5g}" if baseline.state == "finished" else "did not finish"
        values = shlex.join(as_overrides(best.values))
        first = (
            f"Trial {best.number} is the best, with {reached}; the baseline {theirs}.\n  {values}"
        )
    return [first, f"its run:    {folder / best.label}", f"its recipe: {folder / BEST}"]


def standing(trial: Trial, ledger: Ledger, step: int) -> str:
    return f"step {step:4d}  {ledger.metric} {trial.scores[step]:.5g}"


def brief(cause: str) -> str:
    """A worker's traceback says who failed in its first line, and why in its last."""
    lines = [line.strip() for line in cause.splitlines() if line.strip()] or [""]
    who = lines[0].partition(" failed: ")[0] + ": " if " failed: " in lines[0] else ""
    text = who + lines[-1] if len(lines) > 1 else lines[0]
    return "".join(c for c in text if c.isprintable())[:300]


def _titles(ledger: Ledger) -> list[str]:
    return ["trial", "state", "step", ledger.metric, *ledger.space, "cause"]


def _values(trial: Trial, ledger: Ledger) -> list[str]:
    return [trial.values[key] for key in ledger.space]
