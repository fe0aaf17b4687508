"""What the replicas know together. It outlives them, so it can count their deaths."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from cosmos_ray.inference.batch.jobs import Outcome


@dataclass
class News:
    events: list[Outcome | str | Exception] = field(default_factory=list)
    activities: dict[str, str] = field(default_factory=dict)  # of each replica that is busy
    nodes: dict[str, str] = field(default_factory=dict)  # of each replica that has begun


class Board:
    def __init__(self) -> None:
        self._news, self._attempts = News(), Counter[str]()
        self._settled: set[str] = set()
        self._handles: dict[str, Any] = {}

    def join(self, replica: str, node: str, handle: Any) -> None:
        self._news.nodes[replica], self._handles[replica] = node, handle

    def attempt(self, task: str) -> int:
        """Which attempt at it this is; 0 for a sample that has its outcome."""
        self._attempts[task] += 1
        return 0 if task in self._settled else self._attempts[task]

    def forget(self, task: str) -> None:
        del self._attempts[task]

    def post(self, event: Outcome | str | Exception) -> None:
        self._news.events.append(event)
        if isinstance(event, Outcome):
            self._settled.add(event.label)

    def doing(self, replica: str, activity: str | None) -> None:
        self._news.activities.pop(replica, None)
        if activity:
            self._news.activities[replica] = activity

    def take(self) -> News:
        news, self._news = self._news, News([], self._news.activities, self._news.nodes)
        return news

    def dismiss(self) -> list[Any]:
        """The replicas' handles. Those that come next start afresh."""
        handles, self._handles, self._news = self._handles, {}, News(self._news.events)
        return list(handles.values())
