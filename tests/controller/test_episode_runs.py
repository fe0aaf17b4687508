"""Policies of every family clone, practise, and are served, with their roles in this process."""

import json
import re
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cosmos_ray.cli.main import main
from cosmos_ray.config.conventions import POLICY_FILE
from cosmos_ray.errors import UserError
from cosmos_ray.models.source import weight_files
from cosmos_ray.serving.messages import Act
from tests import alpagym, robots, support
from tests.cosmos3 import footage
from tests.libero_support import libero_assets
from tests.policies import clone, outcomes, play, practise
from tests.serving.server import Asked, bench, libero, served
from tests.support import Transcriber, history, train

pytestmark = pytest.mark.runs
NEEDS_LEROBOT = pytest.mark.skipif(sys.version_info < (3, 12), reason="lerobot needs Python 3.12")


def answers(model, *observations):
    with bench(model, "policy") as replica:
        return np.array([each.actions for each in Asked(replica, Act(observations, 0)).value()])


def weights_in(folder):
    return {k: t for file in weight_files(folder) for k, t in load_file(file).items()}


def test_cloning_learns_to_push(pusher, tmp_path):
    losses = history(pusher, "train/loss_avg")
    assert np.mean(losses[-20:]) < 0.25 * losses[0]
    untaught = clone(tmp_path, "rl.max_steps=1")
    for name, run in {"before": untaught, "after": pusher}.items():
        play("eval", tmp_path / name, "--suite=push", "--checkpoint-path", run, "--videos=0")
    before, after = (sum(each[2] for each in outcomes(tmp_path / n)) for n in ("before", "after"))
    assert before <= 2 and after >= 12


@pytest.mark.parametrize("algorithm", ["joint_ppo", "episode_grpo"])
def test_practice_raises_held_out_success(pusher, tmp_path, algorithm):
    recipe = {
        "algorithm": algorithm,
        "model": {"path": str(pusher)},
        "data": {"starts": "500-9999"},
    }
    recipe |= {"simulator": {"name": "push", "workers": 1, "lanes": 128, "max_steps": 32}}
    recipe |= {"trainer": {"threads": 1, "micro_batch_size": 512}, "job": {"name": "practice"}}
    rl = {"max_steps": 16, "episodes_per_iteration": 128, "ppo_epochs": 2, "minibatch_size": 400}
    rl["validation"] = {"enabled": True, "before_training": True, "starts": "0-199"}
    rl |= {"optimizer": {"lr": 4e-4}} | ({"value_lr": 2e-3} if algorithm == "joint_ppo" else {})
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"rl": rl}))
    run = train(str(tmp_path / "recipe.yaml"), f"job.output_dir={tmp_path}/run").output_dir
    before, after = history(run, "val/success_rate")
    assert after > before + 0.1
    assert max(history(run, "train/logprob_gap_mean")) < 1e-4


def test_practice_resumes_to_the_same_bits_and_eval_repeats_its_validation(pusher, tmp_path):
    whole = practise(pusher, tmp_path / "whole", "rl.max_steps=3")
    for progress in (Transcriber(stop_after=1), Transcriber()):
        cut = practise(pusher, tmp_path / "cut", "rl.max_steps=3", progress=progress)
    assert "resuming from" in progress.text
    support.assert_same_weights(whole, cut)
    assert support.recorded(whole) == support.recorded(cut)
    assert not torch.equal(*(weights_in(r / "export")["way_out.bias"] for r in (whole, pusher)))
    play("eval", tmp_path / "eval", "--suite=push", "--checkpoint-path", whole, "--starts=0-7")
    found = np.mean(outcomes(tmp_path / "eval"), axis=0)[2:].tolist()
    assert found == [history(whole, f"val/{n}")[-1] for n in ("success_rate", "episode_steps_mean")]
    with pytest.raises(UserError, match=r"data\.tasks or data\.starts"):
        practise(pusher, cut, "rl.max_steps=4", "data.starts=2000-2999")
    with pytest.raises(UserError, match=r"Cannot resume.*policy\.action_steps"):
        practise(pusher, cut, "rl.max_steps=4", "policy.action_steps=1")


def test_the_value_head_warms_up_alone_and_validation_honours_max_samples(pusher, tmp_path):
    overrides = ["rl.critic_warmup_iterations=2", "rl.validation.max_samples=3"]
    run = practise(pusher, tmp_path / "run", *overrides, "policy.action_steps=2")
    support.assert_same_weights(run, pusher)
    assert min(history(run, "train/grad_norm")) > 0
    assert history(run, "val/episode_count") == [3, 3]
    assert json.loads((run / "export" / POLICY_FILE).read_text())["action_steps"] == 2
    with pytest.raises(UserError, match="guidance has no effect on the family small"):
        practise(pusher, tmp_path / "guided", "policy.guidance=2")


def test_pitfall_37_state_and_actions_have_their_own_statistics_in_the_checkpoint(tmp_path):
    episodes = robots.episodes_of(action=3, **{"observation.state": 5})
    data = robots.write_episodes(tmp_path / "data", episodes)
    scheme = "data.robot.action_normalization=meanstd"
    run = clone(tmp_path, f"data.path={data}", "rl.max_steps=2", scheme)
    stored = json.loads((run / "export" / POLICY_FILE).read_text())
    actions, states = (robots.joined(episodes, name) for name in ("action", "observation.state"))
    np.testing.assert_allclose(stored["state_offset"], states.mean(0), atol=1e-5)
    np.testing.assert_allclose(stored["action_scale"], actions.std(0), atol=1e-5)
    sent = {"observation/front": footage(1, 32, 32)[0], "prompt": "Go.", "seed": 3}
    plain = {"state_offset": [], "state_scale": [], "action_normalization": "none"}
    state = (states[4] - states.mean(0)) / states.std(0)
    raw = answers(served(run, policy=plain), sent | {"observation/state": state})
    found = answers(served(run), sent | {"observation/state": states[4]})
    np.testing.assert_allclose(found, raw * actions.std(0) + actions.mean(0), atol=1e-4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("way_in.bias"), "lack way_in.bias"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "have extra, unknown to small"),
        (lambda tensors: tensors["way_in.bias"].fill_(torch.nan), "way_in.bias holds NaN"),
        (lambda tensors: tensors.update({"way_in.bias": torch.ones(3)}), r"has the shape \[3\]"),
    ],
)
def test_weights_that_fail_to_load_are_an_error(pusher, tmp_path, damage, message):
    assert main(["export", str(pusher), "-o", str(tmp_path / "start")]) == 0
    damage(tensors := load_file(file := tmp_path / "start/model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "new")
    (tmp_path / "new").replace(file)
    with pytest.raises(UserError, match=message):
        practise(tmp_path / "start", tmp_path / "run")
    with pytest.raises(UserError, match=message):
        play("eval", tmp_path / "eval", "--suite=push", "--checkpoint-path", tmp_path / "start")


def test_grpo_teaches_a_policy_of_ones_own_to_drive_through_alpagyms_protocol(tmp_path):
    (tmp_path / "start").mkdir()
    page = (support.ROOT / "docs/extending.md").read_text()
    (tmp_path / "driver.py").write_text(re.search(r"(?s)# tiny_flow.py(.*?)```", page)[1])
    rules = {"domain_name": "car", "raw_action_dim": 2, "action_chunk_size": 2, "num_steps": 2}
    rules |= {"camera_keys": [], "state_keys": ["observation/route"], "state_dim": 4}
    rules |= {"state_offset": [0] * 4, "state_scale": [4] * 4}
    rules |= {"action_offset": [0, 0], "action_scale": [0.3, 0.3]}
    overrides = [f"policy.{key}={json.dumps(value)}" for key, value in rules.items()]
    overrides += [f"model.path={tmp_path}/start", f"model.family={tmp_path}/driver.py:TinyFlow"]
    overrides += ["model.from_scratch=true", f"job.output_dir={tmp_path}/run", "data.tasks=0-1"]
    overrides += ["rl.max_steps=16", "rl.episodes_per_iteration=12", "rl.optimizer.lr=0.02"]
    overrides += ["rl.optimizer.schedule=linear"]
    overrides += ["rl.noise_level=1", "rl.minibatch_size=100", "trainer.micro_batch_size=100"]
    overrides += ["rl.validation={enabled: true, before_training: true, starts: 0-3}"]
    with alpagym.serving(ticks=3, cameras=()) as runtime:
        args = json.dumps(runtime.args(cameras=[], history=2, route=2))
        run = train("grpo/alpagym", *overrides, f"simulator.args={args}").output_dir
    assert len(runtime.played) == 16 * 12 + 2 * 8
    before, after = history(run, "val/reward_mean")
    assert after > before + 0.3


def start_of(family, folder, cosmos3):
    """A tiny LIBERO policy, the overrides that it needs, and the recipe that is shipped for it."""
    folder.mkdir()
    if family == "pi05":
        from tests.pi05 import write_pi05

        write_pi05(folder, "openpi")
        return folder, [], "ppo/libero_pi05"
    if family == "groot":
        from tests.groot import write_groot

        write_groot(folder)
        return folder, ["policy.action_steps=4"], "ppo/libero_groot"
    rules = libero(folder) | {"action_chunk_size": 8, "guidance": 2}
    overrides = [f"policy.{key}={value}" for key, value in rules.items()]
    return cosmos3("nano"), [*overrides, "rl.optimizer.freeze_keys=[]"], "ppo/libero_pi05"


def libero_view(seed=0):
    left, right = (footage(1, 32, 32, seed + n)[0] for n in (1, 2))
    pictures = {"observation/image": left, "observation/wrist_image": right}
    return pictures | {"observation/state": np.linspace(-0.2, 0.2, 8), "prompt": "Lift the bowl."}


@pytest.mark.parametrize("family", ["pi05", pytest.param("groot", marks=NEEDS_LEROBOT), "cosmos3"])
def test_each_family_takes_ppo_steps_in_real_libero_with_cameras(tmp_path, cosmos3, family):
    start, overrides, recipe = start_of(family, tmp_path / "start", cosmos3)
    overrides += [f"model.path={start}", f"job.output_dir={tmp_path}/run", "rl.max_steps=2"]
    overrides += [f"simulator.args.assets={libero_assets()}", "simulator.max_steps=8"]
    overrides += ["data.tasks=0", "rl.episodes_per_iteration=1", "rl.validation.enabled=false"]
    overrides += ["policy.image_height=32", "rl.optimizer.lr=1e-3", "trainer.threads=1"]
    run = train(recipe, *overrides).output_dir
    assert history(run, "train/decision_count") == [2, 2]
    # Each step has one update, so both ratios come before theirs; the second with new weights.
    assert history(run, "train/ratio_mean") == pytest.approx([1, 1], abs=1e-3)
    assert max(history(run, "train/logprob_gap_mean")) < 1e-3
    part = "transformer" * (family == "cosmos3")
    before, after = weights_in(start / part), weights_in(run / "export" / part)
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert after.keys() == before.keys() and any("action" in name for name in moved)
    assert not any(
        word in name for name in moved for word in ("paligemma.", "backbone.", "embed_tok")
    )
    (commands,) = answers(served(run), libero_view())
    assert commands.shape[1] == 7 and np.isfinite(commands).all()


@pytest.mark.parametrize("family", ["pi05", pytest.param("groot", marks=NEEDS_LEROBOT)])
def test_a_published_family_clones_a_new_robot_and_serves_it(tmp_path, cosmos3, family):
    start, _, _ = start_of(family, tmp_path / "start", cosmos3)
    episodes = robots.episodes_of(lengths=(6, 5), action=3, **{"observation.state": 5})
    overrides = [f"data.path={robots.write_episodes(tmp_path / 'data', episodes)}"]
    overrides += [f"model.path={start}", f"job.output_dir={tmp_path}/run", "trainer.threads=1"]
    overrides += ["rl.max_steps=12", "rl.batch_per_replica=4", "rl.optimizer.warmup_steps=0"]
    overrides += ["rl.optimizer.lr=3e-3", "rl.validation.before_training=true"]
    with pytest.raises(UserError, match="has no camera for observation/image"):
        train(f"sft/policy_{family}", *overrides)
    run = train(f"sft/policy_{family}", *overrides, "data.robot.domain_name=arm").output_dir
    before, after = history(run, "val/loss_avg")
    assert after < 0.9 * before
    sent = {"observation/front": footage(1, 32, 32)[0], "observation/state": np.zeros(5)}
    assert answers(served(run), sent | {"prompt": "Go."}).shape[2] == 3


@pytest.mark.parametrize("family", ["pi05", pytest.param("groot", marks=NEEDS_LEROBOT)])
def test_cloning_for_a_checkpoints_own_robot_keeps_its_conventions(tmp_path, cosmos3, family):
    start, _, _ = start_of(family, tmp_path / "start", cosmos3)
    cameras = ("observation.images.image", "observation.images.wrist_image")
    episodes = robots.episodes_of(cameras, action=7, **{"observation.state": 8})
    overrides = [f"data.path={robots.write_episodes(tmp_path / 'data', episodes)}"]
    overrides += [f"model.path={start}", f"job.output_dir={tmp_path}/run", "rl.max_steps=1"]
    overrides += ["rl.batch_per_replica=2", "data.robot.domain_name=libero"]
    run = train(f"sft/policy_{family}", *overrides).output_dir
    before, after = (served(each).conventions.model_dump() for each in (start, run))
    assert {key for key in before if before[key] != after[key]} - {"domain_name"} == {"fps"}
