"""Run the application from a command: start it, say where it is, and take it down again."""

import errno
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
from ray import serve

from cosmos_ray import extras
from cosmos_ray.cluster.placement import can_grow, choose_device
from cosmos_ray.cluster.session import ray_session
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.processes import environment
from cosmos_ray.progress import Console, Progress
from cosmos_ray.serving.app import application, autoscaling_of, has_page, posts_for, wants_page
from cosmos_ray.serving.bench import Post
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.gate import TOKEN_VARIABLE, is_loopback, token_digest
from cosmos_ray.serving.settings import AppSettings

APP_NAME = "cosmos-ray"
_FOR_AN_EMBEDDED_RAY = {
    # A robot's pictures then pass neither the object store nor freshly mapped memory.
    "RAY_max_direct_call_object_size": str(2**22),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # its controller warns of Ray's own code
}
_ROUTES = {
    "generate": "POST {http}/generate, or /jobs",
    "chat": "POST {http}/v1/chat/completions",
    "policy": "{ws}/policies/{name}, or POST {http}/predict",
    "reward": "POST {http}/rewards/{name}",
}


def check_address(host: str) -> None:
    if not token_digest() and not is_loopback(host):
        raise UserError(
            f"--host {host} is not loopback, so the server needs a token. Run "
            f"`export {TOKEN_VARIABLE}=$(openssl rand -hex 32)` first."
        )


def addresses(app: AppSettings, models: list[Served], host: str, port: int) -> list[str]:
    place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    urls = {"http": f"http://{place}", "ws": f"ws://{place}"}
    lines = [
        f"{model.name}: {_ROUTES[endpoint].format(name=model.name, **urls)}"
        for model in models
        for endpoint in model.endpoints
    ]
    if wants_page(app, models):
        lines.append(f"web page: {urls['http']}/ui/")
    elif has_page(models) and app.ui is None:
        lines.append(extras.missing("ui", "The web page"))
    return lines


def run(
    app: AppSettings,
    models: list[Served],
    address: tuple[str, int],
    cluster: ClusterSettings,
    console: Console,
) -> None:
    """Until SIGINT or SIGTERM."""
    _require_free(*address)
    with ExitStack() as stack:
        with console:
            console.say(f"starting {', '.join(model.name for model in models)}")
            unset = {k: v for k, v in _FOR_AN_EMBEDDED_RAY.items() if k not in os.environ}
            stack.enter_context(environment(unset))
            stack.enter_context(ray_session(cluster, console))
            stack.enter_context(serving(app, models, address, console))
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        console.say("\n".join(["ready", *addresses(app, models, *address)]))
        while not stop.wait(0.5):
            pass


@contextmanager
def serving(
    app: AppSettings, models: list[Served], address: tuple[str, int], progress: Progress
) -> Iterator[None]:
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    device = choose_device(ClusterSettings(device=app.device), progress, "--device cuda")
    _require_room(posts := posts_for(models, app, device))
    progress.doing("starting Ray Serve")
    http = {"host": address[0], "port": address[1]}
    # A replica that fails says why itself. Serve's controller would add three stack traces.
    quiet = {"log_level": "CRITICAL", "enable_access_log": False}
    serve.start("HeadOnly", http, logging_config=None if can_grow() else quiet)
    if APP_NAME in serve.status().applications:
        raise UserError(f"This cluster serves {APP_NAME} already. Stop that one first.")
    try:
        progress.doing(f"loading {', '.join(model.name for model in models)}")
        try:
            serve.run(application(app, models, posts), name=APP_NAME)
        except RuntimeError as error:
            raise _why_not(error) from None
        yield
    finally:
        if can_grow():  # an embedded Ray ends with this process
            serve.delete(APP_NAME)


def _why_not(error: RuntimeError) -> Exception:
    status = serve.status().applications.get(APP_NAME)
    said = [each.message for each in status.deployments.values()] if status else []
    text = "\n".join([str(error), *filter(None, said)])
    if reasons := re.findall(r"errors\.UserError: (.*)", text):
        return UserError(reasons[-1])
    return RunError(f"The server did not start: {text}")


def _require_room(posts: list[Post]) -> None:
    have = ray.cluster_resources()
    for kind, flag in {"GPU": "--gpus", "CPU": "--cpus"}.items():
        need = sum(
            (post.gpus if kind == "GPU" else post.served.entry.cpus)
            * post.layout.ranks
            * max(autoscaling_of(post.served, post.endpoint).min_replicas, 1)
            for post in posts
        )
        if need > have.get(kind, 0) + 1e-6 and not can_grow():
            raise UserError(
                f"The models' replicas ask for {need:g} {kind}, and this machine has "
                f"{have.get(kind, 0):g}. Lower {flag}, --min-replicas or the ranks of a replica."
            )


def _require_free(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        remedy = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        raise UserError(
            f"Cannot listen on {host}:{port}: {(error.strerror or '').partition(' (')[0]}. "
            f"Choose another {remedy}."
        ) from None
