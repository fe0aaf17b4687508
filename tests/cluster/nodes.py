"""Ray nodes as users start them, by `ray start`, and jobs as they submit them, by `ray job`."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.services import free_ports, running, wait_for

RAY = ["-m", "ray.scripts.scripts"]
_OWN_PORTS = ("dashboard-agent-listen-port", "metrics-export-port")


class Cluster(ExitStack):
    """A head on loopback, or at `host` behind the command prefix `inside`."""

    def __init__(self, variables=(), python=sys.executable, host="127.0.0.1", inside=()):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(prefix="ray"))  # short: it will hold sockets
        self.callback(shutil.rmtree, self.root, ignore_errors=True)
        self.python, self.inside, self._host = python, inside, host
        self._port, self._dashboard_port, self._client_port = free_ports(3)
        self.address, self.url = f"{host}:{self._port}", f"http://127.0.0.1:{self._dashboard_port}"
        self.token = secrets.token_hex(16)
        ours = ("RAY_", "GLOO_", "NCCL_", "VLLM_", "PYTHONPATH", "XDG_CACHE")
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        self.variables |= dict(variables) | {
            "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(host != "127.0.0.1")),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_GRAFANA_HOST": "DISABLED",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_metrics_report_interval_ms": "1000",
            "HOME": str(self._home(self.root / "client")),
        }

    def start_head(self, name="head", cpus=4, private=False):
        options = ["--head", f"--port={self._port}", "--dashboard-host=127.0.0.1"]
        options += [f"--dashboard-port={self._dashboard_port}", "--disable-usage-stats"]
        options += [f"--ray-client-server-port={self._client_port}"]
        return self._start(name, options, self._host, self.inside, cpus, private)

    def start_worker(self, name, host, inside, cpus):
        return self._start(name, [f"--address={self.address}"], host, inside, cpus, private=True)

    def _start(self, name, options, host, inside, cpus, private):
        """A `private` node has its own name, and its own folder in the place of `root`."""
        own, log = self._home(self.root / name), self.root / f"{name}.log"
        seen = self.root if private else own
        (own / "tmp").mkdir()
        script = 'mount --bind "$0" "$1" && hostname "node$$" && shift && exec "$@"'
        hiding = ["unshare", "--mount", "--uts", "sh", "-c", script]
        command = [*inside, *([*hiding, own, self.root] if private else [])]
        command += [self.python, *RAY, "start", "--block", f"--node-ip-address={host}", *options]
        command += [f"--num-cpus={cpus}", f"--temp-dir={seen}/{name[0]}"]
        command += [f"--{o}={p}" for o, p in zip(_OWN_PORTS, free_ports(2), strict=True)]
        command += ["--object-store-memory=500000000"]
        variables = self.variables | {"HOME": str(seen), "TMPDIR": f"{seen}/tmp"}
        node = self.enter_context(
            running(command, log, env=variables | {"PYTHONUNBUFFERED": "1"}, cwd="/")
        )
        wait_for(lambda: "runtime started" in log.read_text() or node.poll() is not None, name)
        assert node.poll() is None, log.read_text()
        return node

    def run(self, *arguments, **options):
        """Python, on the head's machine."""
        return subprocess.run(
            list(map(str, [*self.inside, self.python, *arguments])),
            env=self.variables,
            text=True,
            capture_output=True,
            timeout=300,
            **{"cwd": self.root} | options,
        )

    def job(self, verb, *arguments):
        done = self.run(*RAY, "job", verb, f"--address={self.url}", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def background(self, *arguments, name=None, cwd=None):
        name = name or secrets.token_hex(4)
        log, variables = self.root / f"{name}.log", self.variables | {"PYTHONUNBUFFERED": "1"}
        command = [*self.inside, self.python, *arguments]
        with running(command, log, env=variables, cwd=cwd or self.root) as process:
            yield Job(name, process, log)

    def submit(self, folder, *arguments, verb="train", **runtime_env):
        name = f"job-{secrets.token_hex(4)}"
        runtime_env["env_vars"] = {"RAY_JOB_STOP_WAIT_TIME_S": "600"}
        command = [*RAY, "job", "submit", f"--address={self.url}"]
        command += [f"--submission-id={name}", "--working-dir", "."]
        command += ["--runtime-env-json", json.dumps(runtime_env)]
        command += ["--", "python", "-m", "cosmos_ray", verb, *arguments]
        return self.background(*command, name=name, cwd=folder)

    @staticmethod
    def _home(folder):
        folder.mkdir()
        # Without this file, a head asks the cloud metadata service where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        return folder


class Job:
    """A command under way, such as `ray job submit`, which follows its job's log."""

    def __init__(self, name, process, log):
        self.name, self.process, self._log = name, process, log

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition, seconds=400):
        met = (lambda: condition in self.log) if isinstance(condition, str) else condition
        wait_for(lambda: met() or self.process.poll() is not None, condition, seconds)
        assert met(), self.log

    def ends(self, how):
        self.process.wait(600)
        assert f"Job '{self.name}' {how}" in self.log, self.log
        return self.log
