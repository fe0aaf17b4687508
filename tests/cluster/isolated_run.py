"""Run inside a new network namespace: train, and report every address that was used or tried."""

import contextlib
import fcntl
import json
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def unroutable_attempts():
    """The namespace has only loopback, so the kernel counts here any attempt to leave it."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


with socket.socket() as probe:
    with contextlib.suppress(OSError):
        probe.connect(("127.0.0.1", 9))  # loopback is still down: shows that the counter counts
    fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
control = unroutable_attempts()

training = subprocess.Popen([sys.executable, "-m", "cosmos_ray", "train", *sys.argv[1:]])
listening = set()
while training.poll() is None:
    listening |= {s.laddr for s in psutil.net_connections("tcp") if s.status == psutil.CONN_LISTEN}
    time.sleep(0.25)
report = {"status": training.returncode, "control": control, "listening": sorted(listening)}
print(json.dumps(report | {"attempts": unroutable_attempts() - control}))
