"""A tiny policy trains in this process, and `serve` and `generate` take its run's folder."""

import itertools
import json
import math
import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition
from PIL import Image
from safetensors.torch import load_file

from cosmos_ray.cli.main import main
from cosmos_ray.config.conventions import POLICY_FILE, PRESETS
from cosmos_ray.errors import UserError
from cosmos_ray.serving.messages import Act
from cosmos_ray.video import read_frames, write_video
from tests import cosmos3 as generation
from tests import robots, world
from tests.cosmos3 import footage
from tests.robots import (
    as_libero_has_them,
    episodes_of,
    libero_episodes,
    matrix_of,
    write_episodes,
    write_policy_recipe,
)
from tests.serving.server import Asked, bench, droid_observation, served
from tests.support import SHARED_DATA, Transcriber, history, train

pytestmark = pytest.mark.runs


def answers(model, *observations):
    with bench(model, "policy") as replica:
        return np.array([each.actions for each in Asked(replica, Act(observations, 0)).value()])


@pytest.mark.parametrize("name", ["video", "images"])
def test_what_lerobot_wrote_trains_a_policy_that_serve_answers_with(tmp_path, cosmos3, name):
    if not (data := SHARED_DATA / "lerobot-v3" / name).is_dir():
        pytest.skip("needs the data sets that LeRobot wrote")
    run = train(write_policy_recipe(tmp_path, cosmos3("edge"), data)).output_dir
    assert [0 < loss < math.inf for loss in history(run, "train/action_loss")] == [True] * 2
    sent = {"observation/image": footage(1, 64, 64)[0], "prompt": "t0"}
    raw = answers(served(run, policy={"action_normalization": "none"}), sent)
    assert raw.shape == (1, 4, 7) and raw.std() > 0.1
    # Each channel counts from 0 to 9.
    np.testing.assert_allclose(answers(served(run), sent), 4.5 + 4.5 * raw, atol=1e-5)


def test_pitfall_37_the_scheme_and_statistics_come_from_the_checkpoint(
    tmp_path, cosmos3, monkeypatch
):
    data = write_episodes(tmp_path / "data", episodes := libero_episodes())
    # Diffusers has no LIBERO, so this takes the action layers of another arm with ten channels.
    robot = {"preset": "libero", "domain_id": 7, "action_normalization": "meanstd"}
    run = train(write_policy_recipe(tmp_path, cosmos3("nano"), data, **robot)).output_dir
    shutil.rmtree(data)
    later = {"action_normalization": "minmax", "gripper": "same", "layout": "first_above"}
    monkeypatch.setitem(PRESETS, "libero", PRESETS["libero"] | later | {"guidance": 3})
    left, right = (footage(1, 32, 32, seed)[0] for seed in (1, 2))
    sent = {"observation/image": left, "observation/wrist_image": right, "prompt": "Lift it."}
    (found,) = answers(served(run), sent)

    pipeline = diffusers.Cosmos3OmniPipeline.from_pretrained(run / "export")
    pipeline.set_progress_bar_config(disable=True)
    pipeline.scheduler = type(pipeline.scheduler).from_config(
        pipeline.scheduler.config, flow_shift=5.0
    )
    picture = Image.fromarray(np.hstack([left, right]))
    action = CosmosActionCondition(
        "policy", 4, "bridge_orig_lerobot", 256, image=picture, view_point="concat_view"
    )
    sampling = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "latent"}
    noise = torch.Generator().manual_seed(0)
    made = pipeline("Lift it.", action=action, fps=10.0, generator=noise, **sampling)
    shown = as_libero_has_them(np.vstack([episode["action"] for episode in episodes]))
    expected = made.action[0].numpy() * shown.std(axis=0) + shown.mean(axis=0)
    np.testing.assert_allclose(found[:, :3], expected[:, :3], atol=1e-4)
    np.testing.assert_allclose(found[:, 6], 1 - 2 * expected[:, 9], atol=1e-4)
    for turn, columns in zip(found[:, 3:6], expected[:, 3:9].reshape(4, 2, 3), strict=True):
        lengths, axes = np.linalg.eigh(columns @ columns.T)
        nearest = axes @ np.diag(lengths**-0.5) @ axes.T @ columns
        np.testing.assert_allclose(matrix_of(turn).T[:2], nearest, atol=1e-3)
    stored = (run / "export" / POLICY_FILE).read_text()
    assert json.loads(stored)["action_normalization"] == "meanstd"


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    return robots.write_blank_policy(tmp_path_factory.mktemp("blank") / "model")


def stored(run):
    return json.loads((run / "export" / POLICY_FILE).read_text())


def test_a_droid_policy_with_an_adapter_serves_droids_client(tmp_path, cosmos3):
    data = write_episodes(tmp_path / "data", episodes := robots.droid_episodes(size=(64, 36)))
    small = {"image_height": 54, "action_normalization": "minmax", "deterministic_seed": True}
    recipe = write_policy_recipe(tmp_path, cosmos3("edge"), data, **small)
    run = train(recipe, "rl.adapters.rank=2", "rl.optimizer.lr=0.05").output_dir
    assert main(["export", str(run), "-o", f"{tmp_path}/adapter", "--adapter"]) == 0
    sent = droid_observation()
    found = answers(served(run), sent)
    np.testing.assert_allclose(answers(served(tmp_path / "adapter"), sent), found, atol=1e-4)

    joints, gripper = "observation/joint_position", "observation/gripper_position"
    shown = robots.joined(episodes, "action.joint_position", "action.gripper_position")
    middle, half = (shown.max(axis=0) + shown.min(axis=0)) / 2, np.ptp(shown, axis=0) / 2
    state = (np.append(sent[joints], sent[gripper]) - middle) / half
    sent |= {joints: state[:7], gripper: 1 + state[7]}  # the model's gripper is 1 - g
    (raw,) = answers(served(run, policy={"action_normalization": "none"}), sent)
    np.testing.assert_allclose(found[0], middle + half * (raw - ([0] * 7 + [1])), atol=1e-4)


@pytest.mark.parametrize("mode", world.MODES)
def test_each_mode_trains_what_it_generates(tmp_path, blank, mode):
    recipe = write_policy_recipe(tmp_path, blank, write_episodes(tmp_path / "data", episodes_of()))
    chances = [f"rl.action_modes.{each}={int(each == mode)}" for each in world.MODES]
    run = train(recipe, *chances).output_dir
    trained = [max(history(run, f"train/{kind}_loss")) > 0 for kind in ("vision", "action")]
    assert trained == [mode != "inverse_dynamics", mode != "forward_dynamics"]


def test_generate_uses_the_stored_statistics_in_every_mode(tmp_path, cosmos3):
    data = write_episodes(tmp_path / "data", episodes := episodes_of())
    recipe = write_policy_recipe(tmp_path, cosmos3("edge"), data, action_normalization="meanstd")
    run, shown = train(recipe).output_dir, robots.joined(episodes, "action")
    bare = shutil.copytree(run / "export", tmp_path / "bare")
    without = {"action_normalization": "none", "action_offset": [], "action_scale": []}
    (bare / POLICY_FILE).write_text(json.dumps(stored(run) | without))
    write_video(clip := tmp_path / "clip.mp4", footage(5, 32, 32), 10, 10)

    def generated(checkpoint, moves):
        (file := tmp_path / "moves.json").write_text(json.dumps(moves[1:].tolist()))
        common = {"prompt": "Lift.", "vision_path": clip, "state": moves[0].tolist(), "seed": 0}
        samples = [common | {"name": mode, "model_mode": mode} for mode in world.MODES]
        samples[1]["action_path"] = file
        file, out = generation.write_samples(tmp_path / "s.jsonl", *samples), checkpoint / "out"
        generation.run("-i", file, "-o", out, "--checkpoint-path", checkpoint, "--debug")
        results = (generation.result_in(out / mode) for mode in ("wam", "inverse_dynamics"))
        actions = np.array([each["outputs"][0]["content"]["action"] for each in results])
        return actions, load_file(out / "forward_dynamics/latents.safetensors")["vision"]

    mean, deviation = shown.mean(axis=0), shown.std(axis=0)
    actions, video = generated(run, shown[:5])
    raw, same = generated(bare, (shown[:5] - mean) / deviation)
    np.testing.assert_allclose(actions, mean + deviation * raw, atol=1e-4)
    torch.testing.assert_close(video, same, atol=1e-4, rtol=0)
    first = read_frames(str(clip), "test").frames[0]
    sent = {"observation/front": first, "observation/state": shown[0], "prompt": "Lift."}
    np.testing.assert_allclose(answers(served(run), sent)[0], actions[0], atol=1e-4)


def test_a_policy_resumes_to_the_same_bits_and_hands_its_statistics_on(tmp_path, blank):
    recipe = write_policy_recipe(tmp_path, blank, write_episodes(tmp_path / "data", episodes_of()))
    overrides = ["rl.max_steps=4", "rl.batch_per_replica=3", "rl.ema.enabled=true"]
    overrides += ["rl.validation={enabled: true, shown: 1}", "rollout.num_steps=2"]
    whole = train(recipe, *overrides, f"job.output_dir={tmp_path}/whole").output_dir
    overrides.append(f"data.latent_cache={tmp_path}/latents")
    assert not train(recipe, *overrides, progress=Transcriber(stop_after=2)).finished
    with pytest.raises(UserError, match=r"data\.robot\.action_normalization was"):
        train(recipe, *overrides, "data.robot.action_normalization=meanstd")
    run = train(recipe, *overrides, "data.robot.num_steps=7").output_dir
    torch.testing.assert_close(*map(world.exported_weights, (run, whole)), rtol=0, atol=0)
    assert stored(run) == stored(whole) | {"num_steps": 7}

    other = write_episodes(tmp_path / "other", episodes_of(lengths=[5]))
    further = [f"model.path={run}", "model.from_scratch=false", f"data.path={other}"]
    assert stored(train(recipe, *further, f"job.output_dir={tmp_path}/a").output_dir) == stored(
        whole
    )
    renewed = train(recipe, *further, "model.reinit=[^action_proj]", f"job.output_dir={tmp_path}/c")
    assert stored(renewed.output_dir)["action_scale"] != stored(run)["action_scale"]
    further += ["data.robot.keep_statistics=false", f"job.output_dir={tmp_path}/b"]
    assert stored(train(recipe, *further).output_dir)["action_scale"] != stored(run)["action_scale"]


def test_a_policy_learns_to_follow_its_camera_its_task_and_its_state(tmp_path, blank):
    rng, episodes = np.random.default_rng(0), []
    for light, way, height in itertools.product((40, 200), ("left", "right"), (10, 20, 30)):
        action = np.tile([light / 100, -500 if way == "left" else 300, height], (5, 1))
        state = np.tile([1, 0, height], (5, 1))
        frames = np.full((5, 16, 16, 3), light, np.uint8) + rng.integers(9, size=3, dtype=np.uint8)
        numbers = {"action": action.astype("f"), "observation.state": state.astype("f")}
        episodes.append(numbers | {"task": [f"Go {way}."] * 5, robots.FRONT: frames})
    data = write_episodes(tmp_path / "data", episodes, pictures="image")
    recipe = write_policy_recipe(tmp_path, blank, data, image_height=16, num_steps=8)
    sent = [
        {"observation/front": e[robots.FRONT][0], "observation/state": e["observation.state"][0]}
        | {"prompt": e["task"][0]}
        for e in episodes
    ]
    shown, errors = np.array([episode["action"][:4] for episode in episodes]), []
    overrides = ["rl.batch_per_replica=12", f"data.latent_cache={tmp_path}/latents"]
    for steps in (1, 300):
        run = train(recipe, *overrides, f"rl.max_steps={steps}").output_dir
        error = answers(served(run), *sent) - shown
        errors.append(np.sqrt(np.square(error).mean(axis=(0, 1))) / shown.std(axis=(0, 1)))
    # Always answering with the mean would give 1.
    assert errors[0].min() > 0.9 and errors[1].max() < 0.3
