"""A robot's own line from its gateway to its replica.

Serve places the connection, counts it for scaling, and drains it, through one open `Hold`. The
observations go over a socket beside that: a call through Serve would take 10 ms more. The gateway
begins with the hold's key, which only those two know.
"""

import asyncio
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.protocols.frames import packed, unpacked
from cosmos_ray.serving.link import Link
from cosmos_ray.serving.messages import Act, Done, Held, Hold, Refusal

_KEY_LETTERS, _SILENCE_S = 32, 20
_BUFFER_BYTES = 2**24
_HEAD = struct.Struct("!QI")  # a frame's turn and length
_BROKEN = (OSError, asyncio.IncompleteReadError)


class Lines:
    """The replica's end."""

    def __init__(self, ask: Callable[[Act], Awaitable[Done | Refusal]]) -> None:
        self._ask = ask
        self._expected: dict[str, Callable[[], None]] = {}

    async def listen(self, host: str) -> None:
        self._server = await asyncio.start_server(self._answer, host, 0, limit=_BUFFER_BYTES)

    def expect(self, key: str, release: Callable[[], None]) -> tuple[str, int]:
        """The address. `release` is called when the line ends or never comes: gateways die."""
        self._expected[key] = release
        asyncio.get_running_loop().call_later(_SILENCE_S, self._give_up, key)
        return self._server.sockets[0].getsockname()[:2]

    def _give_up(self, key: str) -> None:
        if release := self._expected.pop(key, None):
            release()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(*_BROKEN), ExitStack() as ending:
            _break_on_silence(writer)
            greeting = await asyncio.wait_for(reader.readexactly(_KEY_LETTERS), _SILENCE_S)
            if not (release := self._expected.pop(key := greeting.decode("latin-1"), None)):
                return
            ending.callback(release)
            while True:
                turn, frame = await _receive(reader)
                try:
                    end = await self._ask(Act((unpacked(frame),), turn, key))
                except Refusal as refusal:
                    end = refusal
                except UserError as error:
                    end = Refusal(422, str(error))
                await _send(writer, turn, packed(_as_map(end)))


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
            self._reader, self._writer = await asyncio.wait_for(opening, _SILENCE_S)
        except OSError:
            raise Refusal(503, "The policy's replica cannot be reached. Connect again.") from None
        self._open.callback(self._writer.close)
        _break_on_silence(self._writer)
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


def _break_on_silence(writer: asyncio.StreamWriter) -> None:
    """A node that vanishes closes nothing. One that is only slow still answers the probes."""
    line = writer.get_extra_info("socket")
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": _SILENCE_S}
    for name, value in (options | {"TCP_USER_TIMEOUT": 1000 * _SILENCE_S}).items():
        with suppress(AttributeError, OSError):  # not every system has each
            line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def _send(writer: asyncio.StreamWriter, turn: int, frame: bytes) -> None:
    if writer.is_closing():  # uvloop would raise a RuntimeError
        raise ConnectionResetError
    writer.writelines([_HEAD.pack(turn, len(frame)), frame])
    await writer.drain()


async def _receive(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    turn, length = _HEAD.unpack(await reader.readexactly(_HEAD.size))
    return turn, await reader.readexactly(length)
