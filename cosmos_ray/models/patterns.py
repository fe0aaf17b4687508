"""Choose parameters by parts of their names, and list many names in a few words."""

import re
from collections.abc import Collection, Iterable

from cosmos_ray.errors import UserError

MAX_LISTED = 10


def matches(patterns: Iterable[str], name: str) -> bool:
    """Whether the name contains a pattern, or begins so after `^`."""
    return any(pattern in f"^{name}" for pattern in patterns)


def matching(patterns: Iterable[str], names: Collection[str], key: str, kind: str) -> list[str]:
    """The names that match. A pattern that matches nothing is an error."""
    for pattern in patterns:
        if not any(matches([pattern], name) for name in names):
            parts = {part for name in names for part in name.split(".") if not part.isdigit()}
            raise UserError(
                f"{key}: {pattern!r} is in the name of no {kind}. Those names, such as "
                f"{min(names, default='none')}, are made of {', '.join(sorted(parts))}."
            )
    return [name for name in names if matches(patterns, name)]


def summarize(chosen: Collection[str], others: Collection[str]) -> str:
    """The shortest beginnings that set `chosen` apart, with `*` where any layer's number fits."""
    taken = {start for name in others for start in _beginnings(name)}
    taken |= {*map(_any_layer, taken), "model"}
    found = []
    for name in chosen:
        start = next((start for start in _beginnings(name) if start not in taken), name)
        found.append(start if _any_layer(start) in taken else _any_layer(start))
    distinct = list(dict.fromkeys(found))
    more = f", and {len(distinct) - MAX_LISTED} more" * (len(distinct) > MAX_LISTED)
    return ", ".join(distinct[:MAX_LISTED]) + more


def _beginnings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _any_layer(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
