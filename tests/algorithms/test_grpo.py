import math
import statistics
from dataclasses import replace

import pytest

import cosmos_ray
from cosmos_ray.controller.roles import RolloutRole
from cosmos_ray.errors import RunError
from cosmos_ray.protocols.batch import Batch
from tests import support, vision
from tests.support import REWARDS, records, train

pytestmark = pytest.mark.runs


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["variant=dr_grpo"],
        ["variant=dapo", "rl.mask_truncated_completions=false"],  # this task wants six digits
        ["variant=gspo"],
        ["rl.kl_beta=0.01", "rl.epochs=2", "rl.mini_batch_per_replica=8", "rl.entropy_coef=0.001"],
        ["rl.min_filter_prefix_tokens=1", "rollout.temperature=0.9"],
    ],
    ids=str,
)
def test_it_learns_to_write_digits(recipe, overrides):
    run = train(recipe, "rl.max_steps=20", "rl.batch_per_replica=16", *overrides).output_dir
    rewards = [step["train/reward_mean"] for step in records(run / "metrics.jsonl")]
    assert rewards[0] < 0.45
    assert statistics.fmean(rewards[-3:]) > 0.8


def test_an_adapter_learns_to_write_digits(recipe):
    settings = ["rl.adapters={rank: 8, rslora: true}", "rl.max_steps=20", "rl.batch_per_replica=16"]
    rewards = support.history(train(recipe, *settings).output_dir, "train/reward_mean")
    assert rewards[0] < 0.45 and statistics.fmean(rewards[-3:]) > 0.8


def test_qwen3_vl_learns_which_picture_it_is_shown(vlm, tmp_path, device):
    first, second, *_ = vision.chats(tmp_path)
    rows = [{"prompt": first[:1], "answer": "A"}, {"prompt": second[:1], "answer": "B"}]
    recipe = support.write_recipe(tmp_path, vlm("qwen3_vl"), rows)
    a, b = vision.byte_tokenizer().convert_tokens_to_ids(["A", "B"])
    settings = [f"rollout={{max_tokens: 1, logit_bias: {{{a}: 20, {b}: 20}}}}"]
    settings += ["rl={reward: exact_match, max_steps: 30, group_size: 16, batch_per_replica: 32}"]
    settings += ["rl.optimizer.lr=5e-4", f"cluster.device={device}"]
    if device == "cuda":
        run = cosmos_ray.train(recipe, [*settings, "rollout.gpu_memory_utilization=0.05"])
    else:
        run = train(recipe, *settings)
    rewards = support.history(run.output_dir, "train/reward_mean")
    print("REWARDS", rewards)
    assert rewards[0] < 0.75 and statistics.fmean(rewards[-5:]) > 0.9  # blind, it would get 0.5


def test_later_minibatches_are_judged_against_the_weights_that_sampled(recipe):
    metrics = train(recipe, "rl.max_steps=1", "rl.epochs=3", "rl.optimizer.lr=0.01").metrics
    assert metrics["train/clip_frac"] > 0.05
    assert metrics["train/logprob_gap_mean"] < 1e-5


def test_dapo_replaces_tied_groups_with_other_prompts(recipe):
    common = [f"rl.reward={REWARDS}:even_prompts_only", "rl.max_steps=1", "data.shuffle=false"]
    plain = train(recipe, *common, "rl.save_final=false").metrics
    redrawn = train(recipe, *common, "rl.min_informative_groups_frac=1", "rl.max_redraws=9").metrics
    assert plain["train/grpo_informative_group_count"] == 1
    assert redrawn["train/grpo_informative_group_count"] == 2


def test_cut_off_completions_can_be_left_out_of_the_loss(recipe):
    with support.started_team(recipe, "rl.mask_truncated_completions=true") as (team, algorithm):
        batch, _ = algorithm.collect(team, support.prompts(*"12345678"), step=1)
    assert {(row.truncated, row.trained > 0) for row in batch.rows} == {
        (True, False),
        (False, True),
    }


def test_pitfall_4_a_nan_reward_is_reported_and_gradients_stay_finite(recipe):
    progress = support.Transcriber()
    metrics = train(recipe, f"rl.reward={REWARDS}:nan_for_the_first", progress=progress).metrics
    assert "2 of 8 completions have no reward" in progress.text
    assert metrics["train/reward_invalid_count"] == 2
    assert metrics["train/skipped_update_count"] == 0 < metrics["train/grad_norm"] < math.inf


def test_a_sync_that_never_arrives_stops_the_run(recipe, monkeypatch):
    receive = RolloutRole.receive_weights
    monkeypatch.setattr(
        RolloutRole, "receive_weights", lambda role, source, step: step or receive(role, source, 0)
    )
    with pytest.raises(RunError, match="does not hold the trainer's weights"):
        train(recipe, "rl.max_steps=20", "rl.optimizer.lr=0.01")


def test_one_broken_engine_is_noticed_even_though_its_groups_are_tied(recipe):
    with support.started_team(recipe) as (team, algorithm):
        healthy, _ = algorithm.collect(team, support.prompts(*"12345678"), step=1)
        team.rollout().group.worker.engine._model.model.norm.weight.mul_(-3)
        broken, _ = algorithm.collect(team, support.prompts(*"123456789"), step=1)
        tied = [replace(row, advantage=0.0, engine=1) for row in broken.groups()[-1]]
        batch = Batch(healthy.rows + tuple(tied), broken.handles + healthy.handles)
        with pytest.raises(RunError, match="rollout rank 1"):
            algorithm.update(team, batch, step=1)


def test_each_variant_changes_the_update(recipe):
    variants = ["rl.seed=0", "variant=dr_grpo", "variant=dapo", "variant=gspo"]
    runs = [train(recipe, "rl.max_steps=1", "rl.save_final=false", variant) for variant in variants]
    assert len({round(run.metrics["train/grad_norm"], 4) for run in runs}) == 4
