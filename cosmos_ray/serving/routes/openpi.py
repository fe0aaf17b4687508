"""OpenPI's WebSocket protocol: the metadata first, and then one reply for each observation."""

import time
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from cosmos_ray.protocols.frames import packed
from cosmos_ray.serving.limits import too_large
from cosmos_ray.serving.line import Line
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.routes.reach import Reach
from cosmos_ray.serving.settings import Limits

router = APIRouter()


@router.websocket("/")
@router.websocket("/policies/{name}")
async def converse(socket: WebSocket, reach: Reach, name: str = "") -> None:
    await socket.accept()
    with suppress(WebSocketDisconnect):
        try:
            served, link = reach.of("policy", name)
            with link.place():
                await _serve(socket, Line(link), served.name, reach.settings.limits)
        except Refusal as refusal:
            await socket.send_text(refusal.message)
            await socket.close(1013 if refusal.retryable else 1011)


async def _serve(socket: WebSocket, line: Line, name: str, limits: Limits) -> None:
    try:
        held = await line.connect()
        about = {"model": name, "version": held.version}
        await socket.send_bytes(packed(about | held.conventions.model_dump(mode="json")))
        timing: dict[str, float] = {}
        while (message := await socket.receive())["type"] != "websocket.disconnect":
            began = time.monotonic()
            if len(frame := message.get("bytes") or b"") > limits.body_bytes:
                raise too_large(limits, "The observation")
            reply = await line.act(frame)
            timing["infer_ms"] = 1000 * reply.pop("seconds")
            # Cosmos-Framework's clients read `action`, and OpenPI's `actions`.
            reply |= {"action": reply["actions"], "server_timing": timing}
            await socket.send_bytes(packed(reply))
            timing["prev_total_ms"] = 1000 * (time.monotonic() - began)
    finally:
        await line.close()
