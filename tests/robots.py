"""LeRobot data sets in either layout, and recipes that train a tiny policy on them."""

import io
import itertools
import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from PIL import Image

from cosmos_ray.video import write_video
from tests.support import ROOT, write_rows

FRONT = "observation.images.front"
DROID_CAMERAS = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
_PATHS = {
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def colour(episode, frame, camera=0):
    return 20 + 10 * (frame % 22), 30 + 50 * (episode % 4), 40 + 80 * camera


def episodes_of(cameras=(FRONT,), lengths=(11, 6, 9), size=(32, 32), **widths):
    """Random numbers, and pictures of one `colour`. `widths` are by feature."""
    rng, widths = np.random.default_rng(0), widths or {"action": 3, "observation.state": 3}
    episodes = []
    for index, length in enumerate(lengths):
        episode = {"task": [f"Task {index % 2}."] * length}
        for name, width in widths.items():
            episode[name] = rng.normal(np.arange(width), 0.5, (length, width)).astype(np.float32)
        for camera, name in enumerate(cameras):
            colours = np.array([colour(index, at, camera) for at in range(length)], np.uint8)
            episode[name] = np.tile(colours[:, None, None], (1, size[1], size[0], 1))
        episodes.append(episode)
    return episodes


def libero_episodes(gripper=(-1, 1), **more):
    cameras = [f"observation.images.{name}" for name in ("image", "wrist_image")]
    episodes = episodes_of(cameras, action=7, **{"observation.state": 8}, **more)
    for actions in (episode["action"] for episode in episodes):
        actions[:, 3:6] -= np.arange(3, 6)
        actions[:, 6] = np.where(actions[:, 6] < 6, *gripper)
    return episodes


def droid_episodes(**more):
    widths = {"action.joint_position": 7, "action.gripper_position": 1}
    state = {"joint_positions": 7, "gripper_position": 1, "cartesian_position": 6}
    widths |= {f"observation.state.{name}": width for name, width in state.items()}
    # In the order of their names, which is not that of the picture.
    return episodes_of([f"observation.image.{c}" for c in sorted(DROID_CAMERAS)], **widths | more)


def joined(episodes, *names):
    return np.vstack([np.hstack([episode[name] for name in names]) for episode in episodes])


def write_episodes(root, episodes, version="v3.0", pictures="video", fps=10, **info):
    """A chunk of v2.1 has two episodes, and so has a file of v3."""
    shared, (data_path, video_path) = version == "v3.0", _PATHS[version]
    tasks = [*dict.fromkeys(task for episode in episodes for task in episode["task"])][::-1]
    arrays = {name: values for name, values in episodes[0].items() if name != "task"}
    features = {
        name: {"dtype": pictures if values.ndim == 4 else "float32", "shape": values.shape[1:]}
        for name, values in arrays.items()
    }
    filmed = [name for name, feature in features.items() if feature["dtype"] == "video"]
    entries = [{"episode_index": at, "length": len(e["task"])} for at, e in enumerate(episodes)]
    for file, group in itertools.groupby(range(len(episodes)), lambda at: at // (1 + shared)):
        group = list(group)
        fields = {"chunk_index": 0, "file_index": file}
        fields |= {"episode_chunk": file // 2, "episode_index": file}
        table = pyarrow.concat_tables(_table(episodes[at], at, tasks, filmed) for at in group)
        write_table(root / data_path.format(**fields), table)
        for name in filmed:
            path = root / video_path.format(video_key=name, **fields)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_video(path, np.concatenate([episodes[at][name] for at in group]), fps, 10)
        for at in group if shared else ():
            begins = sum(entries[before]["length"] for before in range(group[0], at)) / fps
            entries[at] |= {f"videos/{name}/from_timestamp": begins for name in filmed}
            for kind in ("data", *(f"videos/{name}" for name in filmed)):
                entries[at] |= {f"{kind}/chunk_index": 0, f"{kind}/file_index": file}
    (meta := root / "meta").mkdir()
    tasks = [{"task_index": at, "task": task} for at, task in enumerate(tasks)]
    if shared:
        write_table(meta / "tasks.parquet", pyarrow.Table.from_pylist(tasks))
        file = meta / "episodes/chunk-000/file-000.parquet"
        write_table(file, pyarrow.Table.from_pylist(entries))
    else:
        write_rows(meta / "tasks.jsonl", tasks)
        write_rows(meta / "episodes.jsonl", entries)
    usual = {"codebase_version": version, "fps": fps, "features": features, "chunks_size": 2}
    usual |= {"data_path": data_path, "video_path": video_path}
    (meta / "info.json").write_text(json.dumps(usual | info, indent=1))
    return root


def _table(episode, index, tasks, filmed):
    count = len(episode["task"])
    columns = {"episode_index": [index] * count, "frame_index": range(count)}
    columns["task_index"] = [tasks.index(task) for task in episode["task"]]
    for name, values in episode.items():
        if name == "task" or name in filmed:
            continue
        if values.ndim == 4:
            columns[name] = [{"bytes": _png(frame), "path": None} for frame in values]
        else:  # LeRobot stores one number without a list around it
            columns[name] = values[:, 0] if values.shape[1] == 1 else list(values)
    return pyarrow.table(columns)


def _png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_table(file, table):
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, file, row_group_size=4)


def write_blank_policy(folder):
    """The quickstart's model with action layers. It has no weights, and its codec needs none."""
    shutil.copytree(ROOT / "recipes/models/shapes", folder)
    config = json.loads((file := folder / "transformer/config.json").read_text())
    config |= {"action_gen": True, "action_dim": 12, "num_embodiment_domains": 32}
    file.write_text(json.dumps(config | {"hidden_size": 64, "num_hidden_layers": 2}))
    return folder


def policy_recipe(folder, checkpoint, data, **robot):
    small = {"action_chunk_size": 4, "image_height": 32, "resolution": "256", "num_steps": 2}
    blank = not any(checkpoint.rglob("*.safetensors"))
    return {
        "algorithm": "flow_sft",
        "job": {"name": "policy", "output_dir": str(folder / "run")},
        "cluster": {"device": "cpu"},
        "model": {"path": str(checkpoint), "from_scratch": blank},
        "data": {"path": str(data), "robot": small | robot},
        "trainer": {"threads": 1},
        "rl": {"max_steps": 2, "batch_per_replica": 1, "optimizer": {"lr": 0.003}},
    }


def write_policy_recipe(folder, checkpoint, data, **robot):
    recipe = policy_recipe(folder, checkpoint, data, **robot)
    (folder / "policy.yaml").write_text(json.dumps(recipe))
    return str(folder / "policy.yaml")


def matrix_of(vector):
    """The rotation about it, by its length."""
    x, y, z = map(float, vector)
    return torch.tensor([[0, -z, y], [z, 0, -x], [-y, x, 0]]).double().matrix_exp().numpy()


def as_libero_has_them(commands):
    return np.array([[*a[:3], *matrix_of(a[3:6]).T[:2].flat, (1 - a[6]) / 2] for a in commands])
