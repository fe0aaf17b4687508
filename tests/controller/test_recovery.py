"""Real actors die, and their roles go on."""

import math
import os
import signal

import numpy as np
import pytest

import cosmos_ray
from cosmos_ray.controller.restarts import Restarts
from cosmos_ray.errors import Fault, RunError
from cosmos_ray.workers.optimizer import Optimizer
from tests import support
from tests.support import in_actors


def test_restarts_are_bounded_unless_the_run_gets_further():
    restarts, fault = Restarts(limit=2), Fault("trainer rank 0 died.", "trainer")
    for step in (3, 4):
        restarts.reach(step)
        restarts.admit(fault)
        restarts.admit(fault)
    restarts.reach(4)  # redone
    with pytest.raises(RunError, match=r"rank 0 died. Giving up.*past step 4") as caught:
        restarts.admit(fault)
    assert restarts.by_role == {"trainer": 4} and not isinstance(caught.value, Fault)


@pytest.mark.runs
def test_non_finite_updates_are_counted_and_ten_running_end_the_run(
    tiny_model, tmp_path, monkeypatch
):
    sound_step = Optimizer.step

    def poisoned(optimizer, step):
        if step not in (1, 3):
            weight = next(iter(optimizer._parameters.values()))
            weight.grad.fill_(math.nan)
        return sound_step(optimizer, step)

    monkeypatch.setattr(Optimizer, "step", poisoned)
    recipe, progress = support.write_recipe(tmp_path, tiny_model, 8, "sft"), support.Transcriber()
    with pytest.raises(RunError, match="not finite in 10 steps running"):
        support.train(recipe, "rl.max_steps=20", progress=progress)
    assert support.history(tmp_path / "run", "train/skipped_update_count") == [0, 1, 0] + [1] * 9
    assert all(map(math.isfinite, support.history(tmp_path / "run", "train/loss_avg")))
    assert "warning: step 2: skipped a gradient that was not finite" in progress.lines


ON_A_CARD = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("native", "vllm")]


@pytest.fixture(scope="module", params=["transformers", *ON_A_CARD])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def device(engine):
    return "cpu" if engine == "transformers" else "cuda"


@pytest.fixture(scope="module")
def running(cluster, device, engine, tiny_model, tmp_path_factory):
    """Engines beside the trainer: two on a CPU, and one on a GPU."""
    folder = tmp_path_factory.mktemp("recovery")
    model = tiny_model if device == "cpu" else support.REAL_MODEL
    recipe = support.write_recipe(folder, model, rows=2)
    overrides = [f"cluster.device={device}", "rl.kl_beta=0.1", "cluster.max_restarts=9"]
    overrides += [f"rollout.engine={engine}"]
    gentle = ["trainer.compile=false", "rl.optimizer.lr=1e-4"]
    overrides += ["rollout.workers=2"] if device == "cpu" else gentle
    with support.started_team(recipe, *overrides, on_ray=True) as (team, algorithm):
        yield team, algorithm, support.encoded(recipe)


def pids(role):
    return in_actors(role, lambda _: os.getpid())


def contents(batch):
    fields = batch.fetch(batch.rows)
    return [(row, fields[row.id]["token_ids"].tolist()) for row in batch.rows]


def die_in_next_bucket(worker, pid):
    if os.getpid() == pid:
        worker.engine.load = lambda _: os.kill(pid, signal.SIGKILL)


@pytest.mark.ray
@pytest.mark.parametrize("when", ["before the sync", "during the sync", "before sampling"])
def test_pitfall_26_a_dead_engine_is_replaced_and_gets_the_current_weights(running, device, when):
    team, algorithm, rows = running
    *others, victim = pids(team.rollout())
    batch, _ = algorithm.collect(team, rows, 1)
    algorithm.update(team, batch, 1)  # so that the weights are no longer those on the disk
    team.publish(1)
    expected, _ = algorithm.collect(team, rows, 2)
    if when == "during the sync":
        in_actors(team.rollout(), lambda worker: die_in_next_bucket(worker, victim))
    else:
        os.kill(victim, signal.SIGKILL)
    if when != "before sampling":
        team.publish(1)
    redone, _ = algorithm.collect(team, rows, 2)
    *survivors, new = pids(team.rollout())
    assert survivors == others and new != victim
    new_gap, undisturbed_gap, stale_gap = (
        support.sampler_gap(team, each) for each in (redone, expected, batch)
    )
    assert contents(redone) == contents(expected)
    assert new_gap == pytest.approx(undisturbed_gap, abs=1e-4)  # on a GPU, both have bf16's noise
    assert new_gap < (1e-4 if device == "cpu" else stale_gap / 4)


@pytest.mark.ray
def test_a_dead_reward_or_reference_is_replaced_and_its_work_redone(running):
    team, algorithm, rows = running
    batch, _ = algorithm.collect(team, rows, 1)

    def work():
        scored, _ = team.reward().score(batch, 1)
        judged, _ = team.trainer("reference").infer(batch, support.LogprobProbe("own"))
        logprobs = np.concatenate([fields["own"] for fields in judged.fetch(batch.rows).values()])
        return [row.reward for row in scored.rows], logprobs.tolist()

    expected = work()
    for pid in pids(team.reward()) + pids(team.trainer("reference")):
        os.kill(pid, signal.SIGKILL)
    assert work() == expected


@pytest.mark.ray
def test_a_dead_trainer_is_left_to_the_driver(running):
    team, _, _ = running
    os.kill(*pids(team.trainer()), signal.SIGKILL)
    with pytest.raises(Fault, match="trainer rank 0, in `begin_sync`, died"):
        team.publish(2)


@pytest.mark.ray
@pytest.mark.slow
def test_a_fault_that_returns_at_the_same_step_ends_the_run(cluster, recipe, tmp_path):
    (tmp_path / "fatal.py").write_text(
        "import os, time\n\nclass Fatal:\n    def on_step(self, event):\n"
        "        if event.step == 3:\n"
        "            time.sleep(3)  # for the driver to hear of step 2\n"
        "            os._exit(1)\n"
    )
    overrides = [f"rl.callbacks={tmp_path}/fatal.py:Fatal", "cluster.max_restarts=1"]
    with pytest.raises(RunError, match=r"controller died.*max_restarts=1.*past step 2"):
        cosmos_ray.train(recipe, overrides)


@pytest.mark.ray
@pytest.mark.slow
def test_a_stuck_callback_hits_a_deadline(cluster, tiny_model, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import time\n\nclass Stuck:\n    def on_step(self, event):\n        time.sleep(3600)\n"
    )
    overrides = [f"rl.callbacks={tmp_path}/stuck.py:Stuck", "cluster.max_restarts=0"]
    overrides += ["cluster.call_timeout_s=60", "cluster.storage_timeout_s=1"]
    with pytest.raises(RunError, match="controller has stood still since `step 1: updating`"):
        cosmos_ray.train(support.write_recipe(tmp_path, tiny_model, 4, "sft"), overrides)


@pytest.mark.ray
@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_number_of_ranks(cluster, tiny_model, tmp_path):
    recipe = support.write_recipe(tmp_path, tiny_model, 12, "sft")
    whole = support.train(recipe, "rl.max_steps=6", f"job.output_dir={tmp_path}/whole").output_dir
    for steps, ranks in ((2, 2), (4, 3)):
        cosmos_ray.train(recipe, [f"rl.max_steps={steps}", f"trainer.workers={ranks}"])
    run = support.train(recipe, "rl.max_steps=6").output_dir
    for name in ("train/loss_avg", "train/grad_norm"):
        assert support.history(run, name) == pytest.approx(support.history(whole, name), rel=1e-4)
