"""From a file's record to a checked example, and the hashes that recognise it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from cosmos_ray.config.data import DataSettings, PairData, ReplyData
from cosmos_ray.data.attachments import Attachments
from cosmos_ray.data.columns import BadRow, Names, Row, layout_columns, plain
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


def read_checked(path: Place, settings: DataSettings) -> Iterator[Checked]:
    checker = _Checker(path, settings)
    for origin, record in read_records(path, settings):
        try:
            yield checker.check(record, origin)
        except BadRow as error:
            raise UserError(f"{origin}: {error}") from None


class _Checker:
    """For the rows of one file."""

    def __init__(self, path: Place, settings: DataSettings) -> None:
        self._settings, self._names = settings, Names(settings)
        self._folder = path.absolute().parent
        root = settings.media_root and locate(settings.media_root, "data.media_root")
        self._root = str(root or self._folder).rstrip("/") + "/"
        others = (*self._names.media["image"], *self._names.media["video"], "media")
        self._may_hold_paths = layout_columns(settings) | set(map(column_key, others))

    def check(self, record: Any, origin: str) -> Checked:
        if not isinstance(record, dict):
            raise BadRow(f"a row must be an object with named columns, not {record!r:.80}.")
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
        try:
            question = _canonical([asked, example.tools, media]).encode()
            answers = _canonical(replies).encode() if replies else b""
        except UnicodeError:
            raise BadRow(
                "the text has half of a character, as from a cut emoji. Mend it."
            ) from None
        rest = _canonical([example.reference, columns]).encode(errors="surrogatepass")
        return Checked(example, xxhash.xxh3_64_intdigest(question), question + answers + rest)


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
