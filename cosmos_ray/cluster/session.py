"""Connect to a Ray cluster, or start one that keeps to this machine."""

import functools
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.processes import environment, kill_descendants
from cosmos_ray.progress import Progress

EMBEDDED_LABEL = "cosmos-ray/embedded"
_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}
_PROJECT_ROOT = str(Path(__file__).resolve().parents[2])


@contextmanager
def ray_session(settings: ClusterSettings, progress: Progress) -> Iterator[None]:
    """Use the caller's connection, else `cluster.address` or RAY_ADDRESS, else an embedded Ray."""
    with coming_session(settings, progress) as connect:
        connect()
        yield


@contextmanager
def coming_session(settings: ClusterSettings, progress: Progress) -> Iterator[Callable[[], None]]:
    """The same in two steps: an embedded Ray starts at once, while the caller does other work."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield lambda: None
        return
    given = settings.address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        head = given == "local" and stack.enter_context(_embedded_head(settings, progress))

        def connect() -> None:
            address = head() if head else given
            env_vars = {"HOME": str(Path.home())} if head else {}  # actors keep the user's caches
            progress.doing(f"connecting to Ray at {address}")
            import ray

            try:
                ray.init(address=address, runtime_env={"env_vars": env_vars}, logging_level="ERROR")
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise UserError(f"cluster.address: cannot connect to {address}: {error}") from error
            stack.callback(ray.shutdown)

        yield connect


@contextmanager
def _embedded_head(settings: ClusterSettings, progress: Progress) -> Iterator[Callable[[], str]]:
    """Gives what waits for its address."""
    # Without this file in its HOME, Ray's head asks the cloud metadata service where it runs.
    home = Path(tempfile.mkdtemp(prefix="cosmos-ray-"))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    log, dashboard = home / "head.log", settings.dashboard
    with environment(_ON_LOOPBACK | _token(home)), _loopback_only(), log.open("w") as errors:
        search_path = [_PROJECT_ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
        head = subprocess.Popen(
            [sys.executable, "-P", "-m", "cosmos_ray.cluster.head", str(dashboard), str(home)],
            env=os.environ
            | {
                "HOME": str(home),
                "PYTHONUSERBASE": site.getuserbase(),
                "PYTHONPATH": os.pathsep.join(search_path),
                "RAY_enable_worker_prestart": "0",
                "RAY_prestart_worker_first_driver": "0",
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            # A signal to the whole process group must not reach the actors before they save.
            start_new_session=True,
        )
        assert head.stdin and head.stdout
        replies, reasons, reply = head.stdout, log.open(), list[str]()

        def address() -> str:
            progress.doing("starting Ray")
            reply.extend(replies.readline().split())
            if not reply:
                raise RunError(f"Ray did not start:\n{reasons.read()[-2000:]}")
            if dashboard:
                token = os.environ.get("RAY_AUTH_TOKEN_PATH", "$RAY_AUTH_TOKEN")
                progress.say(f"Ray dashboard: http://{reply[1]} (its token is in {token})")
            return reply[0]

        try:
            yield address
        finally:
            reasons.close()
            if not reply:  # it may be in the middle of its start, and is not waited for
                _end_at_once(head)
            head.stdin.close()
            head.wait()
            head.stdout.close()
            shutil.rmtree(home, ignore_errors=True)


def _end_at_once(head: "subprocess.Popen[str]") -> None:
    head.send_signal(signal.SIGSTOP)  # so that it starts nothing more
    kill_descendants(head.pid)
    head.kill()


def ray_token() -> str:
    """From where Ray itself looks for it. Empty if there is none."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or _usual_token_file())
    return (
        os.environ.get("RAY_AUTH_TOKEN") or (path.read_text() if path.is_file() else "")
    ).strip()


def _usual_token_file() -> Path:
    return Path.home() / ".ray" / "auth_token"


def _token(home: Path) -> dict[str, str]:
    """Keep token authentication on, with the user's token if there is one."""
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return {}
    if not (path := _usual_token_file()).is_file():
        path = home / "auth_token"
        path.write_text(_process_secret())
    return {"RAY_AUTH_TOKEN_PATH": str(path)}


@functools.cache
def _process_secret() -> str:
    return secrets.token_hex(32)  # Ray reads its token once in each process


@contextmanager
def _loopback_only() -> Iterator[None]:
    """Ray reads the loopback switch on import, which the calling program may have done already."""
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
