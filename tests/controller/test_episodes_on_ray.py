"""Policies and simulators as real actors."""

import json
import os
import signal
import time

import pytest
import torch

import cosmos_ray
from cosmos_ray.algorithms.joint_ppo import JointLoss
from cosmos_ray.controller.plan import load_recipe, make_plan
from cosmos_ray.evaluation.suite.match import on_ray
from cosmos_ray.parallel.sharding import whole
from cosmos_ray.protocols.batch import Batch, Inline, Row
from cosmos_ray.protocols.simulator import Case
from tests import robots, support
from tests.controller.test_episode_runs import start_of
from tests.libero_support import libero_assets
from tests.policies import COUNTER, FEW, clone, outcomes, play, practise
from tests.support import Transcriber, history, in_actors, records
from tests.user_simulators import noted

pytestmark = pytest.mark.ray


def test_a_run_outlives_its_simulator_and_plays_each_case(cluster, tmp_path):
    args = {"log": str(tmp_path / "log")}
    words = ["--suite", COUNTER, "--simulator-args", json.dumps(args), "--image-height=16"]
    play("record", tmp_path / "data", *words, "--scripted", "--starts=0-2")
    start = clone(tmp_path, f"data.path={tmp_path}/data", "rl.max_steps=1")
    (tmp_path / "log").write_text("")
    overrides = [*FEW.split(), f"model.path={start}", f"job.output_dir={tmp_path}/run"]
    overrides += [f"simulator.name={COUNTER}", "simulator.workers=2", "simulator.lanes=2"]
    overrides += [f"simulator.args={json.dumps(args | {'faults': {'11': 'crash'}})}"]
    run = cosmos_ray.train("ppo/policy_quickstart", [*overrides, "data.starts=8-23"]).output_dir
    assert noted(tmp_path / "log", "strike") == [(0, 11)]
    assert {start for _, start in noted(tmp_path / "log", "reset")} == {*range(24)}
    assert history(run, "train/episode_count") == [8, 8]
    assert history(run, "train/success_rate") == [1, 1]  # it has only ever seen commands of 1
    assert history(run, "cluster/restarts")[-1] == 1


def actor_named(start):
    import ray
    from ray.util import list_named_actors

    (name,) = [each for each in list_named_actors() if each.startswith(start)]
    return ray.get(ray.get_actor(name).__ray_call__.remote(lambda _: os.getpid()))


@pytest.mark.slow
def test_eval_outlives_its_policy_and_a_simulator(cluster, pusher, tmp_path, monkeypatch):
    from cosmos_ray.evaluation.suite.ledger import Ledger

    words = ["--suite=push", "--checkpoint-path", pusher, "--lanes=2", "--batch-size=1"]
    play("eval", tmp_path / "calm", *words)
    add, victims = Ledger.add, {10: "policy-0", 25: "simulator-1"}

    def striking(ledger, entry):
        add(ledger, entry)
        if victim := victims.pop(len(ledger.entries), None):
            os.kill(actor_named(victim), signal.SIGKILL)

    monkeypatch.setattr(Ledger, "add", striking)
    assert play("eval", tmp_path / "rough", *words, "--simulators=2", venue=on_ray) == 0
    assert not victims and outcomes(tmp_path / "rough") == outcomes(tmp_path / "calm")


@pytest.mark.slow
def test_two_simulators_and_two_engines_train_to_the_bits_of_a_rerun(cluster, pusher, tmp_path):
    overrides = [*FEW.split(), f"model.path={pusher}", "simulator.workers=2", "trainer.workers=2"]
    runs = [
        cosmos_ray.train("ppo/policy_quickstart", [*overrides, f"job.output_dir={tmp_path}/{n}"])
        for n in "ab"
    ]
    support.assert_same_weights(*(each.output_dir for each in runs))
    alone = practise(pusher, tmp_path / "alone")
    for name in ("train/episode_steps_mean", "train/loss_avg", "train/grad_norm"):
        assert history(runs[0].output_dir, name) == pytest.approx(history(alone, name), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["pi05", "groot", "cosmos3"])
def test_two_ranks_give_one_ranks_gradients_with_one_of_them_idle(
    cluster, cosmos3, tmp_path, family
):
    if family == "groot":
        pytest.importorskip("lerobot")
    start, overrides, name = start_of(family, tmp_path / "start", cosmos3)
    overrides += [f"model.path={start}", f"job.output_dir={tmp_path}/run", "policy.image_height=32"]
    overrides += [f"simulator.args.assets={libero_assets()}", "simulator.max_steps=12"]
    overrides += ["simulator.workers=1", "rollout.workers=1", "trainer.micro_batch_size=1"]
    overrides += ["cluster.device=cpu"]
    settled = make_plan(load_recipe(name, overrides), tmp_path / "rows", Transcriber()).recipe

    def gradients_reached(worker):
        named = worker.model.library.named_parameters()
        return {name: whole(p.grad) for name, p in named if p.grad is not None}

    cases = Batch((Row(0, 0),), (Inline({0: {"case": Case(0, 10)}}),))
    with support.started_team(settled) as (alone, algorithm):
        batch, _ = algorithm.collect(alone, cases, 1)
        assert len(batch.rows) == 3
        expected = alone.trainer().backward(batch, objective := JointLoss(settled.rl))
        gradients = gradients_reached(alone.trainer().group.worker)
    both = settled.trainer.model_copy(update={"workers": 2, "activation_checkpointing": True})
    with support.started_team(settled.model_copy(update={"trainer": both}), on_ray=True) as (
        team,
        _,
    ):
        assert team.trainer().backward(batch, objective) == pytest.approx(expected, abs=1e-3)
        shared = in_actors(team.trainer(), gradients_reached)[0]
    torch.testing.assert_close(shared, gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quick_start_gains_twenty_points(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    began = time.monotonic()
    cosmos_ray.train("sft/policy_quickstart", [f"rl.seed={seed}"])
    cloned = time.monotonic()
    run = cosmos_ray.train("ppo/policy_quickstart", [f"rl.seed={seed}"]).output_dir
    rates = history(run, "val/success_rate")
    print("HELD OUT", seed, rates, round(cloned - began), round(time.monotonic() - cloned))
    assert rates[-1] >= rates[0] + 0.2
    assert records(run / "metrics.jsonl")[-1]["val/episode_count"] == 500


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["groot", "cosmos3"])
def test_on_a_gpu_a_family_takes_ppo_steps_and_is_scored(cluster, cosmos3, tmp_path, family):
    start, overrides, recipe = start_of(family, tmp_path / "start", cosmos3)
    overrides += [f"model.path={start}", f"job.output_dir={tmp_path}/run", "rl.max_steps=2"]
    overrides += [f"simulator.args.assets={libero_assets()}", "simulator.max_steps=12"]
    overrides += ["data.tasks=0", "rl.episodes_per_iteration=4", "rl.validation.enabled=false"]
    run = cosmos_ray.train(recipe, [*overrides, "cluster.device=cuda"]).output_dir
    print("GAP", family, history(run, "train/logprob_gap_mean"))
    assert history(run, "train/ratio_mean") == pytest.approx([1, 1], abs=0.05)
    assert min(history(run, "train/grad_norm")) > 0
    words = ["--suite=libero_spatial", "--max-samples=2", "--max-steps=12", "--device=cuda"]
    words += ["--simulator-args", json.dumps({"assets": str(libero_assets())})]
    assert play("eval", tmp_path / "eval", *words, "--checkpoint-path", run, venue=on_ray) == 0
    assert [steps for *_, steps in outcomes(tmp_path / "eval")] == [12, 12]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["pi05", "groot"])
def test_on_a_gpu_a_whole_family_clones(cluster, cosmos3, tmp_path, family):
    start, _, _ = start_of(family, tmp_path / "start", cosmos3)
    episodes = robots.episodes_of(lengths=(6, 5), action=3, **{"observation.state": 5})
    overrides = [f"data.path={robots.write_episodes(tmp_path / 'data', episodes)}"]
    overrides += [f"model.path={start}", f"job.output_dir={tmp_path}/run", "cluster.device=cuda"]
    overrides += ["rl.max_steps=12", "rl.batch_per_replica=4", "rl.optimizer.warmup_steps=0"]
    overrides += ["rl.optimizer.lr=3e-3", "rl.validation.before_training=true", "data.workers=1"]
    overrides += ["rl.optimizer.freeze_keys=[]", "data.robot.domain_name=arm"]
    run = cosmos_ray.train(f"sft/policy_{family}", overrides).output_dir
    before, after = history(run, "val/loss_avg")
    assert after < 0.9 * before
