"""How gateways and the web page reach the desk."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from cosmos_ray.serving.link import LOST
from cosmos_ray.serving.messages import Refusal


class DeskClient:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def ask(self, method: str, *arguments: Any) -> Any:
        with reachable():
            return _accepted(await getattr(self._handle, method).remote(*arguments))

    async def follow(self, job: str) -> AsyncIterator[dict[str, Any]]:
        stream = self._handle.options(stream=True).follow.remote(job)
        try:
            with reachable():
                async for status in stream:
                    yield _accepted(status)
        finally:
            stream.cancel()


def _accepted(answer: Any) -> Any:
    if isinstance(answer, Refusal):
        raise answer
    return answer


@contextmanager
def reachable() -> Iterator[None]:
    try:
        yield
    except LOST:
        raise Refusal(503, "The server is restarting. Try again.") from None
