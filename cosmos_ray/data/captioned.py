"""A generator's rows that are in no table: media beside caption files, and lists of prompts."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from cosmos_ray.config.clips import SceneData
from cosmos_ray.data.clips import media_columns
from cosmos_ray.data.columns import Records, Row, caption_columns, names_a_layout
from cosmos_ray.data.controls import control_in, controls_beside
from cosmos_ray.data.json_files import read_document
from cosmos_ray.data.references import media_kind
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import column_key
from cosmos_ray.storage import Place, text, walk

# Where a folder has such files, all else in it is what they name.
_INDEXES = (r"video_dataset_file\.jsonl(\.gz)?", r"metadata\.(jsonl|csv|parquet)")
_DOWNLOAD_LOG = re.compile(r"(\d+)(_stats\.json|\.parquet)")  # of img2dataset and video2dataset
_STRUCTURED = ("subjects", "background_setting", "cinematography", "temporal_caption")
_NO_CLIP = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".tar", ".md")

Listing = Iterator[tuple[Place, list[Place]]]


def sources_in(
    top: Place, files: list[Place], settings: SceneData, splits: set[str]
) -> list[Place]:
    """Those of a folder's `files` that hold rows, or else its folders of captioned media."""
    for index in _INDEXES:
        if own := [file for file in files if re.fullmatch(index, file.name, re.IGNORECASE)]:
            return own
    pairs = list(_listing(top))
    beside, names = {file for _, each in pairs for file in each}, set(files)
    files = [file for file in files if file not in beside and not _is_log(file, names)]
    lists = [file for file in files if text.suffix_of(file) == ".txt"]
    tables = [file for file in files if text.suffix_of(file) != ".txt"]
    if beside:  # a caption file may have outlived its clip
        tables, lists = [file for file in tables if not _is_object(file, settings)], []
    if (found := tables or ([] if settings.clips else lists)) or not pairs or settings.clips == 2:
        return found
    folders = {file.parent for file, _ in pairs} - {top}
    inside = sorted({os.path.relpath(str(folder), str(top)).split("/")[0] for folder in folders})
    # Without another split beside it, a folder named train may well show trains.
    return [top / name for name in inside] if splits & {*map(str.lower, inside)} else [top]


def unread_in(top: Place, sources: Sequence[Place]) -> Iterator[Place]:
    """Captioned files that none of `sources` gives. A table answers for all of its folder."""
    tables = tuple({f"{each.parent}/" for each in sources if text.suffix_of(each) in _NO_CLIP})
    folders = tuple(f"{each}/" for each in sources)
    if f"{top}/" in tables:
        return
    for folder, names, captions in _folders(top):
        if f"{folder}/".startswith(tables):
            continue
        is_read = f"{folder}/".startswith(folders)
        known = {stem for name in names if media_kind(name) for stem in _stems(name)}
        for name in (name for name in names if captions.keys() & _stems(name)):
            if media_kind(name):
                yield from [folder / name] * (not is_read)
            elif text.suffix_of(folder / name) not in _NO_CLIP and _stems(name)[0] not in known:
                yield folder / name


def read_captioned(path: Place, settings: SceneData) -> Records:
    """A folder at any depth, or one media file."""
    # A .json may name the video that its picture was cut from.
    others = media_columns(settings) if settings.clips == 1 else []
    for file, beside in _listing(path) if path.is_dir() else [(path, _beside(path))]:
        if not (column := getattr(settings, f"{media_kind(file.name)}_column")):
            continue
        if not beside and control_in(file.name):
            continue
        if not beside:
            raise UserError(
                f"{file}: it has no caption. Write one in {_stems(file.name)[0]}.txt beside it, "
                "or move it out of the folder."
            )
        kinds = {text.suffix_of(each): each for each in beside}
        documents = [read_document(kinds[".json"], settings.encoding)] if ".json" in kinds else []
        words = ".txt" in kinds and text.read_text(kinds[".txt"], encoding=settings.encoding)
        row = _without(captioned(documents, words or "", settings), others)
        controls = dict(controls_beside(file.absolute(), settings))
        yield str(file), _without(row, list(controls)) | controls | {column: str(file)}


def captioned(documents: Sequence[Any], words: str, settings: SceneData) -> dict[str, Any]:
    """The row that a clip's .json and .txt files make. The words of the .txt come first."""
    row: dict[str, Any] = {}
    for document in documents:
        is_row = isinstance(document, dict) and (
            names_a_layout(document, settings) or not Row(document).get(*_STRUCTURED)
        )
        row |= document if is_row else {settings.prompt_column: document}
    if not words.strip():
        return row
    return _without(row, caption_columns(settings)[:1]) | {settings.prompt_column: words.strip()}


def _without(row: dict[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    keys = {*map(column_key, columns)}
    return {name: value for name, value in row.items() if column_key(name) not in keys}


def read_prompts(path: Place, settings: SceneData) -> Records:
    for number, line in enumerate(text.lines(path, settings.encoding), 1):
        if "\0" in line:
            raise UserError(f"{path}, line {number}: not plain text. Save the file as UTF-8.")
        if prompt := line.strip():
            yield f"{path}, line {number}", {settings.prompt_column: prompt}


def _folders(top: Place) -> Iterator[tuple[Place, list[str], dict[str, list[Place]]]]:
    """Each with its files, and its caption files by stem, in an order no file system changes."""
    for folder, folders, files in walk(top):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        names = sorted(name for name in files if not name.startswith("."))
        captions: dict[str, list[Place]] = {}
        for name in names:
            if name.lower().endswith((".txt", ".json")):
                captions.setdefault(_stems(name)[0], []).append(folder / name)
        yield folder, names, captions


def _listing(top: Place) -> Listing:
    """Each media file with its caption files."""
    for folder, names, captions in _folders(top):
        videos = {_stems(name)[0] for name in names if media_kind(name) == "video"}
        for name in names:
            kind, stems = media_kind(name), _stems(name)
            is_thumbnail = kind == "image" and stems[0] in videos and name not in captions
            if kind and not is_thumbnail:
                yield folder / name, [file for stem in stems for file in captions.get(stem, ())]


def _beside(file: Place) -> list[Place]:
    """Its caption files, without listing a folder that may be huge."""
    ends = ("txt", "TXT", "json", "JSON")
    names = [f"{stem}.{end}" for stem in _stems(file.name) for end in ends]
    return [each for name in names if (each := file.parent / name).is_file()]


def _stems(name: str) -> tuple[str, str]:
    """The caption of clip.mp4 is in clip.txt or in clip.mp4.txt."""
    return name.rpartition(".")[0], name


def _is_log(file: Place, names: set[Place]) -> bool:
    found = _DOWNLOAD_LOG.fullmatch(file.name)
    return found is not None and file.parent / f"{found[1]}_stats.json" in names


def _is_object(file: Place, settings: SceneData) -> bool:
    is_json = text.suffix_of(file) == ".json"
    return is_json and not next(text.chunks(file, settings.encoding), "").lstrip().startswith("[")
