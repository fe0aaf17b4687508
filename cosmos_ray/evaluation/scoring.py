"""Score one sample's output folder. Whatever is wrong with it stays that sample's matter."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.evaluation import metrics
from cosmos_ray.evaluation.answers import Marked, mark
from cosmos_ray.evaluation.references import paired_actions, paired_frames
from cosmos_ray.inference.batch.records import ARGUMENTS, RESULT
from cosmos_ray.inference.samples.layers import validated
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.storage import Place

_BARS = {"golden_psnr_min": ("psnr", 1), "golden_mse_max": ("action_mse", -1)}  # 1: more is better


@dataclass
class Score:
    name: str
    mode: str
    status: str  # scored, no_reference, bad_reference, failed, blocked, skipped or unfinished
    message: str = ""
    values: dict[str, float] = field(default_factory=dict)
    marked: Marked | None = None

    def record(self) -> dict[str, Any]:
        """Cosmos-Framework's metrics.json, with more only where there is more to say."""
        record: dict[str, Any] = {"mode": self.mode, "name": self.name, **self.values}
        if self.marked:
            record |= {k: v if v is None else str(v) for k, v in self.marked._asdict().items()}
        why = {"status": self.status, "message": self.message}
        return record if self.status == "scored" else record | why


def score(name: str, folder: Place, sample: Sample | None = None) -> Score:
    """`sample` is as its file has it now, whose references may differ from the recorded ones."""
    result = _object_in(folder / RESULT)
    recorded = result.get("args") or _object_in(folder / ARGUMENTS)
    args = sample.model_dump() if sample else _object(recorded)
    extra, mode = _object(args.get("extra")), "unknown"
    with suppress(UserError):  # a skipped sample's fields are as they were written
        mode = validated({"model_mode": args.get("model_mode")}).model_mode or mode
    label = extra.get("answer") if mode in ("reasoner", "unknown") else None
    mode = mode if label is None else "reasoner"
    each = Score(name, mode, _status(result), str(result.get("message", "")))
    output = result.get("outputs") if each.status == "scored" else None
    content = _object(_object(output[0]).get("content")) if output else {}

    def answer() -> None:  # a sample that failed has said nothing, which is wrong
        if label is not None:
            each.marked = expected, given = mark(str(content.get("reasoner_text", "")), label)
            each.values["accuracy"] = float(given == expected)
            each.values["answered"] = float(given is not None)

    def frames() -> None:
        if pair := paired_frames(sample or validated(args), folder):
            each.values |= {"psnr": metrics.psnr(*pair), "ssim": metrics.ssim(*pair)}
            each.values["frames"] = len(pair[0])

    def actions() -> None:
        if pair := paired_actions(sample or validated(args), content.get("action")):
            channels = _object(result.get("action_space")).get("channels", ())
            each.values |= metrics.action_errors(*pair, channels)

    errors = []
    for measure in [answer] + [frames, actions] * (each.status == "scored" and mode != "reasoner"):
        try:
            measure()
        except UserError as error:
            errors.append(str(error))
    unmet = _judge(each, extra)
    if each.status == "scored" and (errors := errors or unmet):
        each.status, each.message = "bad_reference", " ".join(errors)
    elif each.status == "scored" and not each.values:
        each.status = "no_reference"
    return each


def _judge(each: Score, extra: dict[str, Any]) -> list[str]:
    """Notes which bars it passed, and says which could not be applied. No result passes none."""
    problems = []
    for key, (metric, sign) in _BARS.items():
        if (written := extra.get(key)) is None:
            continue
        bar, value = math.nan, each.values.get(metric)
        with suppress(TypeError, ValueError, OverflowError):
            bar = float(written)  # YAML reads 1e-3 as text
        each.values[f"{metric}_passed"] = value is not None and sign * value >= sign * bar
        if math.isnan(bar):
            problems.append(f"extra.{key}: {written!r:.80} is not a number.")
        elif value is None:
            problems.append(f"extra.{key}: there is no reference to measure {metric} against.")
    return problems


def _status(result: dict[str, Any]) -> str:
    if any(_object(verdict).get("passed") is False for verdict in result.get("guardrails") or ()):
        return "blocked"
    words = {"success": "scored", "error": "failed", "skip": "skipped"}
    return words.get(str(result.get("status")), "unfinished")


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _object_in(file: Place) -> dict[str, Any]:
    """Empty for what an interrupted sample leaves."""
    try:
        return _object(json.loads(file.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
