"""The failures that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in a recipe, file or request. The message names the cause and the remedy."""


class RunError(Exception):
    """A run that cannot go on: a failed save, an error in a worker, too many restarts."""


class Fault(RunError):
    """A process or a node died or got stuck. Unlike an error, it need not happen again."""

    def __init__(self, message: str, role: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.role, self.ranks = role, tuple(ranks)


@contextmanager
def blamed_on(part: str) -> Iterator[None]:
    """Says in which part of the input a mistake is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{part}: {error}") from error


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known name is close."""
    close = difflib.get_close_matches(wrong, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
