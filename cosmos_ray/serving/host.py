"""The Serve deployment around a bench: the same class for every endpoint."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import ray
from ray.util.metrics import Counter, Histogram

from cosmos_ray.inference.jobs import Failure
from cosmos_ray.serving.bench import Bench, Post
from cosmos_ray.serving.line import Lines
from cosmos_ray.serving.messages import Done, Event, HandedBack, Held, Refusal, Started
from cosmos_ray.serving.models.base import Ticket, log

HAND_BACK_S = 5.0
_SECONDS = [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000]


class Host:
    async def __init__(self, post: Post) -> None:  # type: ignore[misc]
        self._meters = _Meters(post)
        try:
            self._bench = await asyncio.to_thread(Bench, post, self._meters.swaps.inc)
        except Exception as error:
            log.error(f"This replica cannot start: {Failure.of(error).message}")
            raise
        if post.endpoint == "policy":
            self._lines = Lines(self._ask)
            await self._lines.listen(ray.util.get_node_ip_address())

    async def stream(self, request: Any, since: float) -> AsyncIterator[list[Event]]:
        """All that has happened since the last item, until the request ends."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def tell(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        def hand_back() -> None:
            if self._bench.withdraw(ticket):
                tell(HandedBack())

        self._bench.put(ticket := Ticket(request, since, tell))
        timer = loop.call_later(HAND_BACK_S, hand_back)
        try:
            while True:
                news = [await events.get(), *(events.get_nowait() for _ in range(events.qsize()))]
                for event in news:
                    self._meters.note(event, since)
                if isinstance(news[-1], Held):
                    address = self._lines.expect(request.key, lambda: tell(HandedBack()))
                    news[-1] = replace(news[-1], address=address)
                yield news
                if isinstance(news[-1], Done | Refusal | HandedBack):
                    return
        finally:
            timer.cancel()
            self._bench.drop(ticket)

    async def call(self, request: Any, since: float) -> Event:
        """Only the end. This is quicker than a stream."""
        async with aclosing(self.stream(request, since)) as stream:  # type: ignore[type-var]
            return [news[-1] async for news in stream][-1]

    async def _ask(self, request: Any) -> Done | Refusal:
        """Here, however long it waits."""
        since = time.time()
        while not isinstance(end := await self.call(request, since), Done | Refusal):
            pass
        return end


class _Meters:
    def __init__(self, post: Post) -> None:
        tags = {"model": post.served.name, "endpoint": post.endpoint}

        def meter(kind: Any, name: str, about: str, *more: str, **options: Any) -> Any:
            made = kind(f"cosmos_ray_serve_{name}", about, tag_keys=(*tags, *more), **options)
            return made.set_default_tags(tags)

        self.swaps = meter(Counter, "swaps", "New versions that were put in use.")
        self._ends = meter(Counter, "requests", "Requests that a replica ended.", "status")
        self._wait = meter(Histogram, "wait_seconds", "Time in the queue.", boundaries=_SECONDS)
        self._work = meter(Histogram, "work_seconds", "Time at work.", boundaries=_SECONDS)
        sizes = [2**power for power in range(8)]
        self._batch = meter(Histogram, "batch_size", "Requests at once.", boundaries=sizes)

    def note(self, event: Event, since: float) -> None:
        if isinstance(event, Started):
            self._wait.observe(max(time.time() - since, 0))
            self._batch.observe(event.batch)
        elif isinstance(event, Done):
            self._work.observe(event.seconds)
            self._ends.inc(tags={"status": "200"})
        elif isinstance(event, Refusal):
            self._ends.inc(tags={"status": str(event.status)})
