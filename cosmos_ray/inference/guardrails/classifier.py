"""The user's own classifier: a function of `text` or `frames`, or a class that checks either."""

import importlib.util
import inspect
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.inference.guardrails.base import Check, Finding
from cosmos_ray.inference.guardrails.settings import CLASSIFIER_FLAG
from cosmos_ray.plugins import anchor, failing_as, load_object
from cosmos_ray.storage import checksum


def require(reference: str) -> None:
    """Imports it, but builds nothing."""
    _judges(load_object(reference, CLASSIFIER_FLAG), reference)


def identity(reference: str) -> list[str]:
    """Its name, and the contents of the files that name and define it, wherever they lie."""
    defining = inspect.getmodule(load_object(reference, CLASSIFIER_FLAG))
    source, _, name = anchor(reference).rpartition(":" if ":" in reference else ".")
    spec = None if source.endswith(".py") else importlib.util.find_spec(source)
    files = [spec.origin if spec else source, getattr(defining, "__file__", None)]
    return [name, *(checksum(Path(file)) for file in files if file and Path(file).is_file())]


def load(reference: str) -> Check:
    classifier = load_object(reference, CLASSIFIER_FLAG)
    if inspect.isclass(classifier):
        with failing_as(f"{CLASSIFIER_FLAG}: building {reference} failed"):
            classifier = classifier()
    on_text, on_frames = _judges(classifier, reference)
    return Check(
        "classifier",
        (lambda text: _finding(on_text(text), reference)) if on_text else None,
        # A copy, so that normalizing in place does not spoil the video.
        (lambda frames: _finding(on_frames(frames.copy()), reference)) if on_frames else None,
        classifier if hasattr(classifier, "to") else None,
    )


def _judges(classifier: Any, reference: str) -> list[Callable[[Any], Any] | None]:
    """Of text, and of frames."""
    judges = [getattr(classifier, name, None) for name in ("check_text", "check_frames")]
    if inspect.isfunction(classifier):
        parameters = inspect.signature(classifier).parameters.values()
        required = [each.name for each in parameters if each.default is each.empty]
        judges = [classifier if required == [name] else None for name in ("text", "frames")]
    if not any(map(callable, judges)):
        raise UserError(
            f"{CLASSIFIER_FLAG}: {reference} must be a function whose one argument is named text "
            "or frames, or a class with check_text(text), check_frames(frames) or both."
        )
    return judges


def _finding(answer: Any, reference: str) -> Finding:
    is_pair = isinstance(answer, tuple) and len(answer) == 2
    passed, reason = answer if is_pair else (answer, "")
    if getattr(passed, "shape", None) == ():  # what comparing an array's or a tensor's score gives
        passed = passed.item()
    if not isinstance(passed, bool) or not isinstance(reason, str):
        raise UserError(
            f"{CLASSIFIER_FLAG}: {reference} returned {reprlib.repr(answer)}. Return True to "
            'allow and False to block, or a pair such as (False, "the reason").'
        )
    return passed, reason
