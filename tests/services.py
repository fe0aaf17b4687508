"""Real servers for the tests, on addresses of this machine. `make tools` installs them."""

import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from cosmos_ray.processes import kill_descendants


def program(name):
    """Its path. Without it the test is skipped, except in CI."""
    places = [str(Path(sys.prefix, "tools", "bin")), os.environ.get("PATH", "")]
    if found := shutil.which(name, path=os.pathsep.join(places)):
        return found
    give_up = pytest.fail if os.environ.get("COSMOS_RAY_TEST_ALL") else pytest.skip
    return give_up(f"needs {name}: run `make tools`, or install it")


def without_a_network():
    """The words that run a command in a network namespace of its own."""
    words = ["unshare", "--net"] + ["--map-root-user"] * (os.geteuid() != 0)
    if not shutil.which("unshare") or subprocess.run([*words, "true"]).returncode:
        pytest.skip("needs a network namespace")
    return words


def free_ports(count):
    """Below the range of outgoing connections, which would take them before a server does."""
    ports = []
    for port in random.SystemRandom().sample(range(20_000, 32_000), 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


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
