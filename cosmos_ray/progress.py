"""What a run says to the person watching it."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Protocol, Self

MAX_SILENCE_S = 20.0


def first_and_more(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)


class Progress(Protocol):
    def say(self, text: str) -> None:
        """Show `text` now."""

    def doing(self, activity: str) -> None:
        """Name the current activity, to be shown if it takes long."""


class Console:
    """Prints to standard output, or `errors`, and inside `with` breaks every long silence."""

    def __init__(self, max_silence_s: float = MAX_SILENCE_S, errors: bool = False) -> None:
        self._max_silence_s, self._errors = max_silence_s, errors
        self._activity = "starting"
        self._began = self._spoke = time.monotonic()
        self._closed = threading.Event()

    def say(self, text: str) -> None:
        self._spoke = time.monotonic()
        stream = sys.stderr if self._errors else sys.stdout
        encoding = stream.encoding or "utf-8"
        try:
            stream.write(text.encode(encoding, "replace").decode(encoding) + "\n")
            stream.flush()
        except OSError:  # Ctrl-C ended the `tee` too, or the terminal hung up: the run must save
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())

    def doing(self, activity: str) -> None:
        self._activity, self._began = activity, time.monotonic()

    def __enter__(self) -> Self:
        threading.Thread(target=self._break_silences, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def _break_silences(self) -> None:
        while not self._closed.wait(self._max_silence_s / 10):
            now = time.monotonic()
            if now - self._spoke >= self._max_silence_s:
                self.say(f"  ... {self._activity} ({now - self._began:.0f} s)")
