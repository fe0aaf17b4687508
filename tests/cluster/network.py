"""Hosts of their own, as network namespaces, which need root."""

import secrets
import subprocess
from contextlib import ExitStack

from tests.services import program

HEAD = "10.77.0.1"


class Network(ExitStack):
    """Hosts on a bridge that leads nowhere else."""

    def __init__(self):
        super().__init__()
        self._names = []

    def add_host(self):
        """Returns its address, and the prefix that runs a command on it."""
        name, number = f"cosmos-ray-{secrets.token_hex(4)}", len(self._names) + 1
        self._ip(f"netns add {name}")
        self.callback(self._ip, f"netns delete {name}")
        self._names.append(name)
        hub = self._names[0]
        if number == 1:
            self._ip(f"-n {hub} link add net type bridge")
        else:
            self._ip(f"-n {hub} link add to{number} type veth peer name net netns {name}")
            self._ip(f"-n {hub} link set to{number} master net up")
        self._ip(f"-n {name} address add 10.77.0.{number}/24 dev net")
        if number == 1:  # or the bridge would change its address with its ports
            self._ip(f"-n {hub} link set net address 02:00:00:00:00:01")
        for link in ("lo", "net"):
            self._ip(f"-n {name} link set {link} up")
        return f"10.77.0.{number}", [program("ip"), "netns", "exec", name]

    def unplug(self, address):
        self._ip(f"-n {self._names[0]} link set to{address.rpartition('.')[2]} down")

    def _ip(self, arguments):
        subprocess.run([program("ip"), *arguments.split()], check=True)
