"""The user's own lists of words and phrases."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

import regex

from cosmos_ray.errors import UserError
from cosmos_ray.inference.guardrails.base import Finding
from cosmos_ray.inference.guardrails.settings import BLOCKLIST_FLAG
from cosmos_ray.storage import Place, locate
from cosmos_ray.storage.text import open_bytes, text_in

MAX_CHARACTERS = 2**22

# No space marks these scripts' words (or, in Korean, their endings), so a character is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Line_Break=Complex_Context}"
_BETWEEN_WORDS = r'\s\p{Cc}\p{Pd}_*,;"\u201c\u201d'
_WORD_OR_SIGN = regex.compile(
    rf"(?V1)[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+|[^{_BETWEEN_WORDS}]"
)
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
_COMMENT = re.compile(r"(^|\s)#.*")
_BULLET = re.compile(r"^\s*([\u2022\u25e6\u25aa\u00b7+]|\d{1,3}[.)])\s+(?=\S)")
_CELL_BORDERS = ",;\t\uff0c\uff1b\u3001"

Words = tuple[str, ...]


class Blocklist:
    def __init__(self, files: Iterable[str]) -> None:
        self.entries: dict[Words, str] = {}  # each with its spelling in the file
        for name in files:
            self.entries |= _read(locate(name, BLOCKLIST_FLAG))
        self._lengths: dict[str, set[int]] = defaultdict(set)  # by first word
        for entry in self.entries:
            self._lengths[entry[0]].add(len(entry))

    def __call__(self, text: str) -> Finding:
        words = _words(text)
        for start, word in enumerate(words):
            for length in sorted(self._lengths.get(word, ())):
                if entry := self.entries.get(words[start : start + length]):
                    return False, f'contains "{entry}"'
        return True, ""


def _words(text: str) -> Words:
    folded = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()
    # Turkish pairs its two i's with other capitals than casefold does.
    folded = folded.replace("i\u0307", "i").replace("\u0131", "i").replace("\u2019", "'")
    return tuple(_WORD_OR_SIGN.findall(unicodedata.normalize("NFKC", folded)))


def _read(file: Place) -> dict[Words, str]:
    entries = dict(_entries(file))
    if not entries:
        raise UserError(f"{BLOCKLIST_FLAG}: {file} lists nothing. Write one word or phrase a line.")
    return entries


def _entries(file: Place) -> Iterator[tuple[Words, str]]:
    for number, line in enumerate(_text_of(file).splitlines(), 1):
        entry = _BULLET.sub("", _COMMENT.sub("", line)).strip(_CELL_BORDERS + " ").strip()
        words = _words(entry)
        if problem := _problem_with(entry, words):
            raise UserError(f"{BLOCKLIST_FLAG}: {file}, line {number}: {entry[:60]!r} {problem}.")
        if words:
            yield words, entry


def _problem_with(entry: str, words: Words) -> str:
    """Such lines would block nothing, or nearly everything, and nobody would be told."""
    if any(border in entry for border in _CELL_BORDERS):
        return "looks like several entries. Write one a line, without commas, semicolons or tabs"
    if "\ufffd" in entry:
        return "has lost a character, as a file does that is opened in the wrong encoding"
    if re.match(r'[\[{]\s*"', entry):
        return "looks like JSON. Write one word or phrase a line"
    if regex.search(r"^\*+\w|\w\*+$", entry):
        return "looks like a wildcard. List each form of the word instead"
    if words and regex.fullmatch(r"\p{P}+", "".join(words)):
        return "is only punctuation. Write one word or phrase a line"
    return ""


def _text_of(file: Place) -> str:
    try:
        with open_bytes(file) as raw:
            return text_in(raw, str(file), MAX_CHARACTERS)
    except OSError as error:
        raise UserError(
            f"{BLOCKLIST_FLAG}: cannot read {file} ({error.strerror or error}). Name a text file "
            "that every node can read."
        ) from None
    except UserError as error:
        raise UserError(f"{BLOCKLIST_FLAG}: {error}") from None
