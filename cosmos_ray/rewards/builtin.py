"""The rewards that a recipe can name. Each scores one sample, as a user's own may."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from cosmos_ray.rewards.countdown import countdown
from cosmos_ray.rewards.pixels import PIXELS

# A minus after a digit or bracket subtracts; commas must separate thousands.
NUMBER = r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_MARKED = re.compile(rf"####[\s*]*(?P<sign>-(?=\$))?\$?\s?(?P<number>(?>{NUMBER}))(?!/\d)")
# A sign, currency or unit may stand around an answer; `(7)`, `7-` and `#DIV/0!` are not guessed at.
_ANSWER = re.compile(
    rf"\+?(?P<sign>-(?=[$€£]))?[$€£]?\s?(?P<number>{NUMBER}(?:[eE][+-]?\d+)?)"
    r"(?:\s?[%€]|\s[^\W\d]+)?\.?"
)
_THINK_THEN_ANSWER = r"\A\s*<think>.*?</think>\s*<answer>.*?</answer>\s*\Z"


def gsm8k(completion: str, reference: Any) -> float:
    """The number after the first `####` is the answer."""
    expected, marked = expected_number(reference), _MARKED.search(completion)
    return float(marked is not None and _signed(marked) == expected)


def last_number(completion: str, reference: Any) -> float:
    """The last number in the completion is the answer."""
    expected, numbers = expected_number(reference), re.findall(NUMBER, completion)
    return float(bool(numbers) and _value(numbers[-1]) == expected)


def math(completion: str, reference: Any) -> float:
    """The last `\\boxed{}`, or else the last number, equals the answer as mathematics."""
    expected = _expected_latex(reference)
    numbers = re.findall(rf"{NUMBER}(?:/\d+)?", completion)
    if not (answer := last_boxed(completion) or "".join(numbers[-1:])):
        return 0.0
    from math_verify import LatexExtractionConfig, parse, verify

    # Only the LaTeX grammar: the library's other parser evaluates its input as Python.
    sides = [
        parse(f"$\\boxed{{{side}}}$", [LatexExtractionConfig()]) for side in (expected, answer)
    ]
    return float(verify(*sides))


def exact_match(completion: str, reference: Any, ignore_case: bool = False) -> float:
    """The completion is the answer, or one of a list of them, apart from white space."""

    def plain(text: Any) -> str:
        words = " ".join(str(text).split())
        return words.casefold() if ignore_case else words

    accepted = reference if isinstance(reference, list) else [reference]
    return float(plain(completion) in map(plain, accepted))


def matches_format(completion: str, pattern: str = _THINK_THEN_ANSWER) -> float:
    """The regular expression is found in the completion; `.` also matches a line break."""
    return float(re.search(pattern, completion, re.DOTALL) is not None)


def overlong(completion: str, completion_ids: list[int], max_tokens: int, buffer: int) -> float:
    """DAPO's length penalty: from 0 to -1 over the last `buffer` of `max_tokens`."""
    return -min(max(len(completion_ids) - (max_tokens - buffer), 0) / buffer, 1.0)


BUILTIN: dict[str, Callable[..., float]] = {
    "gsm8k": gsm8k,
    "last_number": last_number,
    "math": math,
    "countdown": countdown,
    "exact_match": exact_match,
    "format": matches_format,
    "overlong": overlong,
    **PIXELS,
}


def expected_number(reference: Any) -> Decimal:
    if isinstance(reference, int | float):
        return Decimal(str(reference))
    found = _ANSWER.fullmatch(str(reference).rpartition("####")[2].replace("\u2212", "-").strip())
    if found is None:
        raise ValueError(
            f"the answer {str(reference)[-60:]!r} must be one number (such as 1,234.5), or end "
            "in `#### NUMBER`"
        )
    return _signed(found)


def _expected_latex(reference: Any) -> str:
    if isinstance(reference, float):
        return f"{Decimal(str(reference)):f}"  # LaTeX would read 1e-05 with Euler's number
    if boxed := last_boxed(str(reference)):
        return boxed
    latex = str(reference).rpartition("####")[2].strip().strip("$")
    if re.search(r"[A-Za-z]{3,}\s+[A-Za-z]{2,}\b", re.sub(r"\\text\w*\{.*?\}|\\\w+", "0", latex)):
        raise ValueError(f"the answer {latex[-60:]!r} is prose: give it alone, or in \\boxed{{}}")
    return latex


def _signed(found: re.Match[str]) -> Decimal:
    return _value(found["number"]) * (-1 if found["sign"] else 1)


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:end]
    return None
