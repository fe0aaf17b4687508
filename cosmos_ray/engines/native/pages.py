"""Which completions are being written, and which pages of the cache each one has."""

from collections import deque
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from cosmos_ray.engines.base import Completion, Request
from cosmos_ray.engines.drawing import uniforms_of

PAGE = 64  # tokens
BURST = 8  # tokens that each row draws before the host looks again
SPARE_PAGE = 0  # where the rows that only fill a graph up write


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def most_pages(length: int) -> int:
    """That a prompt and completion of this length can hold, wherever its prefix ends."""
    return pages_for(length + BURST) + 1


@dataclass(eq=False)
class Prefix:
    """All but the last token that a row came with. A group's rows have the same."""

    ids: list[int]
    pages: list[int]
    rows: int = 0


@dataclass(eq=False)
class Run:
    """A request on its way."""

    request: Request
    written: Completion = field(default_factory=lambda: Completion([], []))
    prefix: Prefix = field(init=False)
    pages: list[int] = field(default_factory=list)  # of the tokens after its prefix

    def __post_init__(self) -> None:
        self.uniforms = uniforms_of(self.request, self.request.sampling.max_tokens + BURST)

    @property
    def last_token(self) -> int:
        return (self.written.token_ids or self.request.prompt_ids)[-1]

    @property
    def own_cached(self) -> int:
        before = len(self.request.prompt_ids) + len(self.written.token_ids) - 1
        return before - len(self.prefix.ids)

    def take(self, tokens: list[int], logprobs: list[float], stop_ids: Set[int]) -> bool:
        """Whether it goes on. What a burst drew after its end is dropped."""
        room = self.request.sampling.max_tokens - len(self.written.token_ids)
        stop = next((at + 1 for at, token in enumerate(tokens) if token in stop_ids), room)
        count = min(stop, room)
        self.written.token_ids.extend(tokens[:count])
        self.written.logprobs.extend(logprobs[:count])
        return count > len(tokens)


class Pages:
    """Rows start as long as there is room now. When it runs out, the youngest starts over."""

    def __init__(self, runs: Sequence[Run], count: int, max_rows: int) -> None:
        self.running: list[Run] = []
        self._waiting, self._max_rows = deque(runs), max_rows
        self._free = [page for page in range(count) if page != SPARE_PAGE]

    def __bool__(self) -> bool:
        return bool(self.running or self._waiting)

    def make_room(self) -> list[Prefix]:
        """For the next burst. Returns the prefixes that have yet to be read."""
        for run in self.running:  # the oldest first; the list may shorten meanwhile
            if run.own_cached + BURST > len(run.pages) * PAGE:
                self._grow(run)
        new = []
        while self._waiting and len(self.running) < self._max_rows:
            run = self._waiting[0]
            ids = (run.request.prompt_ids + run.written.token_ids)[:-1]
            shared = bool(self.running) and self.running[-1].prefix.ids == ids
            needed = 0 if shared else pages_for(len(ids))
            if self.running and needed + 1 + len(self.running) > len(self._free):
                break  # a page stays free for each running row
            run.prefix = self.running[-1].prefix if shared else Prefix(ids, self._taken(needed))
            run.prefix.rows, run.pages = run.prefix.rows + 1, self._taken(1)
            self.running.append(self._waiting.popleft())
            new += [run.prefix] * bool(needed)
        return new

    def keep(self, going_on: Sequence[bool]) -> None:
        pairs = list(zip(self.running, going_on, strict=True))
        self.running = [run for run, goes_on in pairs if goes_on]
        for run in (run for run, goes_on in pairs if not goes_on):
            self._release(run)

    def _grow(self, run: Run) -> None:
        if not self._free:
            self._waiting.appendleft(youngest := self.running.pop())
            self._release(youngest)
            if youngest is run:
                return
        run.pages += self._taken(1)

    def _taken(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def _release(self, run: Run) -> None:
        run.prefix.rows -= 1
        self._free += run.pages + ([] if run.prefix.rows else run.prefix.pages)
