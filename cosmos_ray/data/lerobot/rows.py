"""A row for each stretch of an episode. Only numbers are read here, and no picture."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow
import xxhash
from scipy.spatial.transform import Rotation

from cosmos_ray.config.conventions import COSMOS3, Conventions
from cosmos_ray.config.robot import RobotData
from cosmos_ray.data.lerobot.features import require_features
from cosmos_ray.data.lerobot.folder import Episode, Folder, read_table
from cosmos_ray.errors import UserError
from cosmos_ray.models.robots import spaces
from cosmos_ray.models.robots.stretch import Stretch
from cosmos_ray.protocols.batch import Example
from cosmos_ray.storage import Place


def read_stretches(
    info: Place, robot: RobotData, dropped: Counter[str]
) -> Iterator[tuple[Example, int, bytes]]:
    """Each with a hash of its episode, which is held out whole, and with its content."""
    folder, rules = Folder(info), robot.conventions()
    step, tasks, size_of = require_features(robot, folder), folder.tasks(), cache(_size)
    if not gripper_is_command(robot, folder):
        stored = rules.model_copy(update={"gripper": "same"})
    else:
        stored = rules
    sensed, cameras = robot.state or (), robot.cameras or ()
    for episode, row, table in _tables(folder, robot, [*robot.actions, *sensed]):
        origin = f"{episode.data}, episode {episode.index}"
        commands, state, asked = (
            _numbers(table, names, folder, origin)[::step]
            for names in (robot.actions, sensed, ["task_index"])
        )
        if len(commands) < 2:
            dropped["episodes of one frame"] += 1
            continue
        if unknown := {*asked[:, 0]} - tasks.keys():
            raise UserError(f"{origin}: its task_index {min(unknown):g} is not among the tasks.")
        actions, state = _in_model_space(commands, state, stored, rules, origin)
        files = [episode.videos.get(name, (episode.data, row)) for name in cameras]
        sizes = [(size_of(file), place) for file, place in files]
        content = json.dumps([episode.index, sizes]).encode() + actions.tobytes() + state.tobytes()
        question = xxhash.xxh3_64_intdigest(content)
        spans = _spans(asked[:, 0], rules.action_chunk_size, filmed=rules.family == COSMOS3)
        # Validation takes a held-out episode's first row, which should not always be its opening.
        turn = question % len(spans)
        for first, starts, own in spans[turn:] + spans[:turn]:
            history = np.arange(first + 1 - rules.state_rows, first + starts).clip(min=0)
            stretch = Stretch(
                starts,
                own,
                actions[first : first + starts + rules.action_chunk_size],
                state[history] if rules.state_rows else state[:0],
                [_camera(name, episode, row, first, step, folder) for name in cameras],
            )
            task = tasks[int(asked[first, 0])]
            columns = {"episode_index": episode.index, "frame_index": first * step}
            example = Example(task, columns, None, origin, clips=[stretch.as_part()])
            yield example, question, json.dumps([question, first, task]).encode()


def gripper_is_command(robot: RobotData, folder: Folder) -> bool:
    """LIBERO is published both with the simulator's -1 and 1, and with the model's 1 and 0."""
    if robot.stored_gripper != "auto" or robot.gripper != "signed":
        return robot.stored_gripper != "model"
    for episode, _, table in _tables(folder, robot, names := robot.actions[-1:]):
        origin = f"{episode.data}, episode {episode.index}"
        if (abs(_numbers(table, names, folder, origin)[:, -1] - 0.5) > 0.501).any():
            return True
    return False


def _spans(tasks: np.ndarray, chunk: int, filmed: bool) -> list[tuple[int, int, int]]:
    """Each stretch's first frame, starts and own frames. They are even, and have one task each.

    A window may run past the episode's end, unless its video is learnt too.
    """
    starts = max(len(tasks) - chunk * filmed, 1)
    count, changes = math.ceil(starts / chunk), np.flatnonzero(np.diff(tasks[:starts])) + 1
    edges = sorted({*(starts * at // count for at in range(count + 1)), *changes.tolist()})
    return [
        (first, end - first, (end if end < starts else len(tasks)) - first)
        for first, end in itertools.pairwise(edges)
    ]


def _tables(
    folder: Folder, robot: RobotData, columns: Sequence[str]
) -> Iterator[tuple[Episode, int, Any]]:
    """Each episode, its first row in its file, and its rows."""
    for file, episodes in itertools.groupby(folder.episodes(robot.cameras or ()), lambda e: e.data):
        table = read_table(file, [*columns, "episode_index", "task_index"], ["frame_index"])
        owners, frames = _numbers(table, ["episode_index"], folder, str(file))[:, 0], None
        if "frame_index" in table.column_names:  # GR00T's data sets have only the rows' order
            frames = _numbers(table, ["frame_index"], folder, str(file))[:, 0]
        found = zip(*np.unique(owners, return_index=True, return_counts=True), strict=True)
        places = {index: (int(row), count) for index, row, count in found}
        for episode in episodes:
            own = places.get(episode.index, (0, 0)) if folder.shares_files else (0, len(table))
            row, count = own
            mixed = folder.shares_files and (owners[row : row + count] != episode.index).any()
            skips = frames is not None and (np.diff(frames[row : row + count]) != 1).any()
            if count != episode.length or mixed or skips:
                raise UserError(
                    f"{file}: episode {episode.index} should have {episode.length} frames in "
                    f"order, and has {count}{' out of order' * bool(count == episode.length)}."
                )
            yield episode, row, table.slice(row, count)


def _numbers(table: Any, names: Sequence[str], folder: Folder, origin: str) -> np.ndarray:
    parts = [np.zeros((len(table), 0))]
    for name in names:
        feature = folder.info.features.get(name)
        width = math.prod(feature.shape) if feature else 1
        try:
            values = table[name].combine_chunks()
            while hasattr(values, "flatten") and hasattr(values, "value_lengths"):
                if len(values.value_lengths().unique()) > 1:
                    raise ValueError
                values = values.flatten()
            flat = values.cast(pyarrow.float64()).to_numpy(zero_copy_only=False)
            parts.append(flat.reshape(len(table), width))
        except (ValueError, pyarrow.ArrowException):
            raise UserError(f"{origin}: {name} must have {width} numbers in each row.") from None
        if not (sound := (abs(parts[-1]) < 1e30).all(axis=1)).all():
            raise UserError(f"{origin}: {name} is not finite in its row {sound.argmin()}. Mend it.")
    return np.hstack(parts)


def _in_model_space(
    commands: np.ndarray, state: np.ndarray, stored: Conventions, rules: Conventions, origin: str
) -> tuple[np.ndarray, np.ndarray]:
    if rules.action_space == "midtrain" and state.shape[1] < rules.state_width:
        turns = Rotation.from_euler("xyz", state[:, 3:6]).as_quat()
        state = np.hstack([state[:, :3], turns, state[:, 6:]])
    try:
        actions = spaces.from_commands(commands, state, stored)
        state = spaces.from_state(state, rules) if state.size else actions[:0]
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    return actions.astype(np.float32), state.astype(np.float32)


def _camera(
    name: str, episode: Episode, row: int, first: int, step: int, folder: Folder
) -> dict[str, Any]:
    if name not in episode.videos:
        return {"path": str(episode.data), "column": name, "row": row + first * step, "step": step}
    (file, begins), period = episode.videos[name], step / folder.info.fps
    return {"path": str(file), "time": begins + first * period, "period": period}


def _size(file: Place) -> int:
    if not file.is_file():
        raise UserError(f"There is no file {file}. Copy the data set again.")
    return file.stat().st_size
