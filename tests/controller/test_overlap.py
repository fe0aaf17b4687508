"""With `rl.staleness`, later steps are collected while the trainer updates."""

import statistics
import threading

import pytest

from cosmos_ray.checkpoint.store import find_checkpoint
from cosmos_ray.controller.driver import dry_run
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.data.stream import Stream
from cosmos_ray.engines.transformers import TransformersEngine
from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.workers.flow_rollout import FlowRolloutWorker
from cosmos_ray.workers.rollout import RolloutWorker
from cosmos_ray.workers.trainer import TrainerWorker
from tests import support, world
from tests.support import Transcriber, history, records, train

pytestmark = pytest.mark.runs
OWN = f"algorithm={support.ROOT}/tests/user_algorithms.py"


def ages(run):
    assert history(run, "train/staleness_mean") == history(run, "train/staleness_max")
    return history(run, "train/staleness_max")


def trained_prompts(run):
    return [(s["step"], s["prompt"]) for s in records(run / "samples.jsonl")]


def test_it_trains_what_the_schedule_done_by_hand_trains(recipe):
    overrides = ["rl.max_steps=4", "data.shuffle=false", "rl.max_logprob_gap=9"]
    run = train(recipe, *overrides, "rl.staleness=1", f"{OWN}:Meeting").output_dir
    rows, norms = support.encoded(recipe), []
    with support.started_team(recipe, *overrides) as (team, algorithm):

        def collect(step):
            return algorithm.collect(team, rows.with_rows(rows.rows[2 * step - 2 :][:2]), step)[0]

        batch = collect(1)
        for step in range(1, 5):
            following = collect(step + 1)
            norms.append(algorithm.update(team, batch, step)["train/grad_norm"])
            team.publish(step)
            batch = following
    assert history(run, "train/grad_norm") == norms and ages(run) == [0, 1, 1, 1]
    assert all(history(run, "timer/rollout_s")) and len(history(run, "timer/rollout_s")) == 4


@pytest.mark.parametrize(
    ("staleness", "expected"), [(2, [0, 1, 2, 1, 2, 1, 2]), (3, [0, 1, 2, 3, 2, 3, 2])]
)
def test_validation_has_the_current_weights_and_changes_no_training(
    recipe, tmp_path, monkeypatch, staleness, expected
):
    overrides, versions = ["rl.max_steps=7", f"rl.staleness={staleness}"], []
    plain = train(recipe, *overrides).output_dir
    generate = RolloutWorker.generate

    def noting(worker, prompts, sampling, *more):
        rows, payload = generate(worker, prompts, sampling, *more)
        versions.extend([] if sampling.temperature else [rows[0].version])
        return rows, payload

    monkeypatch.setattr(RolloutWorker, "generate", noting)
    held = support.write_rows(tmp_path / "held.jsonl", [{"prompt": "a+b="}])
    overrides += [f"rl.validation={{enabled: true, every_steps: 3, data: {{path: '{held}'}}}}"]
    validated = train(recipe, *overrides, f"job.output_dir={tmp_path}/validated").output_dir
    assert ages(plain) == ages(validated) == expected and versions == [3, 6, 7]
    support.assert_same_weights(plain, validated)


def test_it_learns_and_no_engine_is_put_to_sleep_for_the_trainer(recipe, monkeypatch):
    monkeypatch.delattr(RolloutWorker, "sleep")
    run = train(recipe, "rl.staleness=1", "rl.max_steps=30", "rl.batch_per_replica=16").output_dir
    rewards = history(run, "train/reward_mean")
    assert statistics.fmean(rewards[-5:]) > max(0.8, statistics.fmean(rewards[:3]) + 0.3)
    assert max(ages(run)) == 1


def test_pitfall_34_each_prompt_is_trained_once_across_stops_and_crashes(recipe, tmp_path):
    class Crash(Transcriber):
        def say(self, text):
            if text.startswith("step    6"):
                raise KeyboardInterrupt

    overrides = ["rl.max_steps=10", "rl.save_every=0", "rl.staleness=2"]
    for step in (1, 4):
        assert train(recipe, *overrides, progress=Transcriber(stop_after=step)).step == step
    with pytest.raises(KeyboardInterrupt):
        train(recipe, *overrides, progress=Crash())
    run = train(recipe, *overrides).output_dir
    plain = train(recipe, "rl.max_steps=10", f"job.output_dir={tmp_path}/plain").output_dir
    assert trained_prompts(run) == trained_prompts(plain) and max(ages(run)) == 2
    prompts = [prompt for _, prompt in trained_prompts(run)]
    assert sorted(prompts[:10]) == sorted(prompts[10:]) == [r["prompt"] for r in support.sums(10)]


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        ("ppo", []),
        ("opd", []),
        ("opd", ["teacher.signal_mode=dpca", "rl.distillation_mode=advantage", "rl.top_k=32"]),
        ("grpo", ["variant=dapo", "rl.kl_beta=0.1"]),
    ],
)
def test_each_token_algorithm_overlaps(tmp_path, tiny_model, algorithm, more):
    recipe = support.write_recipe(tmp_path, tiny_model, algorithm=algorithm)
    assert ages(train(recipe, "rl.staleness=1", *more).output_dir) == [0, 1, 1]


def test_nft_collects_from_the_lagged_weights_also_after_a_validation(
    cosmos3, tmp_path, monkeypatch
):
    recipe = world.write_world_recipe(tmp_path, cosmos3("edge"), "nft")
    held = support.write_rows(tmp_path / "held.jsonl", [{"prompt": "ab"}])
    validating = f"rl.validation={{enabled: true, every_steps: 1, data: {{path: '{held}'}}}}"
    sample, seen = FlowRolloutWorker.sample, []

    def noting(worker, prompts, order):
        weight = worker.library.get_parameter("layers.1.self_attn.add_q_proj.weight")
        seen.extend([weight.sum().item()] if order.group_size > 1 else [])
        return sample(worker, prompts, order)

    monkeypatch.setattr(FlowRolloutWorker, "sample", noting)
    overrides = ["rl.staleness=1", "rl.max_steps=4", "rl.old.update_every=2", validating]
    assert ages(train(recipe, *overrides).output_dir) == [0, 1, 1, 1]
    assert seen[0] == seen[1] == seen[2] != seen[3]


@pytest.mark.parametrize("algorithm", ["joint_ppo", "episode_grpo"])
def test_episodes_overlap_and_are_clipped_around_the_current_policy(pusher, tmp_path, algorithm):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"algorithm: {algorithm}\nsimulator: {{name: push, workers: 1, lanes: 16}}")
    overrides = [f"model.path={pusher}", f"job.output_dir={tmp_path}/run", "rl.staleness=1"]
    overrides += ["rl.max_steps=3", "rl.episodes_per_iteration=16", "rl.minibatch_size=9999"]
    run = train(str(recipe), *overrides, "rl.optimizer.lr=1e-3", "trainer.threads=1").output_dir
    assert ages(run) == [0, 1, 1] and history(run, "train/logprob_gap_mean")[-1] > 0.01
    assert history(run, "train/ratio_mean") == pytest.approx([1, 1, 1], abs=1e-4)


def test_each_half_may_call_the_others_roles(recipe, tmp_path, monkeypatch):
    infer, threads = TrainerWorker.infer, set()
    monkeypatch.setattr(
        TrainerWorker, "infer", lambda *a: threads.add(threading.current_thread()) or infer(*a)
    )
    overrides = [f"{OWN}:Crossing", "rl.staleness=2", "rl.max_steps=5"]
    runs = [train(recipe, *overrides, f"job.output_dir={tmp_path}/{n}").output_dir for n in "ab"]
    assert threads == {threading.current_thread()}
    assert support.recorded(runs[0]) == support.recorded(runs[1])
    assert history(runs[0], "train/again") == history(runs[0], "train/reward_mean")


def test_an_engine_that_dies_while_collecting_ahead_gets_the_trainers_weights(recipe, monkeypatch):
    generate, calls = RolloutWorker.generate, []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise Fault("died", "rollout", (0,))
        return generate(*arguments)

    monkeypatch.setattr(RolloutWorker, "generate", failing)
    run = train(recipe, "rl.staleness=1", "rl.max_steps=4", "rl.max_logprob_gap=9").output_dir
    assert ages(run) == [0, 1, 0, 1] and history(run, "train/logprob_gap_mean")[2] < 1e-4


def test_the_guard_passes_honest_staleness_and_stops_a_failed_sync(recipe, tmp_path, monkeypatch):
    overrides = ["rl.staleness=1", "rl.max_logprob_gap=0.001"]
    run = train(recipe, *overrides, f"job.output_dir={tmp_path}/honest").output_dir
    assert history(run, "train/stale_gap_count") == [1, 1]

    load, loads = TransformersEngine.load, []

    def only_once(engine, weights):
        loads.append(None)
        load(engine, weights if len(loads) == 1 else engine._model.named_parameters())

    monkeypatch.setattr(TransformersEngine, "load", only_once)
    with pytest.raises(RunError, match="does not hold the trainer's weights"):
        train(recipe, *overrides)
    assert history(tmp_path / "run", "step") == [1]


def test_a_row_that_is_too_old_is_not_trained(recipe, tmp_path):
    with pytest.raises(RunError, match=r"step 3 is 2 versions old, over rl.staleness=1"):
        train(recipe, "rl.staleness=1", f"{OWN}:Hoarding")
    assert history(tmp_path / "run", "step") == [1, 2]


def test_a_bad_row_ahead_waits_for_its_step(recipe, tmp_path, monkeypatch):
    at = Stream.at

    def failing(stream, start, count):
        if start == 6:
            raise UserError("a bad file")
        return at(stream, start, count)

    monkeypatch.setattr(Stream, "at", failing)
    with pytest.raises(UserError, match="a bad file"):
        train(recipe, "rl.staleness=3", "rl.max_steps=9")
    assert find_checkpoint(tmp_path / "run").manifest.rows_seen == 6


def test_a_callback_ends_the_run_without_the_steps_ordered_ahead(recipe, tmp_path):
    (tmp_path / "enough.py").write_text(
        "class Enough:\n    def on_step(self, event):\n        event.stop('enough')\n"
    )
    (tmp_path / "slow.py").write_text(
        "import time\n\ndef score(completions, trainer_state):\n"
        "    assert trainer_state.global_step < 6\n"
        "    time.sleep(0.5 * (trainer_state.global_step > 1))\n"
        "    return [len(text) for text in completions]\n"
    )
    held = support.write_rows(tmp_path / "held.jsonl", [{"prompt": "a+b="}])
    overrides = [f"rl.callbacks={tmp_path}/enough.py:Enough", f"rl.reward={tmp_path}/slow.py:score"]
    overrides += [f"rl.validation={{enabled: true, data: {{path: '{held}'}}}}"]
    result = train(recipe, *overrides, "rl.staleness=8", "rl.max_steps=20")
    assert result.finished and result.step == 1 and "val/reward_mean" in result.metrics


def test_an_error_in_the_collector_ends_the_run_and_its_thread(recipe):
    with pytest.raises(UserError, match="ZeroDivisionError"):
        train(recipe, "rl.staleness=1", f"rl.reward={support.REWARDS}:broken")
    assert "collector" not in [thread.name for thread in threading.enumerate()]


def test_staleness_is_refused_where_it_cannot_work(recipe):
    with pytest.raises(UserError, match=r"rl.staleness: no such key"):
        load_recipe("sft/quickstart", ["rl.staleness=1"])
    with pytest.raises(UserError, match=r"Set rl.sampler_ratio_cap"):
        load_recipe(recipe, ["rl.staleness=1", "rl.sampler_ratio_cap=null"])
    with pytest.raises(UserError, match=r"rl.staleness has no effect"):
        engineless = load_recipe(recipe, ["rl.staleness=1", f"{OWN}:WithoutEngines"])
        dry_run(engineless, Transcriber(), config_only=False)
