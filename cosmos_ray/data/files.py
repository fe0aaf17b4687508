"""Which files a data setting means: one file, a pattern, a folder's split, or a Hub data set."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from cosmos_ray.config.clips import SceneData
from cosmos_ray.config.data import DataSettings, DataSource
from cosmos_ray.data.captioned import sources_in, unread_in
from cosmos_ray.data.lerobot import folder as lerobot
from cosmos_ray.data.manifest import MANIFEST, is_manifest
from cosmos_ray.data.readers import READERS
from cosmos_ray.data.references import media_kind
from cosmos_ray.errors import UserError
from cosmos_ray.hub import HUB_NAME, download
from cosmos_ray.storage import Place, locate, matching, walk
from cosmos_ray.storage.text import suffix_of

MAX_PATTERN_NAMES = 100_000
HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_NOT_ROWS = re.compile(
    r"(dataset_infos?|dataset_dict|state|wdinfo|_info|sizes)\.json"
    r"|(readme|license)(\.\w+)?|.*\.(md|py|pyc|yaml)",
    re.IGNORECASE,
)


def training_files(
    source: DataSettings, key: str = "data", say: Callable[[str], None] | None = None
) -> list[Place]:
    found, folder = _candidates(source, key, source)
    if folder is None:
        if source.split:
            raise UserError(f"{key}.split has no effect: {source.path} names the files already.")
        return found
    named = _of_split(found, folder, source.split or "train", key)
    note = _unread(source, found, folder, bool(named))
    if not named and (
        source.split or any(_of_split(found, folder, s, key) for s in HELD_OUT_SPLITS)
    ):
        error = _no_split(source.split or "train", found, folder, key)
        raise UserError(f"{error} {note}") if note else error
    if note and say:
        say(f"warning: {key}.path: {note}")
    return named or found


def _unread(source: DataSettings, found: list[Place], folder: Place, by_split: bool) -> str:
    """Tells of captioned clips that neither training nor any split would take."""
    if getattr(source, "clips", 0) != 1 or source.reader:
        return ""
    splits = [_word(split) for split in (source.split or "train", "train", *HELD_OUT_SPLITS)]
    read = [f for f in found if not by_split or any(s.search(_within(folder, f)) for s in splits)]
    if (first := next(files := unread_in(folder, read), None)) is None:
        return ""
    count = f"{1 + sum(1 for _ in files)} captioned files are left out, such as {first}."
    if not media_kind(first.name):
        return f"{count} If it is a picture or a video, convert it to PNG or MP4."
    names = ", ".join(_within(folder, file) for file in read[:4])
    return f"{count} It is outside {names}: move it, or name its folder in data.mixture."


def validation_files(source: DataSource, training: DataSettings) -> list[Place]:
    """Empty where the training data has no held-out split, and no other data is named."""
    key = "rl.validation.data"
    subset = source.subset or training.subset
    inherited = DataSource(path=training.path, subset=subset, split=source.split)
    found, folder = _candidates(source if source.path else inherited, key, training)
    if folder is not None:
        for split in [source.split] if source.split else HELD_OUT_SPLITS:
            if named := _of_split(found, folder, split, key):
                return named
    if source.split:
        raise _no_split(source.split, found, folder or found[0].parent, key)
    return found if source.path or (source.subset and folder is None) else []


def _candidates(
    source: DataSource, key: str, reading: DataSettings
) -> tuple[list[Place], Place | None]:
    """All the data files, and their folder if a split is still to be chosen from it."""
    assert source.path is not None
    if getattr(reading, "robot", None):
        return [lerobot.find(source, key)], None
    path = locate(source.path, f"{key}.path")
    if path.is_file():
        return [path], None
    if not path.exists():
        if matches := _matches(str(path), key):
            return matches, None
        if suffix_of(path) in (*READERS, ".txt") or not HUB_NAME.fullmatch(source.path):
            raise UserError(f"{key}.path: there is no file or folder {source.path}.")
        path = _download(source, key, reading)
    if source.subset and (path / source.subset).is_dir():
        path /= source.subset
    if not reading.reader and lerobot.has_episodes(path):
        raise UserError(
            f"{key}.path: {source.path} is a LeRobot data set. Train on it with policy_sft; or "
            "with flow_sft, and set data.robot.preset to droid or libero, or data.robot={} for "
            "another robot."
        )
    files = sorted(_walk(path, reading), key=lambda file: str(file).split("/"))
    if isinstance(reading, SceneData) and not reading.reader:
        asked = (source.split, reading.split)
        splits = {*HELD_OUT_SPLITS, *(split.lower() for split in asked if split)}
        files = sources_in(path, files, reading, splits)
    if not files:
        raise UserError(f"{key}.path: {source.path} has no {', '.join(READERS)} file.")
    # Beside other data files, a tar is an archive of their media.
    return [file for file in files if suffix_of(file) != ".tar"] or files, path


def _matches(pattern: str, key: str) -> list[Place]:
    """Every name that braces spell out must exist: a missing shard would go unnoticed."""
    names = list(itertools.islice(_spelled_out(pattern), MAX_PATTERN_NAMES + 1))
    if len(names) > MAX_PATTERN_NAMES:
        raise UserError(f"{key}.path: the braces give over {MAX_PATTERN_NAMES} names. Use *.")
    files: list[Place] = []
    for name in names:
        found = matching(locate(name))
        if not found and len(names) > 1:
            raise UserError(f"{key}.path: there is no file {name}.")
        files += found
    return list(dict.fromkeys(files))


def _spelled_out(pattern: str) -> Iterator[str]:
    """The names that a shell makes of `{a,b}` and `{08..11}`."""
    if not (braces := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, listed = braces.groups()
    if listed:
        choices: Iterable[str] = listed.split(",")
    else:
        width = max(len(end) if end.startswith("0") else 0 for end in (first, last))
        step = 1 if int(first) <= int(last) else -1
        choices = (str(n).zfill(width) for n in range(int(first), int(last) + step, step))
    for choice in choices:
        yield from _spelled_out(pattern[: braces.start()] + choice + pattern[braces.end() :])


def _walk(top: Place, reading: DataSettings) -> Iterator[Place]:
    any_kind, suffixes = bool(reading.reader), _suffixes(reading)
    for folder, folders, files in walk(top):
        folders[:] = [child for child in folders if not child.startswith(".")]
        if MANIFEST in files and not any_kind and is_manifest(folder / MANIFEST):
            # The files around it are its conversations.
            folders[:] = [child for child in folders if (folder / child / MANIFEST).is_file()]
            files = [MANIFEST]
        for file in files:
            readable = not media_kind(file) if any_kind else suffix_of(Path(file)) in suffixes
            if readable and not file.startswith(".") and not _NOT_ROWS.fullmatch(file):
                yield folder / file


def _suffixes(reading: DataSettings) -> list[str]:
    return [*READERS, *[".txt"] * isinstance(reading, SceneData)]


def _download(source: DataSource, key: str, reading: DataSettings) -> Place:
    assert source.path is not None
    within = f"{source.subset}/" if source.subset else ""
    tables = [suffix for suffix in _suffixes(reading) if suffix != ".tar"]
    # Shards are large, and read only if alone. Clips may be in any file.
    rounds = [[""]] if getattr(reading, "clips", 0) else [tables, [".tar", ".tgz"]]
    for suffixes in rounds:
        patterns = [f"{within}*{suffix}{gz}" for suffix in suffixes for gz in ("", ".gz")]
        folder = download(source.path, f"{key}.path", repo_type="dataset", allow_patterns=patterns)
        if any(suffix_of(file) in tables for file in _walk(folder / within, reading)):
            break
    if source.subset and not (folder / source.subset).is_dir():
        raise UserError(f"{key}.subset: {source.path} has no folder {source.subset}.")
    return folder


def _of_split(files: list[Place], folder: Place, split: str, key: str) -> list[Place]:
    word = _word(split)
    named = [file for file in files if word.search(_within(folder, file))]
    subsets = sorted({_within(folder, file.parent) for file in named})
    if len(subsets) > 1:
        raise UserError(
            f"{key}.subset: choose one of {', '.join(subsets)}; each has a {split} split."
        )
    return named


def _word(split: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z]){re.escape(split)}(ing)?(?![a-z])", re.IGNORECASE)


def _no_split(split: str, files: list[Place], folder: Place, key: str) -> UserError:
    names = ", ".join(_within(folder, file) for file in files[:8])
    return UserError(f"{key}.split: no file is named for the split {split}; there are {names}.")


def _within(folder: Place, path: Place) -> str:
    return os.path.relpath(str(path), str(folder))
