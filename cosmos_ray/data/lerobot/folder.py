"""A LeRobot data set, v2 or v3, as its `meta` folder describes it."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from cosmos_ray.config.data import DataSource
from cosmos_ray.config.validate import checked
from cosmos_ray.data.json_files import parse_json, read_document
from cosmos_ray.errors import UserError
from cosmos_ray.hub import HUB_NAME, download
from cosmos_ray.storage import Place, files_in, locate, names_in, text

M = TypeVar("M", bound=BaseModel)

INFO = "meta/info.json"
MAX_FILE_ROWS = 2**24  # whose numbers are in memory at once
_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")


class Feature(BaseModel):
    dtype: str
    shape: list[NonNegativeInt] = []
    info: Any = None
    video_info: Any = None  # its name in early releases

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")

    @property
    def is_depth_map(self) -> bool:
        blocks = [each for each in (self.info, self.video_info) if isinstance(each, dict)]
        return any(each.get("video.is_depth_map") or each.get("is_depth_map") for each in blocks)

    @property
    def size(self) -> tuple[int, int]:
        """A camera's width and height. Its channels may come first or last."""
        first = len(self.shape) == 3 and self.shape[0] <= 4 < self.shape[2]
        height, width, *_ = *self.shape[first:], 0, 0
        return width, height


class Info(BaseModel):
    codebase_version: Annotated[str, Field(pattern=r"^[vV]?[23]\.\d+$")]
    fps: Annotated[float, Field(ge=1, le=1000)]
    features: dict[str, Feature]
    data_path: str
    video_path: str | None = None
    chunks_size: PositiveInt = 1000
    robot_type: Any = None
    splits: dict[str, Any] | None = None


class _Entry(BaseModel, extra="allow"):
    episode_index: NonNegativeInt
    length: NonNegativeInt


class _Task(BaseModel):
    task_index: int
    task: Annotated[str, Field(max_length=4096)] | None


@dataclass(frozen=True)
class Episode:
    index: int
    length: int
    data: Place
    videos: dict[str, tuple[Place, float]]  # by camera: its file, and its first frame's second


def has_episodes(folder: Place) -> bool:
    return (folder / INFO).is_file() and "codebase_version" in text.read_text(folder / INFO)


def find(source: DataSource, key: str) -> Place:
    """The data set's `meta/info.json`."""
    name, within = str(source.path), f"{source.subset}/" if source.subset else ""
    top = locate(name, f"{key}.path")
    if on_hub := not top.exists() and HUB_NAME.fullmatch(name):
        top = _fetched(name, key, f"*{INFO}")  # before all else, which may be terabytes
    elif not top.exists():
        raise UserError(f"{key}.path: there is no folder {name}.")
    if not (top / within / INFO).is_file():
        if inside := [each for each in names_in(top) if (top / each / INFO).is_file()]:
            raise UserError(f"{key}.subset: choose one of {', '.join(inside)}, in {name}.")
        raise UserError(
            f"{key}.path: {name} has no {within}{INFO}. Name a LeRobot data set's folder, or set "
            "data.robot to null."
        )
    return (_fetched(name, key, f"{within}*") if on_hub else top) / within / INFO


@functools.cache
def _fetched(name: str, key: str, pattern: str) -> Path:
    return download(name, f"{key}.path", repo_type="dataset", allow_patterns=[pattern])


class Folder:
    def __init__(self, info: Place) -> None:
        self.root, self.info = info.parent.parent, _checked(Info, read_document(info, None), info)
        self.shares_files = self.info.codebase_version.lstrip("vV")[0] == "3"

    def tasks(self) -> dict[int, str]:
        if self.shares_files:
            # Pandas has saved the words as its index, which older releases left unnamed.
            rows = read_table(file := self.root / "meta/tasks.parquet").to_pylist()
            found = ((file, {"task": row.get("__index_level_0__")} | row) for row in rows)
        else:
            found = self._lines("meta/tasks.jsonl")  # type: ignore[assignment]
        tasks = (_checked(_Task, row, origin) for origin, row in found)
        return {each.task_index: each.task or "" for each in tasks}

    def episodes(self, cameras: tuple[str, ...] = ()) -> Iterator[Episode]:
        """Where there are several splits, those of `train`."""
        filmed = [name for name in cameras if self.info.features[name].dtype == "video"]
        wanted, seen = self._training(), set()
        for origin, row in self._entries():
            entry = _checked(_Entry, row, origin)
            if (index := entry.episode_index) in seen:
                raise UserError(f"{origin}: episode {index} is listed twice. Remove one.")
            seen.add(index)
            if index in wanted and entry.length:
                videos = {name: self._video(name, entry, origin) for name in filmed}
                data = self._file(self.info.data_path, self._fields("data", entry, origin))
                yield Episode(index, entry.length, data, videos)

    def _training(self) -> range:
        # A lone split's range is often stale, and LeRobot itself never reads it.
        if len(splits := self.info.splits or {}) < 2:
            return range(2**63)
        if not (ends := re.fullmatch(r"(\d{1,18}):(\d{1,18})", str(splits.get("train")))):
            raise UserError(f'{self.root / INFO}: splits needs a range such as "train": "0:90".')
        return range(int(ends[1]), int(ends[2]))

    def _entries(self) -> Iterator[tuple[Any, Any]]:
        if not self.shares_files:
            yield from self._lines("meta/episodes.jsonl")
            return
        for name in files_in(folder := self.root / "meta/episodes"):
            if name.endswith(".parquet") and not Path(name).name.startswith("."):
                for row in read_table(file := folder / name).to_pylist():
                    yield file, row

    def _lines(self, name: str) -> Iterator[tuple[str, Any]]:
        if not (file := self.root / name).is_file():
            raise UserError(f"There is no file {file}. Copy the data set again.")
        for number, line in enumerate(text.lines(file, "utf-8"), 1):
            if line.strip():
                yield (origin := f"{file}, line {number}"), parse_json(line, origin)

    def _video(self, name: str, entry: _Entry, origin: Any) -> tuple[Place, float]:
        fields = self._fields(f"videos/{name}", entry, origin) | {"video_key": name}
        begins = _cell(entry, f"videos/{name}/from_timestamp", origin) if self.shares_files else 0
        return self._file(self.info.video_path or "", fields), begins

    def _fields(self, kind: str, entry: _Entry, origin: Any) -> dict[str, Any]:
        if not self.shares_files:
            index = entry.episode_index
            return {"episode_index": index, "episode_chunk": index // self.info.chunks_size}
        names = ("chunk_index", "file_index")
        return {name: int(_cell(entry, f"{kind}/{name}", origin)) for name in names}

    def _file(self, template: str, fields: dict[str, Any]) -> Place:
        name = _FIELD.sub(lambda m: str(fields.get(m[1], "{")).zfill(int(m[2] or 0)), template)
        if not name or re.search(r"[{}\0]|^/|(^|/)\.\.(/|$)", name):
            raise UserError(
                f"{self.root / INFO}: {template!r:.200} must name a file inside the data set, "
                f"by {' and '.join(fields)}."
            )
        return self.root / name


def read_table(file: Place, columns: list[str] | None = None, optional: Sequence[str] = ()) -> Any:
    """Without `columns`, all but the episodes' statistics, which are large."""
    import pyarrow.parquet  # 40 MiB, which a reader of text should not pay

    try:
        with file.open("rb") as raw, pyarrow.parquet.ParquetFile(raw) as table:
            names = table.schema_arrow.names
            if missing := [name for name in columns or () if name not in names]:
                raise UserError(f"{file} has no column {missing[0]}.")
            if table.metadata.num_rows > MAX_FILE_ROWS:
                raise UserError(f"{file} has over {MAX_FILE_ROWS} rows. Split it.")
            usual = [name for name in names if not name.startswith("stats/")]
            wanted = [*(columns or usual), *(name for name in optional if name in names)]
            return table.read([*dict.fromkeys(wanted)], use_threads=False)
    except (OSError, pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{file}: cannot be read: {error}. Copy the data set again.") from None


def _cell(entry: _Entry, column: str, origin: Any) -> float:
    if not isinstance(value := getattr(entry, column, None), int | float) or not 0 <= value < 1e12:
        raise UserError(f"{origin}: episode {entry.episode_index} has {value!r:.80} as {column}.")
    return value


def _checked(kind: type[M], values: Any, origin: Any) -> M:
    try:
        return checked(kind, values)
    except UserError as error:
        raise UserError(f"{origin}: {error} LeRobot v2 and v3 are read.") from None
