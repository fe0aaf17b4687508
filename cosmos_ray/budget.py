"""Cut a sequence into runs that each fit a budget."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def runs_within(
    budget: int, items: Iterable[T], cost: Callable[[T], int], most: int | None = None
) -> Iterator[list[T]]:
    """In order, and of at `most` so many items. An item over the budget is a run of its own."""
    run, spent = list[T](), 0
    for item in items:
        own = cost(item)
        if run and (len(run) == most or spent + own > budget):
            yield run
            run, spent = [], 0
        run.append(item)
        spent += own
    if run:
        yield run
