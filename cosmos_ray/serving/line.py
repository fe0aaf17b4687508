"""A robot's own line from its gateway to its replica.

Serve places the connection, counts it for scaling, and drains it, through one open `Hold`. The
observations go over a socket beside that: a call through Serve would take 10 ms more. The gateway
begins with the hold's key, which only those two know.
"""

import asyncio
import secrets
import struct
from collections.abc import Awaitable, Callable, Container
from contextlib import AsyncExitStack, closing, suppress
from typing import Any

from cosmos_ray.serving.frames import packed, unpacked
from cosmos_ray.serving.link import Link
from cosmos_ray.serving.messages import Act, Done, Held, Hold, Refusal

_KEY_LETTERS, _GREETING_S = 32, 10.0
_BUFFER_BYTES = 2**24
_HEAD = struct.Struct("!QI")  # a frame's turn and length
_BROKEN = (OSError, asyncio.IncompleteReadError)


async def listen(
    host: str, holds: Container[str], ask: Callable[[Act], Awaitable[Done | Refusal]]
) -> asyncio.Server:
    """The replica's end."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(*_BROKEN):
            greeting = await asyncio.wait_for(reader.readexactly(_KEY_LETTERS), _GREETING_S)
            while (key := greeting.decode("latin-1")) in holds:
                turn, frame = await _receive(reader)
                try:
                    end = await ask(Act((unpacked(frame),), turn, key))
                except Refusal as refusal:
                    end = refusal
                await _send(writer, turn, packed(_as_map(end)))

    return await asyncio.start_server(answer, host, 0, limit=_BUFFER_BYTES)


class Line:
    """The gateway's end. If its replica goes, another that has the same version takes over."""

    def __init__(self, link: Link) -> None:
        self._link, self._turn = link, 0
        self._version: str | None = None
        self._open = AsyncExitStack()

    async def connect(self) -> Held:
        await self.close()
        key = secrets.token_hex(_KEY_LETTERS // 2)
        holding = self._link.events(Hold(key, self._version))
        self._open.push_async_callback(holding.aclose)
        while not isinstance(held := await anext(holding), Held):
            pass
        self._version = held.version
        try:
            opening = asyncio.open_connection(*held.address, limit=_BUFFER_BYTES)
            self._reader, self._writer = await asyncio.wait_for(opening, _GREETING_S)
        except OSError:
            raise Refusal(503, "The policy's replica cannot be reached. Connect again.") from None
        self._open.callback(self._writer.close)
        self._writer.write(key.encode())
        return held

    async def act(self, frame: bytes) -> dict[str, Any]:
        """The `actions`, perhaps a `video`, and the `seconds` that the policy took."""
        self._turn += 1
        for last in (False, True):
            try:
                await _send(self._writer, self._turn, frame)
                reply = unpacked((await _receive(self._reader))[1])
                break
            except _BROKEN:
                if last:
                    raise Refusal(503, "The policy's replica failed. Connect again.") from None
                await self.connect()
        if "status" in reply:
            raise Refusal(reply["status"], reply["message"])
        return reply

    async def close(self) -> None:
        await self._open.aclose()


def _as_map(end: Done | Refusal) -> dict[str, Any]:
    if isinstance(end, Refusal):
        return {"status": end.status, "message": end.message}
    (decision,) = end.value
    video = {} if decision.video is None else {"video": decision.video}
    return {"actions": decision.actions, "seconds": end.seconds} | video


async def _send(writer: asyncio.StreamWriter, turn: int, frame: bytes) -> None:
    writer.writelines([_HEAD.pack(turn, len(frame)), frame])
    await writer.drain()


async def _receive(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    turn, length = _HEAD.unpack(await reader.readexactly(_HEAD.size))
    return turn, await reader.readexactly(length)
