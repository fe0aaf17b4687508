"""The deployment that holds Gradio, and lets through only what our page needs of it."""

import asyncio
import json
import os
import re
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from typing import Any

from fastapi import FastAPI

from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.desk.client import DeskClient
from cosmos_ray.serving.settings import AppSettings

# Gradio has other routes, which fetch URLs and read files.
_NEEDED = re.compile(
    r"/ui/((assets|static|svelte)/[\w@./-]+|config|theme\.css|manifest\.json|"
    r"gradio_api/(info|queue/(join|data)|heartbeat/\w+|upload|upload_progress|cancel))?"
)


class Page:
    async def __init__(  # type: ignore[misc]
        self, settings: AppSettings, models: Sequence[Served], desk: Any
    ) -> None:
        self._cache = tempfile.TemporaryDirectory(prefix="cosmos-ray-")
        os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=self._cache.name)
        from cosmos_ray.serving.ui.page import mounted

        self._api: FastAPI = mounted(FastAPI(), settings, models, DeskClient(desk))
        self._running = AsyncExitStack()
        await self._running.enter_async_context(self._api.router.lifespan_context(self._api))

    async def answer(self, scope: dict[str, Any], body: bytes) -> AsyncIterator[Any]:
        """The status with the headers, and then the body's pieces."""
        if not is_needed(scope["path"], body):
            yield 404, [(b"content-type", b"application/json")]
            yield b'{"detail": "Not Found"}'
            return
        unread, sent = asyncio.Queue[dict[str, Any]](), asyncio.Queue[Any]()
        unread.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._api(scope, unread.get, sent.put))
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                if message["type"] == "http.response.start":
                    yield message["status"], list(message.get("headers", ()))
                elif message.get("body"):
                    yield message["body"]
        finally:
            unread.put_nowait({"type": "http.disconnect"})


def is_needed(path: str, body: bytes) -> bool:
    if not _NEEDED.fullmatch(path) or ".." in path:
        return False
    if not path.endswith("/queue/join"):
        return True
    objects: list[dict[str, Any]] = []
    try:
        json.loads(body, object_hook=objects.append)
    except (ValueError, RecursionError):
        return False
    return not any("://" in str(each.get("path")) for each in objects)  # Gradio would fetch it
