"""Read a reasoner's answer in the form that its label has: a letter, yes or no, a number, text."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from cosmos_ray.errors import UserError
from cosmos_ray.rewards.builtin import NUMBER, expected_number, last_boxed

Answer = str | Decimal
_ANNOUNCED = re.compile(r"\banswer(?: is\b:?|\s*:)|####", re.IGNORECASE)
_OPENING_LETTER = re.compile(r"[(\[]?([A-Za-z])(?:[)\].:,](?!\w)|[ \t]*(?:\n|$))")
_LABEL_LETTER = re.compile(r"\(?([A-Za-z])[).]?|\(?([A-Z])[).:]\s.+", re.DOTALL)
# "A ball falls" and "I think" name no choice.
_LONE_LETTER = re.compile(r"(?<![\w'-])(?![AI] (?!is\b|or\b|and\b)[a-z])[A-Z](?![\w'-])")
_YES_OR_NO = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}


class Marked(NamedTuple):
    label: Answer
    prediction: Answer | None  # None if the reply gives no answer of that form


def mark(reply: str, label: Any) -> Marked:
    """Of a list of accepted labels, the one that the reply gives, or else the first."""
    labels, reply = label if isinstance(label, list) and label else [label], _final(reply)
    marks = [Marked(expected, read(reply)) for expected, read in map(_form_of, labels)]
    return next((each for each in marks if each.label == each.prediction), marks[0])


def _form_of(label: Any) -> tuple[Answer, Callable[[str], Answer | None]]:
    text = _final(str(label)) if isinstance(label, str | int | float) else ""
    if not (words := _words(text)):
        raise UserError(
            f"extra.answer: {label!r:.80} is no label. Give text, a number, or a list of them."
        )
    if words in _YES_OR_NO:
        return _YES_OR_NO[words], _yes_or_no
    if letter := _LABEL_LETTER.fullmatch(text):
        return (letter[1] or letter[2]).upper(), _letter
    try:
        return expected_number(text), _number
    except ValueError:
        return words, _words


def _final(text: str) -> str:
    text = text.rpartition("</think>")[2].partition("<think>")[0]  # a cut-off thought is no answer
    text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    text = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", last_boxed(text) or text)
    return _ANNOUNCED.split(text.replace("**", "").replace("\u2212", "-"))[-1].strip()


def _words(text: str) -> str | None:
    return " ".join(text.casefold().split()).rstrip(".!").strip("\"'`").rstrip(".!") or None


def _number(text: str) -> Decimal | None:
    found = re.search(rf"(?<![\w.]){NUMBER}(?:[eE][+-]?\d{{1,3}})?", re.sub("[$€£]", "", text))
    return Decimal(found[0].replace(",", "")) if found else None


def _letter(text: str) -> str | None:
    opening = _OPENING_LETTER.match(text)
    return opening[1].upper() if opening else _only(set(_LONE_LETTER.findall(text)))


def _yes_or_no(text: str) -> str | None:
    said = [_YES_OR_NO.get(word) for word in re.findall(r"\w+", text.casefold())]
    return said[0] if said and said[0] else _only(set(filter(None, said)))


def _only(found: set[str]) -> str | None:
    return found.pop() if len(found) == 1 else None
