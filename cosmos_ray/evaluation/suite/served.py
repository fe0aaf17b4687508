"""A policy behind OpenPI's WebSocket protocol, ours or another server's, as a pilot."""

import asyncio
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, InvalidURI, WebSocketException

from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.protocols.episodes import Answer, Look, Pilot, views_of
from cosmos_ray.protocols.frames import packed, unpacked

KEY = "--policy-address"
MAX_REPLY_BYTES, MAX_CONNECTIONS = 2**26, 32
PAUSES_S = (0.5, 2, 8, 30)  # before each new try: a replica may be on its way
_OPEN_S, _TRY_AGAIN = 30, 1013


class ServedPilot(Pilot):
    def __init__(self, address: str, timeout_s: float) -> None:
        self._address = re.sub(
            r"(?i)^(?:(?:http|ws)(s?)://)?", r"ws\1://", address.strip(), count=1
        )
        if "@" in self._address:
            raise UserError(f"{KEY}: give the token in COSMOS_RAY_TOKEN, not in the address.")
        self._timeout_s, self._idle = timeout_s, list[ClientConnection]()
        self._room = asyncio.Semaphore(MAX_CONNECTIONS)
        self.action_steps: int | None = None
        self.metadata: dict[str, Any] | None = None

    def greet(self) -> dict[str, Any]:
        """What the server says of itself."""

        async def once() -> None:
            await (await self._open()).close()

        try:
            asyncio.run(once())
        except (OSError, ValueError, WebSocketException, Fault) as error:
            raise UserError(f"{KEY}: no policy answers at {self._address}: {error}") from None
        return self.metadata or {}

    async def rest(self) -> None:
        self._room = asyncio.Semaphore(MAX_CONNECTIONS)
        while self._idle:
            await self._idle.pop().close()

    async def decide(self, cohort: int, looks: Sequence[Look]) -> list[Answer]:
        pairs = zip(views_of(looks), looks, strict=True)
        frames = [packed(view | {"seed": look.seed}) for view, look in pairs]
        return list(await asyncio.gather(*map(self._answer, frames)))

    async def _answer(self, frame: bytes) -> Answer:
        for pause in (*PAUSES_S, None):
            try:
                async with self._room:
                    return Answer(self._commands(await self._exchange(frame)))
            except (OSError, WebSocketException, Fault) as error:
                if pause is None:
                    raise RunError(f"{KEY}: {self._address} has gone: {error!r}") from None
                await asyncio.sleep(pause)
        raise AssertionError

    async def _exchange(self, frame: bytes) -> dict[str, Any]:
        socket = self._idle.pop() if self._idle else await self._open()
        try:
            await socket.send(frame)
            reply = await self._reply(socket, self._timeout_s)
        except BaseException:
            socket.transport.abort()
            raise
        self._idle.append(socket)
        return reply

    async def _open(self) -> ClientConnection:
        token = os.environ.get("COSMOS_RAY_TOKEN", "").strip()
        try:
            socket = await connect(
                self._address,
                additional_headers={"Authorization": f"Api-Key {token}"} if token else None,
                compression=None,
                max_size=MAX_REPLY_BYTES,
                open_timeout=_OPEN_S,
                ping_interval=None,  # OpenPI's server answers none while it computes
            )
        except (InvalidStatus, InvalidURI) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code >= 429:
                raise
            raise UserError(f"{KEY}: {error}. Check it, and COSMOS_RAY_TOKEN.") from None
        told = await self._reply(socket, _OPEN_S)
        if (self.metadata or told).get("version") != told.get("version"):
            await socket.close()
            raise RunError(f"{KEY}: the server has new weights, whose episodes would not compare.")
        self.metadata = told
        return socket

    async def _reply(self, socket: ClientConnection, timeout_s: float) -> dict[str, Any]:
        try:
            reply = await asyncio.wait_for(socket.recv(), timeout_s)
        except TimeoutError:
            raise RunError(f"{KEY}: the server was silent for {timeout_s:g} s.") from None
        if isinstance(reply, str):
            with suppress(TimeoutError):
                await asyncio.wait_for(socket.wait_closed(), 1)
            kind = Fault if socket.close_code == _TRY_AGAIN else UserError
            raise kind(f"{KEY}: the server says: {reply[-1000:]!r}")
        try:
            return unpacked(reply)
        except UserError:
            raise UserError(f"{KEY}: the server does not speak OpenPI's protocol.") from None

    def _commands(self, reply: dict[str, Any]) -> np.ndarray:
        with suppress(TypeError, ValueError):
            actions = np.atleast_2d(np.array(reply.get("actions", reply.get("action")), np.float64))
            if actions.ndim == 2 and actions.size and np.isfinite(actions).all():
                return actions[: self.action_steps].astype(np.float32)
        raise RunError(f"{KEY}: the server's `actions` are not finite numbers, as [T, D].")
