"""The way to one endpoint of one model: a bounded queue, and another try when a replica dies."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.messages import Done, Event, HandedBack, Held, Refusal, Words
from cosmos_ray.serving.models.base import log
from cosmos_ray.serving.settings import AppSettings

TRIES = 3  # a request that kills its replica must not go on to kill them all
LOST = (RayError, RayServeException)


class Link:
    def __init__(self, name: str, handle: Any, settings: AppSettings) -> None:
        self._name, self._settings = name, settings
        self._call = handle.options(method_name="call")
        self._stream = handle.options(method_name="stream", stream=True)
        self._unfinished = 0

    @contextmanager
    def place(self, count: int = 1) -> Iterator[None]:
        if self._unfinished + count > (limit := self._settings.limits.queue):
            raise Refusal(429, f"{self._name} has its limit of {limit} requests. Try again soon.")
        self._unfinished += count
        try:
            yield
        finally:
            self._unfinished -= count

    async def call(self, request: Any) -> Done:
        since, tries = time.time(), _Tries(self._name)
        while True:
            try:
                with self._patience():
                    async with asyncio.timeout(self._settings.start_timeout_s):
                        end = await self._call.remote(request, since)
            except LOST as error:
                await tries.after(error)
                continue
            if isinstance(end, Refusal):
                raise end
            if isinstance(end, Done):
                return end

    async def events(self, request: Any) -> AsyncGenerator[Event, None]:
        """Up to `Done`. Each try begins with `Started`, and there is none once words were said."""
        since, tries, told = time.time(), _Tries(self._name), False
        while True:
            stream, ended = self._stream.remote(request, since), False
            try:
                with self._patience():
                    news = await asyncio.wait_for(anext(stream), self._settings.start_timeout_s)
                while news:
                    ended = isinstance(news[-1], Done | Refusal | HandedBack)
                    for event in (event for event in news if not isinstance(event, HandedBack)):
                        if isinstance(event, Refusal):
                            raise event
                        told |= isinstance(event, Words | Held)
                        yield event
                        if isinstance(event, Done):
                            return
                    news = await anext(stream, None)
            except LOST as error:
                await tries.after(error, final=told)
            finally:
                if not ended:
                    stream.cancel()

    @contextmanager
    def _patience(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            waited = self._settings.start_timeout_s
            raise Refusal(
                503, f"No replica of {self._name} answered in {waited:g} s. Try again later."
            ) from None


def links_of(
    models: Sequence[Served], handles: Mapping[str, Any], settings: AppSettings
) -> dict[str, dict[str, Link]]:
    """By model, and then by endpoint."""
    return {
        model.name: {
            endpoint: Link(name := model.deployment(endpoint), handles[name], settings)
            for endpoint in model.endpoints
        }
        for model in models
    }


class _Tries:
    def __init__(self, name: str) -> None:
        self._name, self._failed = name, 0

    async def after(self, error: Exception, final: bool = False) -> None:
        self._failed += 1
        log.warning(f"{self._name} lost a request: {type(error).__name__}")
        if final or self._failed == TRIES:
            raise Refusal(503, f"A replica of {self._name} failed. Try again.") from None
        await asyncio.sleep(0.1)
