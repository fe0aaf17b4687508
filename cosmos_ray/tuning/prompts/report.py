"""Score the baseline and the chosen prompt on the test rows, and write what was found."""

import json
import math
import statistics
from collections.abc import Sequence
from typing import Any

from cosmos_ray.evaluation.labelled import label_of
from cosmos_ray.storage import Place, write_atomically
from cosmos_ray.tuning.prompts.examiner import Examiner
from cosmos_ray.tuning.prompts.judge import Verdict
from cosmos_ray.tuning.prompts.rows import Question
from cosmos_ray.tuning.prompts.search import Candidate, Search
from cosmos_ray.tuning.prompts.views import View

PROMPT, REPORT, TEST_REPLIES = "best_prompt.txt", "report.json", "test_replies.jsonl"
NAMES = ("baseline", "best")


def write_report(
    folder: Place, search: Search, examine: Examiner, test: Sequence[Question], about: dict
) -> dict[str, Any]:
    """The choice is made by now, and stands whatever these scores are."""
    write_atomically(folder / PROMPT, search.best.prompt + "\n")  # in case the test fails
    (folder / REPORT).unlink(missing_ok=True)
    pair = dict(zip(NAMES, (search.candidates[0], search.best), strict=True))
    scored: dict[Candidate, list[Verdict]] = {}
    for name, each in pair.items():
        if each not in scored:  # a reward that varies must not set a prompt apart from itself
            scored[each] = examine(each.prompt, each.view, test, f"testing the {name} prompt")
    verdicts = {name: scored[each] for name, each in pair.items()}
    report: dict[str, Any] = {
        name: _described(each)
        | {"test_score": statistics.fmean(verdict.score for verdict in verdicts[name])}
        | {"test_cut_off": sum(verdict.reply.cut_off for verdict in verdicts[name])}
        for name, each in pair.items()
    }
    gains = [new.score - old.score for old, new in zip(*verdicts.values(), strict=True)]
    report["test_difference"] = {
        "mean": statistics.fmean(gains),
        "standard_error": statistics.stdev(gains) / math.sqrt(len(gains)) if gains[1:] else None,
        "rows_better": sum(gain > 0 for gain in gains),
        "rows_worse": sum(gain < 0 for gain in gains),
    }
    report |= {key: getattr(search, key) for key in ("calls", "rounds", "cut_off_proposals")}
    report |= {"candidates": list(map(_described, search.candidates))} | about
    lines = [
        {"row": q.example.origin, "question": q.example.question, "label": label_of(q.example)}
        | {n: {"reply": own[at].reply.text, "score": own[at].score} for n, own in verdicts.items()}
        for at, q in enumerate(test)
    ]
    write_atomically(
        folder / TEST_REPLIES, "".join(json.dumps(x, default=str) + "\n" for x in lines)
    )
    write_atomically(folder / REPORT, json.dumps(report, indent=2) + "\n")
    return report


def summary(report: dict[str, Any]) -> str:
    lines = [f"{'':8}  validation      test"]
    for name in NAMES:
        own = report[name]
        view = View(own["max_frames"], own["max_pixels"])
        scores = f"{own['validation_score']:10.4f}  {own['test_score']:8.4f}"
        lines.append(f"{name:8}  {scores}  {view}".rstrip())
    change = report["test_difference"]
    if report["best"] == report["baseline"]:
        lines.append("Nothing beat the baseline on the validation rows, so it stays.")
    else:
        error = change["standard_error"]
        lines.append(
            f"On the test rows: {change['mean']:+.4f}"
            + ("" if error is None else f", with a standard error of {error:.4f}")
            + f"; {change['rows_better']} rows are better and {change['rows_worse']} worse."
        )
    if cut := sum(report[name]["test_cut_off"] for name in NAMES):
        total = 2 * report["rows"]["test"]
        lines.append(f"warning: {cut} of {total} test replies were cut off at --max-tokens.")
    return "\n".join(lines)


def _described(candidate: Candidate) -> dict[str, Any]:
    score = {"validation_score": candidate.validation_score}
    return {"prompt": candidate.prompt} | candidate.view._asdict() | score
