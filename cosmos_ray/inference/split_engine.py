"""A language model's engine on all of a replica's ranks, which must get the very same calls."""

from collections.abc import Sequence, Set
from operator import methodcaller
from typing import Any

from cosmos_ray.engines.base import Completion, Request, StreamingEngine
from cosmos_ray.inference.crew import Crew


class SplitEngine:
    """The part of a `StreamingEngine` that samples."""

    def __init__(self, crew: Crew, kept: Any) -> None:
        self._crew, self._kept = crew, kept

    def generate(self, requests: Sequence[Request], stop_ids: Set[int]) -> list[Completion]:
        return self._crew.call(methodcaller("generate", requests, stop_ids), self._kept)

    def add(self, key: str, request: Request, stop_ids: Set[int]) -> None:
        if refusal := self._crew.call(_refusal_to_add, self._kept, key, request, stop_ids):
            raise refusal

    def step(self) -> dict[str, list[int]]:
        return self._crew.call(methodcaller("step"), self._kept)

    def abort(self, key: str) -> None:
        self._crew.call(methodcaller("abort", key), self._kept)


def _refusal_to_add(engine: StreamingEngine, *request: Any) -> ValueError | None:
    """All ranks refuse a bad request alike, and so stay in step. Raising would end the replica."""
    try:
        engine.add(*request)
    except ValueError as error:
        return error
    return None
