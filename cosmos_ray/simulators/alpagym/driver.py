"""The server that AlpaSim's runtime calls. It serves the one rollout that it asked for."""

import contextlib
import socket
import threading
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import grpc

from cosmos_ray.errors import UserError
from cosmos_ray.simulators.alpagym import wire
from cosmos_ray.simulators.alpagym.rollout import Rollout
from cosmos_ray.simulators.alpagym.settings import Settings

_CALLS_AT_ONCE = 256  # a tick's pictures come together


class Driver:
    def __init__(self, settings: Settings) -> None:
        self.rollout: Rollout | None = None
        methods = {
            name: grpc.unary_unary_rpc_method_handler(
                partial(self._serve, name), request.FromString, reply.SerializeToString
            )
            for name, (request, reply) in wire.DRIVER_METHODS.items()
        }
        self._server = grpc.server(
            _Daemons(),
            [grpc.method_handlers_generic_handler(wire.DRIVER, methods)],
            options=[
                ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
                ("grpc.so_reuseport", 0),  # or two drivers would share a port, and its calls
            ],
            maximum_concurrent_rpcs=_CALLS_AT_ONCE,
        )
        host = _facing(settings.runtime) if settings.host == "auto" else settings.host
        port = self._listen(_bracketed(host), settings.ports)
        self.address = _bracketed(settings.advertise or host), port
        self._server.start()

    def close(self) -> None:
        self._server.stop(None).wait()

    def _listen(self, host: str, ports: range) -> int:
        for port in ports:
            with contextlib.suppress(RuntimeError):
                return self._server.add_insecure_port(f"{host}:{port}")
        raise UserError(
            f"simulator.args.host: cannot listen on {host}, ports {ports[0]} to {ports[-1]}. Name "
            "an address of this node, and a free port for each simulator."
        )

    def _serve(self, method: str, request: Any, context: Any) -> Any:
        if method == "get_version":
            return wire.messages.Version(version_id="cosmos_ray", git_hash="unknown")
        if (rollout := self.rollout) is None or request.session_uuid != rollout.session:
            return context.abort(grpc.StatusCode.NOT_FOUND, "This driver has no such session.")
        try:
            return rollout.handle(method, request)
        except ValueError as error:
            return context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


class _Daemons(Executor):
    """Python waits for a pool's threads at its exit, and so for a `drive` that nobody answers."""

    def submit(self, work: Any, /, *args: Any, **more: Any) -> Future[Any]:
        future: Future[Any] = Future()
        run = partial(work, *args, **more)
        threading.Thread(target=lambda: future.set_result(run()), daemon=True).start()
        return future


def _facing(runtime: str) -> str:
    """This node's address on the way to the runtime. Connecting a UDP socket sends nothing."""
    host, _, port = runtime.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
        with socket.socket(*found[0][:3]) as probe:
            probe.connect(found[0][4])
            return probe.getsockname()[0]
    except OSError as error:
        raise UserError(f"simulator.args.runtime: there is no way to {host}: {error}.") from None


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
