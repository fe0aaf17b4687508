"""Tell a structured caption from plain words. Needs no torch."""

import json
import re
from typing import Any

DECODER = json.JSONDecoder(strict=False)  # models break lines inside strings
_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)


def as_caption(prompt: str) -> dict[str, Any] | None:
    """The object, if the prompt is one in JSON."""
    fenced = _FENCED.fullmatch(prompt)
    try:
        caption = DECODER.decode(fenced[1] if fenced else prompt)
    except (ValueError, RecursionError):
        return None
    return caption if isinstance(caption, dict) else None
