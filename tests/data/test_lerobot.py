"""From a LeRobot data set to the rows of a step, against the arrays that were written."""

import itertools
import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from cosmos_ray.algorithms.flow_sft import FlowSFTRecipe
from cosmos_ray.config.conventions import PRESETS
from cosmos_ray.config.validate import validate
from cosmos_ray.controller.robot import policy_files, with_conventions, with_measured_statistics
from cosmos_ray.data.dataset import load_dataset
from cosmos_ray.data.lerobot import statistics
from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.episodes import EpisodeEncoder
from tests import robots
from tests.robots import FRONT, colour, episodes_of, joined, matrix_of, write_episodes
from tests.support import Transcriber

STATE, RAW = "observation.state", {"action_normalization": "none"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return robots.write_blank_policy(tmp_path_factory.mktemp("blank") / "model")


class Planned:
    """The part of a run's plan that concerns its data."""

    def __init__(self, folder, values):
        said = Transcriber()
        recipe = with_conventions(validate(FlowSFTRecipe, values), said)
        data = load_dataset(recipe.data, recipe.rl.validation, lambda _: True, folder, said)
        self.recipe = with_measured_statistics(recipe, data.training, said)
        self.robot, self.said = self.recipe.data.robot, said.text
        self.examples, self.held_out = (
            [each for chunk in rows.entries() for each in rows.read(chunk["offset"])]
            if rows
            else []
            for rows in (data.training, data.validation)
        )

    def windows(self, draws=1):
        """Each one's episode and first frame, as its picture tells them, and its fields."""
        encoder = EpisodeEncoder(self.recipe.model, self.recipe.data, 0)
        for key, example in itertools.product(range(draws), self.examples):
            batch = encoder.encode(example, key)
            (fields,) = batch.fetch(batch.rows).values()
            red, green, _ = map(int, fields["media"].frames[0, 0, 0])
            yield round((green - 30) / 50), round((red - 20) / 10), fields


@pytest.fixture
def plan(tmp_path_factory, model):
    def planned(data, changes=(), **robot):
        folder = tmp_path_factory.mktemp("plan")
        values = robots.policy_recipe(folder, model, data, **robot)
        for section, more in dict(changes).items():
            values[section] |= more
        return Planned(folder, values)

    return planned


def moves_in(fields):
    (track,) = fields["recordings"]
    assert not track.latents[track.width :].any()
    return track.latents[: track.width].T


@pytest.mark.parametrize("pictures", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_every_layout_gives_every_window_as_it_was_written(plan, tmp_path, version, pictures):
    episodes, seen = episodes_of(), set()
    episodes[0]["task"][5:] = ["Another."] * 6
    planned = plan(write_episodes(tmp_path, episodes, version, pictures), **RAW)
    for index, first, fields in planned.windows(draws=9):
        seen.add((index, first))
        episode = episodes[index]
        expected = [episode[STATE][first], *episode["action"][first : first + 4]]
        assert np.array_equal(moves_in(fields), expected)
        error = fields["media"].frames.astype(int) - episode[FRONT][first : first + 5]
        assert abs(error).max() <= 3 * (pictures == "video")
        assert fields["prompt"] == episode["task"][first]
    assert seen == {(at, n) for at, e in enumerate(episodes) for n in range(len(e["task"]) - 4)}


def test_a_folders_name_tells_nothing(plan, tmp_path):
    droid = write_episodes(tmp_path / "libero_v2.1", robots.droid_episodes(lengths=[5]))
    other = write_episodes(tmp_path / "droid_v3", episodes_of(lengths=[5]), "v2.1")
    assert [plan(each).robot.domain_name for each in (droid, other)] == ["droid_lerobot", "robot"]
    with pytest.raises(UserError, match=r"data\.subset: choose one of droid_v3, libero_v2"):
        plan(tmp_path)
    assert plan(tmp_path, {"data": {"subset": "droid_v3"}}).robot.raw_action_dim == 3
    with pytest.raises(UserError, match=r"is a LeRobot data set.*data\.robot"):
        plan(other, {"data": {"robot": None}})
    with pytest.raises(UserError, match=r"has no meta/info\.json"):
        plan(other / "videos")


def test_droid_has_its_wrist_above_and_its_gripper_inverted(plan, tmp_path):
    (episode,) = episodes = robots.droid_episodes(lengths=[5], size=(32, 16))
    episode["task"] = ["Lift. | Raise. | "] * 5
    planned = plan(write_episodes(tmp_path, episodes, pictures="image"), image_height=24)
    found = [fields for _, _, fields in planned.windows(draws=8)]
    assert {fields["prompt"] for fields in found} == {"Lift.", "Raise."}
    state = joined(episodes, f"{STATE}.joint_positions", f"{STATE}.gripper_position")[:1]
    moves = joined(episodes, "action.joint_position", "action.gripper_position")[:4]
    expected = np.vstack([state, moves]) * ([1] * 7 + [-1]) + ([0] * 7 + [1])
    np.testing.assert_allclose(moves_in(found[0]), expected, atol=1e-6)
    blue = found[0]["media"].frames[0, :, :, 2]
    parts = blue[:16], blue[16:, :16], blue[16:, 16:]
    assert [{*part.flat} for part in parts] == [{colour(0, 0, n)[2]} for n in (2, 0, 1)]
    assert found[0]["recordings"][0].domain == 8 and not planned.robot.action_scale


def test_droids_poses_become_moves_in_the_hands_own_frame(plan, tmp_path):
    (episode,) = episodes = robots.droid_episodes(lengths=[5])
    root = write_episodes(tmp_path, episodes, pictures="image")
    ((_, _, fields),) = plan(root, action_space="midtrain").windows()
    poses = np.tile(np.eye(4), (5, 1, 1))
    for pose, numbers in zip(poses, episode[f"{STATE}.cartesian_position"], strict=True):
        roll, pitch, yaw = map(matrix_of, np.diag(numbers[3:]))
        pose[:3] = np.column_stack([yaw @ pitch @ roll, numbers[:3]])
    steps = [poses[0], *np.linalg.inv(poses[:4]) @ poses[1:]]
    grips = [episode[f"{STATE}.gripper_position"][0], *episode["action.gripper_position"][:4]]
    expected = np.hstack([[step[:3].T[[3, 0, 1]].ravel() for step in steps], 1 - np.array(grips)])
    np.testing.assert_allclose(moves_in(fields), expected, atol=1e-5)


@pytest.mark.parametrize("gripper", [(-1, 1), (1, 0)])
def test_libero_is_the_same_however_its_gripper_is_stored(plan, tmp_path, gripper):
    root = write_episodes(tmp_path, robots.libero_episodes(gripper), pictures="image")
    shown = [robots.as_libero_has_them(each["action"]) for each in robots.libero_episodes()]
    low, high = np.quantile(np.vstack(shown), [0.01, 0.99], axis=0)
    planned = plan(root, preset="libero")
    for index, first, fields in planned.windows():
        expected = 2 * (shown[index][first : first + 4] - low) / (high - low) - 1
        np.testing.assert_allclose(moves_in(fields), expected, atol=1e-5)
        assert fields["media"].frames[0, 0, :, 2].tolist() == [40] * 32 + [120] * 32
    assert planned.robot.domain_id == 5 and len(planned.examples) == 5


def test_a_short_episode_ends_with_an_arm_at_rest(plan, tmp_path):
    episodes = robots.libero_episodes(lengths=[3, 1])
    planned = plan(write_episodes(tmp_path, episodes, pictures="image"), preset="libero", **RAW)
    ((_, _, fields),) = planned.windows()
    expected = robots.as_libero_has_them([*(own := episodes[0]["action"]), [0] * 6 + [own[2, 6]]])
    np.testing.assert_allclose(moves_in(fields), expected, atol=1e-6)
    assert fields["media"].frames[:, 0, 0, 0].tolist() == [20, 30, 40, 40, 40]
    assert "shorter than a window" in planned.said and "1 episodes of one frame" in planned.said


def test_a_declared_embodiment_with_a_history_at_half_the_rate(plan, tmp_path):
    episodes = episodes_of(["side", "top"], [6, 14], arm=2, hand=1, joints=3)
    root = write_episodes(tmp_path, episodes, robot_type="SO-100")
    own = {"cameras": ["top"], "actions": ["hand", "arm"], "state": ["joints"]}
    planned = plan(root, **own, **RAW, fps=5, history_length=2, domain_name="Mine", domain_id=24)
    windows = {first: fields for index, first, fields in planned.windows(draws=9) if index}
    assert windows.keys() == {0, 2, 4}
    for first, fields in windows.items():
        state = episodes[1]["joints"][[max(first - 2, 0), first]]
        moves = joined(episodes[1:], "hand", "arm")[first : first + 8 : 2]
        assert np.array_equal(moves_in(fields), np.vstack([state, moves]))
        shown = episodes[1]["top"][first : first + 9 : 2]
        np.testing.assert_allclose(fields["media"].frames.astype(int), shown, atol=3)
    rules, bodies = map(json.loads, policy_files(planned.recipe).values())
    assert bodies == {"mine": {"domain_id": 24, "raw_action_dim": 3, "channels": []}}
    assert rules["camera_keys"] + rules["state_keys"] == ["observation/top", "observation/joints"]
    unnamed = plan(root, **own).robot
    assert (unnamed.domain_name, unnamed.domain_id) == ("so_100", 31)


def as_policy(planned, folder):
    """The changes for a run that starts from this one."""
    shutil.copytree(planned.recipe.model.path, folder)
    for name, text in policy_files(planned.recipe).items():
        (folder / name).write_text(text)
    return {"model": {"path": str(folder)}}


def test_features_that_end_alike_get_keys_of_their_own(plan, tmp_path):
    cameras, state = ["images.left.rgb", "images.right.rgb", "images.top"], ["a.pos", "b.pos"]
    episodes = episodes_of(cameras, [5], action=2, **dict.fromkeys(state, 1))
    first = plan(root := write_episodes(tmp_path / "set", episodes, pictures="image"), state=state)
    keys = [f"observation/{end}" for end in ("left.rgb", "right.rgb", "top", *state)]
    assert [*first.robot.camera_keys, *first.robot.state_keys] == keys
    assert plan(root, as_policy(first, tmp_path / "policy"), state=state).robot == first.robot


def test_a_presets_keys_follow_its_cameras(plan, tmp_path):
    root = write_episodes(tmp_path, robots.droid_episodes(lengths=[5]), pictures="image")
    names = robots.DROID_CAMERAS[::-1]
    robot = plan(root, cameras=[f"observation.image.{name}" for name in names]).robot
    assert robot.camera_keys == tuple(f"observation/{name}" for name in names)
    assert not robot.view_description  # which says that the wrist is above


def test_another_action_space_does_not_take_the_starting_policys_state(plan, tmp_path):
    root = write_episodes(tmp_path / "set", robots.droid_episodes(lengths=[5]), pictures="image")
    poses = plan(root, as_policy(plan(root), tmp_path / "joints"), action_space="midtrain")
    assert poses.robot.state_keys[:2] == ("observation/eef_pos", "observation/eef_quat")
    joints = plan(root, as_policy(poses, tmp_path / "poses"), action_space="joint_pos")
    assert [*joints.robot.state_keys] == PRESETS["droid"]["state_keys"]
    assert "warning" not in poses.said + joints.said


def test_a_huge_state_another_width_and_a_shrunk_picture_are_told(plan, tmp_path):
    (episode,) = episodes = episodes_of(lengths=[5], size=(64, 16))
    episode["action"][:, 1] = np.linspace(-0.01, 0.01, 5)
    episode[STATE][:, 1] = 3
    root = write_episodes(tmp_path, episodes, pictures="image")
    said = plan(root, domain_name="umi", image_height=256, action_normalization="minmax").said
    assert "its channel 1 about 300" in said
    assert "umi has actions of 10 channels, and these have 3" in said
    assert f"320 x 80 pixels of {FRONT}, shrunk from 1024 x 256" in said
    assert "warning" not in plan(root, state=[]).said


def test_depth_is_no_camera_unasked_and_frames_need_no_index(plan, tmp_path):
    episodes = episodes_of([FRONT, "top_depth", "range"], [5])
    root = write_episodes(tmp_path, episodes, "v2.1", "image")
    edited(INFO, '"range": {', '"range": {"info": {"video.is_depth_map": true},')(root)
    with_column("frame_index", None)(root)
    assert plan(root).robot.cameras == (FRONT,)
    assert plan(root, cameras=["range"]).robot.cameras == ("range",)


@pytest.mark.parametrize("method", ["meanstd", "minmax", "quantile"])
def test_statistics_are_numpys_of_the_training_episodes(plan, tmp_path, method):
    episodes = episodes_of(lengths=[11, 3, 9, 17])
    for episode in episodes:
        episode["action"][:, 1] = 0.3
    root, validating = write_episodes(tmp_path, episodes), {"validation": {"enabled": True}}
    planned = plan(root, {"rl": validating}, action_normalization=method)
    (held,) = (each.columns["episode_index"] for each in planned.held_out)
    assert {each.columns["episode_index"] for each in planned.examples} == {0, 1, 2, 3} - {held}
    shown = joined(episodes[:held] + episodes[held + 1 :], "action").astype(float)
    low, high = np.quantile(shown, [0, 1] if method == "minmax" else [0.01, 0.99], axis=0)
    expected = [(low + high) / 2, (high - low) / 2]
    expected = [shown.mean(axis=0), shown.std(axis=0)] if method == "meanstd" else expected
    found = [planned.robot.action_offset, planned.robot.action_scale]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert f"from {len(shown)} training frames; these channels never change: 1" in planned.said


def test_quantiles_of_many_frames_are_sampled_and_keep_a_rare_gripper(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_SAMPLED", 500)
    episodes = episodes_of(lengths=[2000], size=(16, 16), action=2)
    episodes[0]["action"][:] = np.column_stack([np.linspace(0, 1, 2000), np.arange(2000) == 7])
    robot = plan(write_episodes(tmp_path, episodes), action_chunk_size=64).robot
    np.testing.assert_allclose(robot.action_offset, [0.5, 0.5], atol=0.01)
    np.testing.assert_allclose(robot.action_scale, [0.49, 0.5], atol=0.01)


def test_given_statistics_are_not_measured(plan, tmp_path):
    root = write_episodes(tmp_path, episodes_of(lengths=[5]))
    (file := tmp_path / "mine.json").write_text('{"q01": [0, 1, 2], "q99": [2, 5, 8]}')
    robot = plan(root, action_stats_path=str(file)).robot
    assert (robot.action_offset, robot.action_scale) == ((1, 3, 5), (1, 2, 3))
    with pytest.raises(UserError, match=r"data\.robot\.action_stats_path: meanstd needs"):
        plan(root, action_stats_path=str(file), action_normalization="meanstd")


def test_only_the_training_split_is_read_and_a_mixture_has_one_rate(plan, tmp_path):
    splits = {"train": "1:3", "val": "0:1"}
    slow = write_episodes(tmp_path / "slow", episodes_of(), splits=splits)
    fast = write_episodes(tmp_path / "fast", episodes_of(lengths=[9]), "v2.1", fps=20)
    both = {"data": {"path": None, "mixture": [{"path": str(slow)}, {"path": str(fast)}]}}
    with pytest.raises(UserError, match=r"rates differ\. Set it to 10"):
        plan(slow, both)
    windows = list(plan(slow, both, fps=10).windows())
    assert [index for index, _, _ in windows] == [1, 2, 2, 0]
    reds = windows[-1][2]["media"].frames[:, 0, 0, 0]
    np.testing.assert_allclose(reds.astype(int), [20, 40, 60, 80, 100], atol=3)


def edited(name, old, new):
    def edit(root):
        (root / name).write_text((root / name).read_text().replace(old, new))

    return edit


def with_column(name, values):
    def edit(root):
        table = pyarrow.parquet.read_table(root / FIRST).drop_columns(name)
        robots.write_table(root / FIRST, table.append_column(name, [values]) if values else table)

    return edit


FIRST = "data/chunk-000/episode_000000.parquet"
FILM = f"videos/chunk-000/{FRONT}/episode_000000.mp4"
INFO, EPISODES, TASKS = "meta/info.json", "meta/episodes.jsonl", "meta/tasks.jsonl"
FAULTS = {
    r"info\.json: codebase_version.*v2 and v3": edited(INFO, "v2.1", "v1.6"),
    r"info\.json: fps": edited(INFO, '"fps": 10', '"fps": 0'),
    r"info\.json, line 3": edited(INFO, '"fps"', "fps"),
    r"info\.json: .* inside the data set": edited(INFO, '"data/', '"../data/'),
    r"episodes\.jsonl, line 2: length": edited(EPISODES, "6", "-6"),
    r"episodes\.jsonl, line 2: episode 0 is listed twice": edited(EPISODES, "1", "0"),
    r"0\.parquet: episode 0 should have 4 frames": edited(EPISODES, "5", "4"),
    r"0\.parquet, episode 0: its task_index 1 is not": edited(TASKS, ": 1", ": 7"),
    r"no file .*tasks\.jsonl": lambda root: (root / TASKS).unlink(),
    r"no file .*0\.mp4": lambda root: (root / FILM).unlink(),
    r"0\.parquet: cannot be read": lambda root: (root / FIRST).write_text("version https://git"),
    r"0\.parquet has no column action": with_column("action", None),
    r"0\.parquet.* out of order": with_column("frame_index", [0, 2, 1, 3, 4]),
    r"episode 0: action must have 3": with_column("action", [[1.0] * n for n in (2, 4, 3, 3, 3)]),
    r"action is not finite in its row 4": with_column("action", [[0.0] * 3] * 4 + [[np.nan] * 3]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_file_is_named(plan, tmp_path, cause):
    FAULTS[cause](write_episodes(tmp_path, episodes_of(lengths=[5, 6]), "v2.1"))
    with pytest.raises(UserError, match=cause):
        plan(tmp_path)


def test_a_video_that_is_damaged_or_too_short_is_named_and_skipped(plan, tmp_path):
    episodes = episodes_of(lengths=[5, 5])
    episodes[1][FRONT] = episodes[1][FRONT][:3]
    (write_episodes(tmp_path, episodes, "v2.1") / FILM).write_bytes(b"no film")
    planned = plan(tmp_path)
    encoder = EpisodeEncoder(planned.recipe.model, planned.recipe.data, 0)
    (damaged,), (short,) = (encoder.encode(each, 0).skipped for each in planned.examples)
    assert FILM in damaged and "episode_000001.mp4" in short and "no frame at 0.300 s" in short


@pytest.mark.parametrize(
    ("robot", "cause"),
    [
        ({"camera": "a"}, "no key camera. Did you mean cameras"),
        ({"cameras": ["observation.images.frnt"]}, f"Did you mean {FRONT}"),
        ({"preset": "droid"}, f"cameras: .* Choose from {FRONT}"),
        ({"preset": "libero", "cameras": [FRONT]}, "has 3 numbers .* libero takes 7"),
        ({"state": ["action", STATE]}, "state: .* has 6 numbers"),
        ({"camera_keys": ["a"], "state_keys": ["a"]}, "state_keys have a twice"),
        ({"fps": 4}, "has 10 frames a second, not 4"),
        ({"action_chunk_size": 6}, "four at a time"),
        ({"domain_id": 32}, "from 0 to 31"),
        ({"actions": ["action"] * 5}, "at most 12 channels"),
    ],
)
def test_a_setting_that_does_not_fit_the_data_is_named(plan, tmp_path, robot, cause):
    with pytest.raises(UserError, match=cause):
        plan(write_episodes(tmp_path, episodes_of(lengths=[5])), **robot)
