"""Real servers for the tests, on addresses of this machine. `make tools` installs them."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from cosmos_ray.processes import kill_descendants


def program(name):
    """Its path. Without it the test is skipped, except in CI."""
    places = [str(Path(sys.prefix, "tools", "bin")), os.environ.get("PATH", "")]
    if found := shutil.which(name, path=os.pathsep.join(places)):
        return found
    give_up = pytest.fail if os.environ.get("COSMOS_RAY_TEST_ALL") else pytest.skip
    return give_up(f"needs {name}: run `make tools`")


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def wait_for(condition, what, seconds=240, pause=0.1):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(pause)
    return value


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def kill_tree(process):
    kill_descendants(process.pid)
    process.kill()
    process.wait()


@contextmanager
def running(command, log, **options):
    """A process that writes to the file `log`, and ends with all that it started."""
    with Path(log).open("a") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **options
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process)
