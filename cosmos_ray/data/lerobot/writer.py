"""Write a LeRobot v3.0 data set that opens at every moment, an episode at a time."""

import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from cosmos_ray.data.json_files import read_document
from cosmos_ray.data.lerobot import encoding, summary
from cosmos_ray.data.lerobot.folder import INFO, Folder, read_table
from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place, names_in
from cosmos_ray.storage.copies import drafted

FILES_IN_A_CHUNK = 1000
EPISODES_IN_A_LIST = 100  # a file of meta/episodes, which is written anew for each of them
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA, _LIST = f"data/{_FILE}.parquet", f"meta/episodes/{_FILE}.parquet"
_VIDEO = "videos/{video_key}/" + _FILE + ".mp4"


class Writer:
    """Each episode has files of its own, and counts once it is listed. One writer to a folder."""

    def __init__(self, root: Place, fps: int, robot_type: str) -> None:
        if not 1 <= fps <= 1000 or fps % 1:
            raise UserError(f"{root}: fps must be a whole number from 1 to 1000, not {fps}.")
        self._root, self._fps, self._robot_type = root, int(fps), robot_type
        self.episodes = self._frames = 0
        self._features: dict[str, Any] = {}
        self._tasks: dict[str, int] = {}
        self._stats: dict[str, summary.Summary] = {}
        self._last_list: list[dict[str, Any]] = []
        if (root / INFO).is_file():
            self._resume()
        elif root.is_file() or any(
            name[0] != "." and (name != "meta" or names_in(root / name)) for name in names_in(root)
        ):
            raise self._occupied()

    def add(self, task: str, frames: Mapping[str, np.ndarray]) -> None:
        """By feature: bytes [T, H, W, 3] for a camera, numbers [T, D] or [T], or truths [T]."""
        origin = f"{self._root}, episode {self.episodes}"
        if not isinstance(task, str) or len(task) > 4096:
            raise UserError(f"{origin}: its task must be a text of at most 4096 characters.")
        arrays = encoding.checked(frames, origin)
        tasks = self._tasks | {task: self._tasks.get(task, len(self._tasks))}
        steps = np.arange(length := len(next(iter(arrays.values()))), dtype=np.int64)
        seconds, index = (steps / self._fps).astype(np.float32), np.full_like(steps, self.episodes)
        counters = seconds, steps, index, self._frames + steps, np.full_like(steps, tasks[task])
        arrays |= zip(encoding.COUNTERS, counters, strict=True)
        self._require_features(arrays, origin)
        entry = {"episode_index": self.episodes, "tasks": [task], "length": length}
        entry |= self._write_episode({name: arrays[name] for name in self._features}, length)
        self._write_table("meta/tasks.parquet", encoding.task_table([*tasks]))
        listed = _place(self.episodes // EPISODES_IN_A_LIST)
        entry |= _under("meta/episodes", listed)
        rows = pyarrow.Table.from_pylist([*self._last_list, entry]).select([*entry])
        self._write_table(_LIST.format(**listed), rows)
        self._count(entry)
        self._write_totals()

    def close(self) -> None:
        """Reads the numbers once more, since exact quantiles cannot be had from the episodes'."""
        if not self.episodes:
            return
        names = [name for name, each in self._features.items() if each["dtype"] != "video"]
        files = (self._root / _DATA.format(**_place(at)) for at in range(self.episodes))
        table = pyarrow.concat_tables(read_table(file, names) for file in files)
        for name in names:
            values = table[name].combine_chunks()
            flat = values if self._features[name]["shape"] == [1] else values.flatten()
            rows = flat.to_numpy(zero_copy_only=False).reshape(len(table), -1)
            self._stats[name] = summary.of_numbers(rows)
        self._write_totals()

    def _resume(self) -> None:
        info = Folder(self._root / INFO).info
        self._features = {
            name: encoding.feature(each.dtype, each.shape, self._fps)
            for name, each in info.features.items()
        }
        if (info.fps, info.robot_type) != (self._fps, self._robot_type):
            raise UserError(
                f"{self._root} holds episodes of {info.robot_type} at {info.fps:g} fps, not of "
                f"{self._robot_type} at {self._fps}. Record into another folder."
            )
        layout = info.codebase_version, info.data_path, info.chunks_size
        films = [
            (each.info, self._features[name].get("info")) for name, each in info.features.items()
        ]
        if layout != ("v3.0", _DATA, FILES_IN_A_CHUNK) or any(a != b for a, b in films):
            raise self._occupied()
        stats = [f"stats/{name}/{key}" for name in self._features for key in summary.NAMES]
        lists = (self._root / _LIST.format(**_place(number)) for number in itertools.count())
        for file in itertools.takewhile(lambda each: each.is_file(), lists):
            for entry in read_table(file, None, stats).to_pylist():
                own = {"episode_index": self.episodes} | _under("data", _place(self.episodes))
                if not entry.keys() >= {*stats} or any(entry.get(key) != own[key] for key in own):
                    raise self._occupied()
                self._count(entry)
        if read_document(self._root / INFO, None).get("total_episodes", 0) > self.episodes:
            raise self._occupied()

    def _occupied(self) -> UserError:
        return UserError(f"{self._root} holds something other than a recording. Name a new folder.")

    def _require_features(self, arrays: dict[str, np.ndarray], origin: str) -> None:
        given = {
            n: encoding.feature(a.dtype.name, a.shape[1:], self._fps) for n, a in arrays.items()
        }
        if not self._features:
            self._features = given
            self._write_totals()  # which marks the folder as a recording
        for name in self._features | given:
            if (new := _in_words(given.get(name))) != (old := _in_words(self._features.get(name))):
                raise UserError(
                    f"{origin}: {name} is {new}, but {old} in the data set. Record into another "
                    "folder."
                )

    def _write_episode(self, arrays: dict[str, np.ndarray], length: int) -> dict[str, Any]:
        """Gives the columns that say where it lies, and its statistics."""
        place, numbers = _place(self.episodes), {}
        stats: dict[str, Any] = {}
        entry = _under("data", place)
        entry |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + length}
        for name, values in arrays.items():
            if values.ndim == 4:
                with self._new(_VIDEO.format(video_key=name, **place)) as file:
                    encoding.write_film(file, values, self._fps)
                times = {"from_timestamp": 0.0, "to_timestamp": length / self._fps}
                entry |= _under(f"videos/{name}", place | times)
                stats |= _under(f"stats/{name}", summary.of_pictures(values))
            else:
                numbers[name] = encoding.column(values)
                stats |= _under(f"stats/{name}", summary.of_numbers(values))
        self._write_table(_DATA.format(**place), pyarrow.table(numbers))
        return entry | stats

    def _count(self, entry: dict[str, Any]) -> None:
        self.episodes, self._frames = self.episodes + 1, self._frames + entry["length"]
        self._tasks.setdefault(entry["tasks"][0], len(self._tasks))
        self._last_list = [*self._last_list, entry] if self.episodes % EPISODES_IN_A_LIST else []
        for name in self._features:
            own = {key: entry[f"stats/{name}/{key}"] for key in summary.NAMES}
            self._stats[name] = (
                summary.merged(self._stats[name], own) if name in self._stats else own
            )

    def _write_totals(self) -> None:
        filmed = any(each["dtype"] == "video" for each in self._features.values())
        info = {
            "codebase_version": "v3.0",
            "fps": self._fps,
            "features": self._features,
            "total_episodes": self.episodes,
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_IN_A_CHUNK,
            "data_files_size_in_mb": 100,  # LeRobot's defaults, for when its tools repack the files
            "video_files_size_in_mb": 200,
            "data_path": _DATA,
            "video_path": _VIDEO if filmed else None,
            "robot_type": self._robot_type,
            "splits": {"train": f"0:{self.episodes}"},
        }
        for name, content in (("meta/stats.json", self._stats), (INFO, info)):
            if content:
                with self._new(name) as file:
                    file.write_text(json.dumps(content, indent=4))

    def _write_table(self, name: str, table: Any) -> None:
        with self._new(name) as file:
            pyarrow.parquet.write_table(table, file)

    @contextmanager
    def _new(self, name: str) -> Iterator[Path]:
        with drafted(self._root) as draft:
            (draft / name).parent.mkdir(parents=True)
            yield draft / name


def _place(number: int) -> dict[str, Any]:
    chunk, file = divmod(number, FILES_IN_A_CHUNK)
    return {"chunk_index": chunk, "file_index": file}


def _under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _in_words(feature: dict[str, Any] | None) -> str:
    return f"{feature['dtype']} {feature['shape']}" if feature else "absent"
