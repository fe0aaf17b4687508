"""The two failures that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a recipe, file or request. The message names the cause and the remedy."""


class RunError(Exception):
    """A run that cannot go on: a dead actor, a missed deadline, a failed weight sync."""


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known name is close."""
    close = difflib.get_close_matches(wrong, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
