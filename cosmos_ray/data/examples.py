"""From a file's record to a checked example, and the hashes that recognise it."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import xxhash

from cosmos_ray.config.clips import SceneData
from cosmos_ray.config.data import DataSettings, PairData, ReplyData
from cosmos_ray.data.attachments import Attachments
from cosmos_ray.data.clips import ClipRows, media_columns
from cosmos_ray.data.columns import BadRow, Names, Row, layout_columns, plain
from cosmos_ray.data.controls import control_columns
from cosmos_ray.data.layouts import Divided, for_imitation, for_sampling
from cosmos_ray.data.manifest import with_conversation
from cosmos_ray.data.pairs import for_preference
from cosmos_ray.data.readers import read_records
from cosmos_ray.data.turns import is_blank, read_tools
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Example, Messages, as_turns, column_key
from cosmos_ray.storage import Place, locate

_canonical = json.JSONEncoder(sort_keys=True, default=str, ensure_ascii=False).encode


class Checked(NamedTuple):
    example: Example
    question: int  # a hash of everything but the final answer
    content: bytes  # all of the row, whatever its file is called and wherever that lies


def read_checked(
    path: Place, settings: DataSettings, dropped: Counter[str] | None = None
) -> Iterator[Checked]:
    """`dropped` gets to count what the settings leave out, by its reason."""
    dropped = Counter() if dropped is None else dropped
    if robot := getattr(settings, "robot", None):
        from cosmos_ray.data.lerobot.rows import read_stretches  # SciPy is slow to import

        yield from map(Checked._make, read_stretches(path, robot, dropped))
        return
    checker: _Checker | _ClipChecker
    if isinstance(settings, SceneData):
        checker = _ClipChecker(path, settings, dropped)
    else:
        checker = _Checker(path, settings)
    for origin, record in read_records(path, settings):
        try:
            if not isinstance(record, dict):
                raise BadRow(f"a row must be an object with named columns, not {record!r:.80}.")
            if checked := checker.check(record, origin):
                yield checked
        except BadRow as error:
            raise UserError(f"{origin}: {error}") from None


class _Checker:
    """For the rows of one file."""

    def __init__(self, path: Place, settings: DataSettings) -> None:
        self._settings, self._names = settings, Names(settings)
        self._folder = path.absolute().parent
        self._root = _root(settings, self._folder)
        others = (*self._names.media["image"], *self._names.media["video"], "media")
        self._may_hold_paths = layout_columns(settings) | set(map(column_key, others))

    def check(self, record: dict[str, Any], origin: str) -> Checked:
        row = with_conversation(Row(record), self._folder, self._settings)
        columns = plain(row.values)
        media = Attachments(row, self._names, self._root)
        prompt, replies, reference = self._divide(row, media)
        _check_prompt(prompt)
        tools = read_tools(row.get("tools"))
        example = Example(prompt, columns, plain(reference), origin, replies or (), tools)
        return self._hashed(example, media.identities)

    def _divide(self, row: Row, media: Attachments) -> Divided:
        if isinstance(self._settings, PairData):
            return for_preference(row, self._names, media, self._settings)
        if isinstance(self._settings, ReplyData):
            return for_imitation(row, self._names, media, self._settings.supervise)
        return for_sampling(row, self._names, media)

    def _hashed(self, example: Example, media: list[str]) -> Checked:
        asked = as_turns(example.prompt, "user")
        replies = [as_turns(reply, "assistant") for reply in example.replies]
        if len(replies) == 1:
            asked = asked + replies[0][:-1]
        columns = example.columns
        if media:  # its identities stand for paths, which may be absolute
            asked, replies = _placeless(asked), [_placeless(reply) for reply in replies]
            columns = {
                k: v for k, v in columns.items() if column_key(k) not in self._may_hold_paths
            }
        question = _encoded([asked, example.tools, media])
        answers = _encoded(replies) if replies else b""
        rest = _canonical([example.reference, columns]).encode(errors="surrogatepass")
        return Checked(example, xxhash.xxh3_64_intdigest(question), question + answers + rest)


class _ClipChecker:
    """For a generator's rows of one file, or of a folder of captioned media."""

    def __init__(self, path: Place, settings: SceneData, dropped: Counter[str]) -> None:
        path, named = path.absolute(), getattr(settings, "tar_path", None)
        beside = path.parent / (path.name.removesuffix(".gz").rpartition(".")[0] + ".tar")
        tar = locate(named, "data.tar_path") if named else beside
        root = _root(settings, path if path.is_dir() else path.parent)
        self._rows = ClipRows(settings, root, str(tar), dropped)
        self._references = Names(settings).response
        columns = chain(media_columns(settings), *control_columns(settings).values())
        self._may_hold_paths = {"tar_path", *map(column_key, columns)}

    def check(self, record: dict[str, Any], origin: str) -> Checked | None:
        row, columns = Row(record), plain(record)
        if (found := self._rows.read(row)) is None:
            return None
        prompt, clips = found
        reference = plain(row.get(*self._references))
        example = Example(prompt, columns, reference, origin, clips=clips)
        # A clip is one question whatever its caption, so that it is never on both sides.
        question = _encoded(sorted(clip["identity"] for clip in clips) or prompt)
        taught = _encoded([prompt, [(clip["identity"], clip.get("windows")) for clip in clips]])
        if controls := clips and clips[0].get("controls"):
            taught += _encoded([part["identity"] for part in controls.values()])
        others = {k: v for k, v in columns.items() if column_key(k) not in self._may_hold_paths}
        rest = _canonical(others).encode(errors="surrogatepass")
        return Checked(example, xxhash.xxh3_64_intdigest(question), taught + rest)


def _root(settings: DataSettings, folder: Place) -> str:
    root = settings.media_root and locate(settings.media_root, "data.media_root")
    return str(root or folder).rstrip("/") + "/"


def _encoded(value: Any) -> bytes:
    try:
        return _canonical(value).encode()
    except UnicodeError:
        raise BadRow("the text has half of a character, as from a cut emoji. Mend it.") from None


def _check_prompt(prompt: str | Messages) -> None:
    turns = as_turns(prompt, "user")
    if all(map(is_blank, [turn for turn in turns if turn["role"] == "user"] or turns)):
        raise BadRow("the prompt is empty. Fill it in, or remove the row.")


def _placeless(chat: Messages) -> Messages:
    return [
        turn
        if isinstance(turn["content"], str)
        else turn | {"content": [(part["type"], part.get("text")) for part in turn["content"]]}
        for turn in chat
    ]
