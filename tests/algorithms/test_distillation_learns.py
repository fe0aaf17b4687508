"""Each stage learns: on a CPU, clips that are all red or all blue; on a GPU, the quick start."""

import json

import numpy as np
import pytest

import cosmos_ray
from cosmos_ray.video import write_video
from tests.benchmarks import distilled
from tests.support import ROOT, history, train, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
COLOURS = np.array([(255, 0, 0), (0, 0, 255)], np.uint8)
SHAPES = ROOT / "recipes/models/shapes"
FROM_SCRATCH = ["model.from_scratch=true", "rl.noise.law=uniform"]
ONE_STEP = ["rl.sigmas=[1]", "rl.teacher_guidance=1"]
JUDGES = [{"function": f"{ROOT}/tests/user_rewards.py:{name}"} for name in ("purity", "is_red")]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    for at in range(12):  # their lengths tell them apart
        write_video(folder / f"{at}.mp4", np.tile(COLOURS[at % 2], (9 + at, 16, 16, 1)), 8, 10)
    rows = [{"caption": "a square", "video": f"{at}.mp4"} for at in range(12)]
    held_out = {"path": str(write_rows(folder / "held_out.jsonl", rows[8:]))}
    recipe = {
        "data": {"path": str(write_rows(folder / "rows.jsonl", rows[:8]))}
        | {"width": 16, "height": 16, "num_frames": 9, "latent_cache": str(folder / "latents")},
        "trainer": {"threads": 1},
        "rl": {"batch_per_replica": 16, "save_every": 0, "optimizer": {"schedule": "linear"}}
        | {"noise": {"shift": 10}},  # the colour is settled at the highest levels
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    judged = {"enabled": True, "before_training": True, "every_steps": 0, "data": held_out}

    def run(algorithm, start, steps, lr, *overrides):
        own = [f"algorithm={algorithm}", f"model.path={start}", f"rl.max_steps={steps}"]
        own += [f"rl.optimizer.lr={lr}", f"job.output_dir={folder / algorithm}", *overrides]
        if algorithm != "flow_sft":
            own += [f"rl.validation={json.dumps(judged)}", f"rl.reward={json.dumps(JUDGES)}"]
            own += ["rl.validation.sampling.n_generation=8", "rollout.threads=1"]
        return train(str(folder / "recipe.yaml"), *own).output_dir

    return run


@pytest.fixture(scope="module")
def causal(stage):
    return stage("teacher_forcing", SHAPES, 400, 2e-3, *FROM_SCRATCH, "rl.chunk_size=1")


def assert_learned(run):
    """To make clips of one colour throughout, and not always the same one."""
    before, after = history(run, "val/reward/purity_mean")
    print(before, after, red := history(run, "val/reward/is_red_mean")[-1])
    assert before < 0.35 and after > 0.6 and 0.15 < red < 0.85


def test_teacher_forcing_keeps_a_videos_colour_from_chunk_to_chunk(causal):
    assert_learned(causal)


def test_consistency_turns_one_steps_blend_into_one_colour(stage, causal):
    assert_learned(stage("dcm", causal, 200, 5e-4, *ONE_STEP, "rl.teacher_steps=8"))


def test_dmd_turns_one_steps_blend_into_one_colour(stage, causal):
    teacher = stage("flow_sft", SHAPES, 400, 2e-3, *FROM_SCRATCH, "rl.clean_frames=[1]")
    own = [f"teacher.path={teacher}", "critic.optimizer.lr=5e-4", "rl.reuse_samples=true"]
    assert_learned(stage("dmd", causal, 60, 1e-4, *ONE_STEP, *own, "rl.critic_updates=3"))


@pytest.mark.gpu
def test_four_steps_come_up_to_the_teachers_many(tmp_path):
    cosmos_ray.train("distill/quickstart", [f"job.output_dir={tmp_path}"])
    scores = distilled.measure(tmp_path)
    (ours, error), (few, its_error) = (
        scores["distilled, 4 steps"],
        scores["teacher, 4 steps at guidance 3"],
    )
    assert ours > 0.9 * scores["teacher, 24 steps at guidance 3"][0]
    assert ours - few > 3 * np.hypot(error, its_error)
