"""Real weights improve on held-out rows, under each shipped recipe's own settings."""

import statistics
import subprocess
import sys

import pytest

import cosmos_ray
from tests import support
from tests.support import history

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SMALL_ENGINE = "rollout.gpu_memory_utilization=0.06"


def run(recipe, folder, device, *overrides, model=support.REAL_MODEL):
    settings = [f"model.path={model}", f"job.output_dir={folder}", f"cluster.device={device}"]
    return cosmos_ray.train(recipe, [*settings, *overrides]).output_dir


def held_out(folder, metric):
    values = history(folder, f"val/{metric}")
    print("HELD OUT", metric, values)
    return values[0], values[-1]


def assert_on_policy(folder):
    gap = statistics.fmean(history(folder, "train/logprob_gap_exp_mean"))
    print("MEAN exp|gap|", gap)
    assert gap < 1.05


def test_sft_learns_to_write_orders(tmp_path):
    before, after = held_out(run("sft/quickstart", tmp_path, "cpu"), "row_accuracy")
    assert before < 0.1 and after > 0.7


def test_dpo_learns_to_prefer_the_true_order(tmp_path, device):
    before, after = held_out(run("dpo/quickstart", tmp_path, device), "dpo_accuracy")
    assert before < 0.7 and after > 0.9


def test_ppo_learns_to_add(tmp_path, device):
    before, after = held_out(run("ppo/quickstart", tmp_path, device, SMALL_ENGINE), "reward_mean")
    assert after > before + 0.25
    assert_on_policy(tmp_path)


def test_opd_comes_closer_to_the_larger_model(tmp_path):
    before, after = held_out(run("opd/quickstart", tmp_path, "cpu"), "loss_avg")
    assert after < 0.7 * before


@pytest.mark.gpu
def test_opd_passes_on_what_sft_taught_the_teacher(tmp_path):
    teacher = run("sft/quickstart", tmp_path / "teacher", "cuda")
    assert held_out(teacher, "row_accuracy")[1] > 0.7
    settings = [f"teacher.path={teacher}", "data.path=${recipes:}/data/orders", SMALL_ENGINE]
    settings += ["data.response_column=completion", "rl.reward=exact_match"]
    settings += ["rollout.max_tokens=40", "rl.max_steps=40", "rl.validation.every_steps=20"]
    settings += ["rl.jsd_beta=0.5", "rl.optimizer.lr=1e-4", "rl.keep_best=false"]
    student = run("opd/quickstart", tmp_path / "student", "cuda", *settings)
    before, after = held_out(student, "reward_mean")
    assert before < 0.1 and after > 0.5
    assert_on_policy(student)


@pytest.mark.gpu
def test_an_adapter_learns_to_add_by_grpo(tmp_path):
    settings = ["rl.adapters.rank=16", "rl.optimizer.lr=2e-4", SMALL_ENGINE]
    before, after = held_out(run("grpo/quickstart", tmp_path, "cuda", *settings), "reward_mean")
    assert after > before + 0.25
    assert_on_policy(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("frames", ["ordered", "shuffled"])
def test_motion_is_learned_only_from_frames_in_order(tmp_path, frames):
    script, clips = support.ROOT / "recipes" / "data" / "moving_shapes.py", tmp_path / "clips"
    flags = ["--shuffle-frames"] * (frames == "shuffled")
    subprocess.run([sys.executable, script, clips, *flags], check=True)
    done = run("sft/motion", tmp_path / "run", "cuda", f"data.path={clips}", model=support.REAL_VLM)
    before, after = held_out(done, "row_accuracy")
    assert before < 0.65
    assert after > 0.9 if frames == "ordered" else 0.35 < after < 0.65
