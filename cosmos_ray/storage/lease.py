"""One writer for a folder, on any storage, with no lock that can outlive its holder.

The holder is named in the highest-numbered file of `.lock/`, and keeps rewriting it. Whoever sees
that file stand still takes over by creating the next number, which only one can do. No two
machines' clocks are compared.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.storage import Place, names_in, write_atomically
from cosmos_ray.storage.s3 import S3Path

RENEW_S, EXPIRY_S = 3.0, 30.0


@dataclass
class Lease:
    folder: Place
    token: str
    lost: bool = False  # as of its last renewal

    def is_held(self) -> bool:
        """As this node sees the folder now."""
        return _holder(self.folder)[1].get("token") == self.token

    def require(self) -> None:
        if self.lost or not self.is_held():
            raise RunError(f"This run has lost its lock on {self.folder}, and writes no more.")


@contextlib.contextmanager
def lease(
    folder: Place, waiting: Callable[[str], None], key: str = "job.output_dir"
) -> Iterator[Lease]:
    held, ended = Lease(folder, uuid.uuid4().hex), threading.Event()
    mine = {"token": held.token, "host": socket.gethostname(), "pid": os.getpid()}
    mine |= {"machine": _machine(), "started": _start_of(os.getpid())}
    file = _acquire(held, json.dumps(mine), waiting, key)

    def renew() -> None:
        while not ended.wait(RENEW_S) and not held.lost:
            with contextlib.suppress(OSError, UserError):  # the run's own writes report these
                held.lost = not held.is_held()
                if not held.lost:
                    write_atomically(file, json.dumps(mine | {"renewed": time.time()}))

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield held
    finally:
        ended.set()
        renewing.join()
        with contextlib.suppress(OSError, UserError):  # then it expires
            if held.is_held():
                file.unlink()


def _acquire(held: Lease, text: str, waiting: Callable[[str], None], key: str) -> Place:
    folder, locks = held.folder, held.folder / ".lock"
    locks.mkdir(parents=True, exist_ok=True)
    while True:
        number, holder = _holder(folder)
        if number and _is_alive(folder, number, holder, waiting):
            who = f" (process {holder['pid']} on {holder['host']})" if "pid" in holder else ""
            raise UserError(
                f"{key}: another run is using {folder}{who}. Stop it, or choose another folder."
            )
        with contextlib.suppress(FileExistsError):
            _create(locks / str(number + 1), text)
        if held.is_held():
            for old in _numbers(folder)[:-1]:
                (locks / str(old)).unlink(missing_ok=True)
            return locks / str(number + 1)


def _is_alive(
    folder: Place, number: int, holder: dict[str, Any], waiting: Callable[[str], None]
) -> bool:
    nearby = _machine() and holder.get("machine") == _machine()
    if nearby and _start_of(holder["pid"]) != holder["started"]:
        return False
    waiting(f"{folder} is locked. Waiting up to {EXPIRY_S:g} s to see whether that run is alive.")
    deadline = time.monotonic() + EXPIRY_S
    while time.monotonic() < deadline:
        time.sleep(RENEW_S / 3)
        if (now := _holder(folder)) != (number, holder):
            return now[0] > 0
    return False


def _numbers(folder: Place) -> list[int]:
    return sorted(int(name) for name in names_in(folder / ".lock") if name.isdecimal())


def _holder(folder: Place) -> tuple[int, dict[str, Any]]:
    if not (numbers := _numbers(folder)):
        return 0, {}
    try:
        return numbers[-1], dict(json.loads((folder / ".lock" / str(numbers[-1])).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # just released, or just being created
        return numbers[-1], {}


def _create(path: Place, text: str) -> None:
    if isinstance(path, S3Path):
        path.write_bytes(text.encode(), exclusive=True)
    else:
        with path.open("x") as file:
            file.write(text)


def _machine() -> str:
    """The same only for processes that can look each other up by id."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _start_of(pid: int) -> int | None:
    """In ticks since boot, which tells a process from a later one with its id."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return round((process.create_time() - psutil.boot_time()) * 100)
    return None
