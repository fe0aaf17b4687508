"""What every request passes first: who may ask, how much, and how a failure is told."""

import base64
import codecs
import hashlib
import hmac
import ipaddress
import os
import re
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import from_json
from ray.exceptions import TaskCancelledError
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cosmos_ray.config.extent import check_extent
from cosmos_ray.errors import UserError
from cosmos_ray.serving.limits import too_large
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.models.base import log
from cosmos_ray.serving.settings import Limits

TOKEN_VARIABLE, SHORTEST_TOKEN = "COSMOS_RAY_TOKEN", 16
MAX_VALUES, MAX_DEPTH = 4_000_000, 32  # of a JSON body
LIBERO_PATHS = ("/", "/predict", "/predict_batch")
_OPEN_PATHS = ("/healthz",)


def token_digest() -> str | None:
    """Only this is handed to Serve, which shows its deployments' arguments."""
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        return None
    if len(token) < SHORTEST_TOKEN or not re.fullmatch("[!-~]+", token):
        raise UserError(
            f"{TOKEN_VARIABLE} must have {SHORTEST_TOKEN} or more visible ASCII characters. Make "
            "one with `openssl rand -hex 32`."
        )
    return hashlib.sha256(token.encode()).hexdigest()


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def error_body(refusal: Refusal, path: str) -> dict[str, Any]:
    """As the clients of that path expect it."""
    if path.startswith("/v1/"):
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": refusal.message, "type": kind, "param": None, "code": None}}
    return {"error" if path in LIBERO_PATHS else "detail": refusal.message}


def error_response(refusal: Refusal, path: str) -> JSONResponse:
    headers = {"Retry-After": "1"} if refusal.retryable else {}
    if refusal.status == 401:  # a browser asks its user only for Basic
        headers["WWW-Authenticate"] = 'Basic realm="The token is the password"'
    return JSONResponse(error_body(refusal, path), refusal.status, headers)


class Gate:
    def __init__(self, app: ASGIApp, digest: str | None, limits: Limits) -> None:
        self._app, self._digest, self._limits = app, digest, limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        begun = False

        async def sending(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            self._admit(scope)
            if scope["type"] == "http":
                receive = await self._read_body(scope, receive)
            return await self._app(scope, receive, sending)
        except (ClientDisconnect, TaskCancelledError):  # Serve's proxy may tell it either way
            return None
        except Refusal as error:
            refusal = error
        except UserError as error:
            refusal = Refusal(422, str(error))
        except Exception:  # noqa: BLE001
            log.exception(f"{scope['path']!r} failed.")
            refusal = Refusal(500, "The server failed. Its log says why.")
        if scope["type"] == "websocket" and not begun:
            await send({"type": "websocket.close", "code": 1008})
        elif not begun:
            await error_response(refusal, scope["path"])(scope, receive, send)

    def _admit(self, scope: Scope) -> None:
        if scope["path"] in _OPEN_PATHS:
            return
        headers = Headers(scope=scope)
        scheme, token = _credentials(headers.get("authorization", ""))
        if self._digest and not hmac.compare_digest(
            hashlib.sha256(token).hexdigest(), self._digest
        ):
            raise Refusal(401, "Send this server's token, as `Authorization: Bearer TOKEN`.")
        host = headers.get("host", "localhost")
        if not self._digest and not _came_by_loopback(scope, host):
            raise Refusal(403, f"Without {TOKEN_VARIABLE}, this server answers only on loopback.")
        # A browser sends another site's requests to loopback, and with its remembered password.
        ambient = not self._digest or scheme == "basic"
        origin = headers.get("origin", f"//{host}").partition("//")[2]
        if ambient and origin not in (host, headers.get("x-forwarded-host")):
            raise Refusal(403, "This server does not answer other sites' pages.")

    async def _read_body(self, scope: Scope, receive: Receive) -> Receive:
        request, most, body = Request(scope, receive), self._limits.body_bytes, bytearray()
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > most):
            raise too_large(self._limits, "The request")
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise too_large(self._limits, "The request")
        path = scope["path"]
        if scope["method"] == "POST" and path != "/uploads" and not path.startswith("/ui/"):
            body = _checked_json(body.removeprefix(codecs.BOM_UTF8), scope)
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay


def _credentials(header: str) -> tuple[str, bytes]:
    scheme, _, value = header.strip().partition(" ")
    scheme, token = scheme.lower(), value.strip().encode("latin-1")
    if scheme == "basic":
        try:
            return scheme, base64.b64decode(token).partition(b":")[2]
        except ValueError:
            return scheme, b""
    return scheme, token if scheme in ("bearer", "api-key") else b""  # the last is OpenPI's


def _came_by_loopback(scope: Scope, host: str) -> bool:
    """By its socket, and by the name that the client used: a site can point its own at loopback."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    socket = (scope.get("server") or ("",))[0]
    return is_loopback(socket) and (is_loopback(name) or name == "0.0.0.0")


def _checked_json(body: bytearray, scope: Scope) -> bytearray:
    """`curl -d` calls its JSON a form, so only LIBERO's routes ask for the type, as upstream's."""
    headers, libero = MutableHeaders(scope=scope), scope["path"] in LIBERO_PATHS
    if libero and "json" not in headers.get("content-type", "").lower():
        raise Refusal(415, "Send `Content-Type: application/json`.")
    try:
        check_extent(from_json(body or b"null", allow_inf_nan=False), MAX_VALUES, MAX_DEPTH)
    except ValueError as error:
        raise Refusal(400 if libero else 422, f"The body is not usable JSON: {error}.") from None
    headers["content-type"] = "application/json"
    return body
