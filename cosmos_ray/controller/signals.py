"""Signals that ask a run to save and end."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_on_signals(shared: threading.Event | None = None) -> Iterator[threading.Event]:
    """The first signal asks the loop to save and end; a second Ctrl-C interrupts."""
    stop = shared or threading.Event()
    first_at = 0.0

    def handle(number: int, _: object) -> None:
        nonlocal first_at
        # `make` and `timeout` pass on a signal that the process group has received already.
        if stop.is_set() and number == signal.SIGINT and time.monotonic() - first_at > 1:
            raise KeyboardInterrupt
        first_at = first_at or time.monotonic()
        stop.set()

    main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, handle) for number in numbers if main_thread}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
