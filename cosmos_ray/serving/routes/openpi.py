"""OpenPI's WebSocket protocol: msgpack with arrays, and one reply for each observation."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from cosmos_ray.serving.limits import too_large
from cosmos_ray.serving.link import Link
from cosmos_ray.serving.messages import Act, Done, Event, Held, Hold, Refusal, Started
from cosmos_ray.serving.routes.reach import Reach

router = APIRouter()


@router.websocket("/")
@router.websocket("/policies/{name}")
async def converse(socket: WebSocket, reach: Reach, name: str = "") -> None:
    await socket.accept()
    with suppress(WebSocketDisconnect):
        try:
            served, link = reach.of("policy", name)
            with link.place():
                await _serve(socket, Connection(link), served.name, reach)
        except Refusal as refusal:
            await socket.send_text(refusal.message)
            await socket.close(1013 if refusal.retryable else 1011)


async def _serve(socket: WebSocket, connection: "Connection", name: str, reach: Reach) -> None:
    try:
        held = await connection.hold()
        about = {"model": name, "version": held.version}
        await socket.send_bytes(packed(about | held.conventions.model_dump(mode="json")))
        timing: dict[str, float] = {}
        while (message := await socket.receive())["type"] != "websocket.disconnect":
            began = time.monotonic()
            if len(data := message.get("bytes") or b"") > reach.settings.limits.body_bytes:
                raise too_large(reach.settings.limits, "The observation")
            done = await connection.act(unpacked(data))
            (decision,) = done.value
            # Cosmos-Framework's clients read the first, and OpenPI's the second.
            reply = dict.fromkeys(("action", "actions"), decision.actions)
            reply |= {} if decision.video is None else {"video": decision.video}
            timing["infer_ms"] = 1000 * done.seconds
            await socket.send_bytes(packed(reply | {"server_timing": timing}))
            timing["prev_total_ms"] = 1000 * (time.monotonic() - began)
    finally:
        await connection.release()


class Connection:
    """Holds one version. If its replica goes, another that has this version takes over."""

    def __init__(self, link: Link) -> None:
        self._link, self._key, self._turn = link, secrets.token_hex(8), 0
        self._version: str | None = None
        self._replica = ""
        self._holding: AsyncGenerator[Event, None] | None = None

    async def hold(self) -> Held:
        await self.release()
        self._holding = self._link.events(Hold(self._key, self._version))
        while not isinstance(event := await anext(self._holding), Held):
            if isinstance(event, Started):
                self._replica, self._version = event.replica, event.version
        return event

    async def act(self, sent: dict[str, Any]) -> Done:
        request, self._turn = Act((sent,), self._turn, self._key), self._turn + 1
        try:
            return await self._link.call(request, self._replica)
        except Refusal as refusal:
            if refusal.status != 410:
                raise
        await self.hold()
        return await self._link.call(request, self._replica)

    async def release(self) -> None:
        if self._holding:
            await self._holding.aclose()


def packed(value: Any) -> bytes:
    def as_map(array: np.ndarray) -> dict[bytes, Any]:
        about = {b"__ndarray__": True, b"dtype": array.dtype.str, b"shape": array.shape}
        return about | {b"data": array.tobytes()}

    return msgpack.packb(value, default=as_map)


def unpacked(data: bytes) -> dict[str, Any]:
    try:
        sent = msgpack.unpackb(data, object_hook=_as_array)
    except (ValueError, TypeError, LookupError, OverflowError, SyntaxError):
        sent = None
    if not isinstance(sent, dict):
        raise Refusal(
            422, "Send a binary frame with a msgpack map, and arrays as OpenPI packs them."
        )
    return sent


def _as_array(found: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in found:
        return found[b"data"]
    if b"__ndarray__" not in found:
        return found
    if (dtype := np.dtype(found[b"dtype"])).kind not in "biufSU":
        raise TypeError(dtype)
    return np.frombuffer(found[b"data"], dtype).reshape(found[b"shape"])
