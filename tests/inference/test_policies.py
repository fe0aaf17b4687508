"""A policy's conventions, against values that the tests write out."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cosmos_ray.config.sections import ModelSource
from cosmos_ray.errors import UserError
from cosmos_ray.inference.policies.conventions import conventions_of
from cosmos_ray.models.cosmos3 import prompts
from cosmos_ray.models.cosmos3.card import Card
from cosmos_ray.models.cosmos3.layout import positions
from cosmos_ray.models.robots.cameras import joined
from cosmos_ray.models.robots.transforms import commands_of, observation_of
from cosmos_ray.protocols.flow import FlowRow, Track
from tests.serving.server import droid_observation

QUARTER_TURN = [0, 1, 0, -1, 0, 0]  # about z: the first two columns of its matrix
JOINTS, GRIPPER = "observation/joint_position", "observation/gripper_position"


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "model").mkdir()

    def read(files=(), edge=False, **asked):
        for name, content in dict(files).items():
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / "model" / name).write_bytes(text.encode())
        transformer = {"hidden_act": "relu2" if edge else "silu"}
        return conventions_of(Card(ModelSource(path=str(tmp_path / "model")), transformer), asked)

    return read


def test_flags_beat_a_file_which_beats_the_checkpoint_which_beats_the_preset(rules, tmp_path):
    assert rules() is None
    upstream = {
        "policy": {"domain_name": "droid_lerobot", "conditioning_fps": 10, "action_chunk_size": 8}
    }
    ours = {"action_chunk_size": 12, "guidance": 2, "num_steps": 5}
    files = {"checkpoint.json": upstream, "cosmos_ray_policy.json": ours}
    files["mine.yaml"] = "\ufeffGuidance: 4\r\n\r\nnum-steps: 6\r\n"
    found = rules(files, file=str(tmp_path / "model/mine.yaml"), num_steps="7")
    assert (found.fps, found.action_chunk_size, found.guidance, found.num_steps) == (10, 12, 4, 7)
    assert (found.gripper, found.format_prompt_as_json) == ("inverted", False)
    assert rules(edge=True).guidance_interval == (960, 1001)


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"family": "os:system"}, "cannot name code"),
        ({"Family": "mine.py:Policy"}, "cannot name code"),
        ({"action-stats-path": "/stats.json"}, "inside the checkpoint"),
        ({"action_stats_path": "../stats.json"}, "inside the checkpoint"),
        ({"preset": "droid", "camera_key": "a"}, "Did you mean camera_keys"),
        ({"preset": "aloha"}, "no preset aloha"),
        ({"preset": "libero", "action_stats_path": "cosmos_ray_policy.json"}, "q01 and q99"),
        ({"preset": "droid", "action_scale": [1]}, "8 numbers"),
    ],
)
def test_a_checkpoints_bad_conventions_are_named(rules, own, cause):
    with pytest.raises(UserError, match=cause):
        rules({"cosmos_ray_policy.json": own})


@pytest.mark.parametrize(
    ("method", "expected"), {"meanstd": 5, "minmax": 25, "quantile": 4}.items()
)
def test_state_is_normalised_and_actions_come_back(rules, method, expected):
    lists = {"mean": [1], "std": [2], "min": [-20], "max": [10], "q01": [1], "q99": [3]}
    own = {"domain_name": "av", "state_keys": "q", "action_stats_path": "s.json"}
    found = rules(
        {"s.json": {"global": lists}, "cosmos_ray_policy.json": own}, action_normalization=method
    )
    assert commands_of(np.array([[2.0]]), {}, found).item() == expected
    sent = {"q": expected, "prompt": "", "observation/image": np.zeros((4, 4, 3), np.uint8)}
    assert observation_of(sent, found, 0).state.item() == 2


def test_the_later_statistics_win_in_either_form(rules, tmp_path):
    own = {"domain_name": "av", "action_stats_path": "s.json", "action_normalization": None}
    files = {"s.json": {"min": [0], "max": [4]}, "cosmos_ray_policy.json": own}
    assert rules(files).action_scale == (2,)
    numbers = {"action_offset": [0], "action_scale": [7], "raw_action_dim": 1}
    assert rules(**numbers).action_scale == (7,)
    (tmp_path / "cosmos_ray_policy.json").write_text(json.dumps(numbers))
    card = Card(ModelSource(path=str(tmp_path / "model")), {})
    assert conventions_of(card, {}, adapter=str(tmp_path)).action_scale == (7,)
    assert conventions_of(card, {"action_normalization": "none"}, str(tmp_path)).action_scale == ()
    with pytest.raises(UserError, match="no statistics"):
        conventions_of(card, {"action_normalization": "meanstd"}, str(tmp_path))
    assert conventions_of(card, {}, str(tmp_path)).action_normalization == "meanstd"
    named = numbers | {"action_normalization": "minmax"}
    (tmp_path / "cosmos_ray_policy.json").write_text(json.dumps(named))
    for same in ("auto", "MinMax"):
        kept = conventions_of(card, {"action_normalization": same}, str(tmp_path))
        assert kept.action_scale == (7,)
    (tmp_path / "cosmos_ray_policy.json").write_text('{"action_normalization": "none"}')
    assert conventions_of(card, numbers, str(tmp_path)).action_scale == (7,)
    with pytest.raises(UserError, match="is none"):
        rules(**numbers, action_normalization="none")
    for cause, lists in {"two lists": ([], []), "negative": ([1], [0])}.items():
        with pytest.raises(UserError, match=cause):
            rules({"s.json": dict(zip(("min", "max"), lists, strict=True))})


def test_droids_gripper_is_inverted_both_ways_and_its_newest_state_counts(rules):
    history = {JOINTS: np.arange(21).reshape(3, 7), GRIPPER: np.array([0, 0.5, 0.25])}
    state = observation_of(droid_observation() | history, rules(preset="droid"), 0).state
    assert state.tolist() == [[*range(14, 21), 0.75]]
    assert commands_of(state, {}, rules(preset="droid")).tolist() == [[*range(14, 21), 0.25]]
    longer = observation_of(
        droid_observation() | history, rules(preset="droid", history_length=4), 0
    )
    assert longer.state[:, -1].tolist() == [1, 1, 0.5, 0.75]


def test_relative_poses_are_chained_from_the_arms_own(rules):
    found, half = rules(preset="droid", action_space="midtrain"), 0.5**0.5
    pose = {"observation/eef_pos": [1, 2, 3], "observation/eef_quat": [0, 0, half, half]}
    sent = droid_observation() | pose
    state = observation_of(sent, found, 0).state
    np.testing.assert_allclose(state, [[1, 2, 3, *QUARTER_TURN, 0.75]], atol=1e-6)
    moves = np.array([[1, 0, 0, *QUARTER_TURN, 1], [1, 0, 0, 2, 0, 0, 0, 3, 0, 0]])
    expected = [[1, 3, 3, 0, 0, 1, 0, 0], [0, 3, 3, 0, 0, 1, 0, 1]]
    np.testing.assert_allclose(commands_of(moves, sent, found), expected, atol=1e-6)


def test_libero_gets_an_axis_and_angle_and_a_signed_gripper(rules):
    found = rules(preset="libero", action_normalization="none")
    commands = commands_of(np.array([[1, 2, 3, *QUARTER_TURN, 1]]), {}, found)
    np.testing.assert_allclose(commands, [[1, 2, 3, 0, 0, np.pi / 2, -1]], atol=1e-6)


def test_cameras_are_laid_out_as_in_training_under_any_keys(rules):
    sent = {key: np.full((180, 320, 3), n, np.uint8) for n, key in enumerate("abc", 1)}
    found = rules(preset="droid", camera_keys=["c", "a", "b"], state_keys=[])
    whole = joined(observation_of(sent | {"prompt": b"Pick."}, found, 0).images, found)
    assert whole.shape == (540, 640, 3)
    assert (
        (whole[:358] == 3).all()
        and (whole[362:, :318] == 1).all()
        and (whole[362:, 322:] == 2).all()
    )
    ready = {"observation/image": whole, "prompt": ""}
    assert np.array_equal(joined(observation_of(ready, found, 0).images, found), whole)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({JOINTS: np.zeros(6)}, r"joint_position \[6\]"),
        ({JOINTS: [np.nan] * 7}, "finite"),
        ({GRIPPER: "open"}, "finite"),
        ({"observation/wrist_image_left": np.zeros((3, 8, 8), np.uint8)}, r"uint8 \[3, 8, 8\]"),
        ({"observation/wrist_image_left": np.zeros((8, 8, 3))}, "float64"),
        ({"observation/wrist_image_left": np.zeros((0, 8, 3), np.uint8)}, "too narrow"),
        ({"prompt": None}, "prompt"),
    ],
)
def test_a_bad_observation_is_named(rules, change, cause):
    with pytest.raises(UserError, match=cause):
        observation_of(droid_observation() | change, rules(preset="droid"), 0)


def test_the_state_stands_at_the_first_frames_time_and_leaves_the_moves_theirs():
    config = {
        "unified_3d_mrope_temporal_modality_margin": 0,
        "latent_patch_size": 2,
        "base_fps": 24,
    }
    config |= {"unified_3d_mrope_reset_spatial_ids": True, "enable_fps_modulation": True}

    def times(lead):
        track = Track("action", torch.zeros(2, lead + 4), (True,) * (lead + 4), 24, lead=lead)
        return positions(FlowRow((), (track,)), SimpleNamespace(**config))[0].tolist()

    assert times(1) == [0, *times(0)] == [0, 0.25, 0.5, 0.75, 1]


def test_droids_prompt_is_sentences():
    assert prompts.for_action_as_text("Pick.", "concat_view", 736, 544, 33, 15, "Two rows.") == (
        "Pick. This video contains concatenated views from multiple camera perspectives. Two rows. "
        "The video is 2.0 seconds long and is of 15 FPS. This video is of 544x736 resolution."
    )
