"""Numbers and users' texts as a report shows them."""

import re

_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1000:.3g} ms" if 0 < seconds < 0.1 else f"{seconds:.3g} s"


def cut(text: object, limit: int) -> str:
    """Keeps both ends: a completion's answer comes last."""
    whole, half = str(text), limit // 2
    if len(whole) <= limit:
        return whole
    return f"{whole[:half]} [… {len(whole) - 2 * half:,} characters left out …] {whole[-half:]}"


def printable(text: str) -> str:
    """UTF-8 cannot hold a lone surrogate, nor HTML a control character."""
    return _UNPRINTABLE.sub("\ufffd", text)
