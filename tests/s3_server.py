"""SeaweedFS as a real S3 server, which can be cut off and brought back."""

import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cosmos_ray.storage import files_in, locate
from cosmos_ray.storage.copies import copy_out
from cosmos_ray.storage.s3_client import client
from tests.services import free_ports, program, running, wait_for

BUCKET = "s3://bucket"
SECRET = "canary-of-the-secret-key"
_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


class S3Server(ExitStack):
    def __init__(self, folder, host="127.0.0.1", inside=()):
        """`inside` is a command's prefix, such as one that enters a network namespace."""
        super().__init__()
        self._log, self._inside = folder / "s3.log", inside
        (folder / "s3").mkdir(parents=True)
        ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{host}:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "NO_PROXY": host,
        }
        self._command = [
            *(program("weed"), "server", f"-dir={folder}/s3", f"-ip={host}", f"-ip.bind={host}"),
            *("-s3", "-s3.port.iceberg=0", "-master.telemetry=false", "-volume.max=100"),
            *("-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=100MiB"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]

    def start(self):
        variables, url = os.environ | self.variables, self.variables["AWS_ENDPOINT_URL"]
        command = [*self._inside, *self._command]
        server = self.enter_context(
            running(command, self._log, env=variables, cwd=self._log.parent)
        )
        host, port = url.removeprefix("http://").split(":")

        def answers():
            assert server.poll() is None, self._log.read_text()[-3000:]
            probe = [*self._inside, "bash", "-c", f"exec 3<>/dev/tcp/{host}/{port}"]
            return subprocess.run(probe, capture_output=True).returncode == 0

        wait_for(answers, "S3")
        return self

    def run(self, code):
        """Python with this module's names, where the server can be reached."""
        prelude = "from pathlib import Path; from tests.s3_server import *; "
        subprocess.run(
            [*self._inside, sys.executable, "-c", prelude + code],
            env=os.environ | self.variables | {"COSMOS_RAY_STORAGE_TIMEOUT_S": "60"},
            cwd=Path(__file__).parents[1],
            check=True,
        )

    cut = ExitStack.close


@contextmanager
def dropping_proxy(url, after_bytes):
    """Yields its own URL, and an event: it hangs up once, in the middle of an answer."""
    host, port = url.removeprefix("http://").split(":")
    dropped = threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((host, port)) as server:
                other, relayed = {server: self.request, self.request: server}, 0
                while relayed < after_bytes or dropped.is_set():
                    source = select.select(list(other), [], [])[0][0]
                    if not (chunk := source.recv(2**16)):
                        return
                    other[source].sendall(chunk)
                    relayed += len(chunk)
                dropped.set()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}", dropped
        proxy.shutdown()


def make_bucket():
    with client(BUCKET) as s3:
        s3.call_s3("create_bucket", Bucket=locate(BUCKET).key)


def upload(folder, url):
    for name in files_in(folder):
        (locate(url) / name).upload(folder / name)
    return url


def download(url, folder):
    copy_out(locate(str(url)), folder)
    return folder
