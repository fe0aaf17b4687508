"""Reward functions run in a child process: only a process can be stopped in the middle of anything.

There they also own the main thread, so libraries that time out by signals work.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import Fault, UserError
from cosmos_ray.processes import kill_descendants
from cosmos_ray.rewards.function import RewardFunction
from cosmos_ray.rewards.scorer import Candidates, Score, origin_of

IMPORT_TIMEOUT_S = 600.0
_PR_SET_PDEATHSIG = 1


class RewardProcess:
    def __init__(self, terms: Sequence[RewardTerm], settings: RewardSettings) -> None:
        self.terms, self._settings = terms, settings
        self._start()

    def score(self, groups: Sequence[Candidates]) -> list[list[Score]] | None:
        """By term, then by completion. None when time ran out; a new process then stands ready."""
        try:
            return self._ask(groups, self._settings.timeout_s, f"scoring {origin_of(groups)}")
        except TimeoutError:
            self.close()
            self._start()
            return None

    def close(self) -> None:
        if self._child.poll() is None:
            kill_descendants(self._child.pid)
        self._child.kill()
        self._child.wait()
        self._pipe.close()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        try:
            setup = (self.terms, self._settings)
            self.batch_size: int = self._ask(setup, IMPORT_TIMEOUT_S, "loading")
        except TimeoutError:
            self.close()
            raise UserError(
                f"rl.reward: importing and loading took over {IMPORT_TIMEOUT_S:g} s. If that was "
                "a download, fetch the files before the run."
            ) from None
        except UserError:
            self.close()
            raise

    def _ask(self, request: Any, timeout_s: float, activity: str) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(timeout_s):
                raise TimeoutError
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            status = self._child.wait()
            # A kill comes from outside, and is not the function's own doing.
            kind = Fault if status == -signal.SIGKILL else UserError
            raise kind(
                f"rl.reward: its process ended with status {status} while {activity}."
            ) from None
        if isinstance(reply, UserError):
            raise reply
        return reply


def _serve(pipe: Connection) -> None:
    functions: list[RewardFunction] = []
    while True:
        request = pipe.recv()
        try:
            if functions:
                pipe.send([function(*request) for function in functions])
            else:
                functions = _load(*request)
                pipe.send(min(function.batch_size for function in functions))
        except UserError as error:
            pipe.send(UserError(str(error)))


def _load(terms: Sequence[RewardTerm], settings: RewardSettings) -> list[RewardFunction]:
    functions = [RewardFunction(term) for term in terms]
    for function in functions:
        function.load(settings)
    return functions


if __name__ == "__main__":
    if sys.platform == "linux":  # an endless function would never notice the closed pipe
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit()
