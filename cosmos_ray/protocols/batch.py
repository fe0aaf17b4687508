"""A batch is a small index that the controller reads, and handles to data that only workers do."""

from __future__ import annotations

import random
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

Metrics = dict[str, float]
Fields = dict[str, Any]
Payload = dict[int, Fields]  # by row id
Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Example:
    """One checked row of a data file.

    A message's content is text or, if it shows media, a list of parts: `{"type": "text", "text"}`,
    or `{"type": "image" | "video"}` with an absolute `path`, with `path`, `offset` and `length`
    for a part of a file, or with `data` in base64.
    """

    prompt: str | Messages  # takes no loss
    columns: dict[str, Any]  # the row as the file has it
    reference: Any  # the expected answer, where the file has one
    origin: str  # its file and line, for messages
    # What follows the prompt, from an assistant's turn to an assistant's turn; text after text.
    replies: Sequence[str | Messages] = ()
    tools: list[dict[str, Any]] | None = None
    # What a generator learns to make of the prompt: one, or a winner and a loser. Each is a part.
    clips: Sequence[dict[str, Any]] = ()

    @property
    def question(self) -> str:
        """The words of the prompt's last turn."""
        return self.prompt if isinstance(self.prompt, str) else text_of(self.prompt[-1])


@dataclass(frozen=True)
class Row:
    """The index entry of a prompt, a completion or a reply."""

    id: int
    group: int
    member: int = 0  # its place in the group
    shared: int = 0  # tokens that it only reads, which the rows of a group have in common
    cost: int = 0  # its own tokens: those that the model wrote, or is taught to
    ignored: int = 0  # how many of its own tokens, from the first, take no loss
    version: int = 0  # the step of the weights that wrote it
    engine: int = 0  # the rank that wrote it
    truncated: bool = False
    reward: float = 0.0  # NaN when it could not be scored
    advantage: float = 0.0
    age: int = 0  # with rl.staleness, how many steps the trainer is past `version`

    @property
    def trained(self) -> int:
        return self.cost - self.ignored


@dataclass(frozen=True)
class Transcript:
    """A scored completion or picture, for people to look at."""

    prompt: str
    completion: str
    reference: Any
    reward: float
    frames: Any = None  # of a picture or a video, made small: bytes [T, H, W, 3]


class Handle(Protocol):
    """Some fields of some rows, wherever they are kept."""

    @property
    def ids(self) -> frozenset[int]: ...

    def get(self) -> Payload: ...


@dataclass(frozen=True)
class Inline:
    """A handle that carries its payload."""

    payload: Payload

    @property
    def ids(self) -> frozenset[int]:
        return frozenset(self.payload)

    def get(self) -> Payload:
        return self.payload


@dataclass(frozen=True)
class Batch:
    rows: tuple[Row, ...] = ()
    handles: tuple[Handle, ...] = ()
    transcripts: tuple[Transcript, ...] = ()
    skipped: tuple[str, ...] = ()  # why, for each example whose clip could not be decoded

    def __add__(self, other: Batch) -> Batch:
        return Batch(
            self.rows + other.rows,
            self.handles + other.handles,
            self.transcripts + other.transcripts,
            self.skipped + other.skipped,
        )

    def with_rows(self, rows: Iterable[Row]) -> Batch:
        """The same data under a changed or smaller index."""
        return replace(self, rows=tuple(rows))

    def split(self, shares: Sequence[Sequence[Row]]) -> list[Batch]:
        """A batch for each share of the rows, with only the handles that hold some of them."""
        share_of = {row.id: at for at, rows in enumerate(shares) for row in rows}
        handles: list[list[Handle]] = [[] for _ in shares]
        for handle in self.handles:
            for at in {share_of[key] for key in handle.ids if key in share_of}:
                handles[at].append(handle)
        return [Batch(tuple(rows), tuple(own)) for rows, own in zip(shares, handles, strict=True)]

    def groups(self) -> list[list[Row]]:
        return group_rows(self.rows)

    def minibatches(self, size: int, seed: int) -> list[Batch]:
        """Shuffled by whole groups, so that a prompt is still computed once."""
        groups = self.groups()
        random.Random(seed).shuffle(groups)
        rows = [row for group in groups for row in group]
        return [self.with_rows(rows[at : at + size]) for at in range(0, len(rows), size)]

    def fetch(self, rows: Sequence[Row]) -> Payload:
        """Gather the fields of `rows`, reading only the handles that hold some of them."""
        fields: Payload = {row.id: {} for row in rows}
        for handle in self.handles:
            if wanted := handle.ids & fields.keys():
                payload = handle.get()
                for key in wanted:
                    fields[key].update(payload[key])
        return fields


def group_rows(rows: Iterable[Row]) -> list[list[Row]]:
    groups: dict[int, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.group, []).append(row)
    return list(groups.values())


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def of_critic(metrics: Metrics) -> Metrics:
    """Skipped updates count with the policy's; all else gets a name of its own."""
    return {
        name if name.endswith("_count") else name.replace("/", "/critic_"): value
        for name, value in metrics.items()
    }


def means(sums: Metrics, count: int) -> Metrics:
    """From a trainer's sums, of which `loss` is divided already."""
    others = {name: total / count for name, total in sums.items() if name != "loss"}
    return others | {"loss_avg": sums["loss"]}


def merge_metrics(parts: Sequence[Metrics], weights: Sequence[float] | None = None) -> Metrics:
    """Names that end in `_count` add up; the others average over the parts that have them."""
    weighted = list(zip(parts, weights or [1.0] * len(parts), strict=True))
    merged = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        values, shares = zip(*((p[name], w) for p, w in weighted if name in p), strict=True)
        merged[name] = sum(values) if name.endswith("_count") else statistics.fmean(values, shares)
    return merged


def column_key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(name.replace("-", " ").casefold().split())


def as_turns(value: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def text_of(message: dict[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
