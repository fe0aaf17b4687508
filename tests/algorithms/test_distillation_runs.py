"""The three stages on a tiny generator, in this process, and what their exports generate."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cosmos_ray.algorithms.distilling import GuessProbe
from cosmos_ray.algorithms.dmd import DistributionMatching
from cosmos_ray.controller import driver
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.errors import UserError
from cosmos_ray.inference.generator import generator_in, open_studio
from cosmos_ray.inference.modes.scene import read_scene
from cosmos_ray.models.cosmos3.card import REGIME, regime_in
from cosmos_ray.video import read_frames, write_video
from tests import cosmos3 as generation
from tests import support, world
from tests.algorithms.test_flow_runs import saved_state
from tests.serving import server
from tests.support import Transcriber, history, train

pytestmark = pytest.mark.runs
SAMPLE = {"name": "s", "prompt": "blocks", "width": 64, "height": 32, "seed": 1}


def keys(algorithm, teacher):
    own = {
        "teacher_forcing": ["rl.chunk_size=1"],
        "dcm": ["rl.ema.enabled=true"],
        "dmd": [f"teacher.path={teacher}", "rl.critic_updates=1", "rl.random_exit=true"],
    }[algorithm]
    own += ["critic.optimizer.lr=0.003", "rollout.threads=1"] * (algorithm == "dmd")
    return [f"algorithm={algorithm}", "data.num_frames=9", "rl.batch_per_replica=2", *own]


@pytest.fixture(scope="module")
def plain(cosmos3):
    return cosmos3("edge")


@pytest.fixture(scope="module")
def causal(cosmos3):
    return cosmos3("causal")


@pytest.fixture
def recipe(tmp_path, causal):
    return world.write_world_recipe(tmp_path, causal, rows=4)


@pytest.mark.parametrize("algorithm", ["teacher_forcing", "dcm", "dmd"])
def test_each_stage_resumes_to_the_same_bits_and_exports_how_it_samples(
    tmp_path, cosmos3, plain, algorithm
):
    start = plain if algorithm == "teacher_forcing" else cosmos3("causal")
    recipe, overrides = world.write_world_recipe(tmp_path, start, rows=4), keys(algorithm, plain)
    overrides += ["data.controls=edge", "rl.validation={enabled: true, max_samples: 1}"]
    overrides += ["rl.reward=sharpness"] * (algorithm == "dcm")
    whole = train(recipe, *overrides, f"job.output_dir={tmp_path}/whole").output_dir
    assert not train(recipe, *overrides, progress=Transcriber(stop_after=1)).finished
    resumed = train(recipe, *overrides).output_dir
    assert support.recorded(resumed) == support.recorded(whole)
    torch.testing.assert_close(saved_state(resumed, 2), saved_state(whole, 2), rtol=0, atol=0)
    assert min(history(whole, "train/grad_norm")) > 0
    regime = json.loads((whole / "export" / REGIME).read_bytes())
    sigmas = [] if algorithm == "teacher_forcing" else generation.SIGMAS
    assert regime["sigmas"] == sigmas and regime["chunking"]["clip_frames"] == 9


def test_the_trainer_takes_the_engines_last_step_again(recipe, plain, device, request):
    if device == "cuda":
        request.getfixturevalue("cluster")
    overrides = [*keys("dmd", plain), f"cluster.device={device}", "data.controls=edge"]
    with support.started_team(recipe, *overrides, on_ray=device == "cuda") as (team, algorithm):
        batch, _ = algorithm.collect(team, support.encoded(recipe, *overrides), 1)
        batch, _ = team.trainer().infer(batch, GuessProbe(DistributionMatching(1).inputs, "again"))
        made = list(batch.fetch(batch.rows).values())
    assert len({fields["levels"][0] for fields in made}) > 1
    for fields in made:
        expected = fields["recordings"][0].latents.ravel()
        np.testing.assert_allclose(
            fields["again"], expected, atol=0.1 if device == "cuda" else 1e-4
        )


def generate(tmp_path, checkpoint, *flags, **fields):
    file = generation.write_samples(tmp_path / "sample.json", SAMPLE | fields)
    shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
    words = ["-i", file, "-o", out, "--checkpoint-path", checkpoint, "--debug", *flags]
    assert generation.run(*words) == {"s": "success"}
    return load_file(out / "s/latents.safetensors")["vision"], read_frames(
        str(out / "s/vision.mp4"), "", 999
    ).frames


def test_a_longer_video_begins_as_the_shorter_one_does(tmp_path, causal):
    file = shutil.copytree(causal, tmp_path / "wide") / REGIME
    regime = json.loads(file.read_bytes())
    file.write_text(json.dumps(regime | {"chunking": regime["chunking"] | {"size": 3}}))
    short, frames = generate(tmp_path, file.parent, num_frames=17)  # it ends inside a chunk
    long, more = generate(tmp_path, file.parent, num_frames=33)
    assert (len(frames), len(more)) == (17, 33)
    assert long[:, :5].equal(short) and long[:, -1].std() > 0.1


def test_progress_runs_once_through_all_chunks(tmp_path, causal):
    file = generation.write_samples(tmp_path / "s.json", SAMPLE | {"num_frames": 9})
    plan = generation.plan_of("-i", file, "-o", tmp_path, "--checkpoint-path", causal)
    generator, heard = generator_in(open_studio(plan.setup, torch.device("cpu"))), []
    generator.generate([read_scene(plan.jobs[0].sample, {})], lambda *step: heard.append(step))
    assert heard == [(done, 12) for done in range(1, 13)]


def test_an_adapters_file_brings_its_regime_and_a_map_keeps_its_rate(tmp_path, causal, plain):
    assert regime_in(causal / "model_index.json").sigmas == tuple(generation.SIGMAS)
    write_video(tmp_path / "map.mp4", generation.footage(9, 64, 32), 30, 10)
    file = generation.write_samples(
        tmp_path / "s.json", SAMPLE | {"wsm": {"control_path": "map.mp4"}}
    )
    plans = (
        generation.plan_of("-i", file, "-o", tmp_path, "--checkpoint-path", m)
        for m in (causal, plain)
    )
    assert [plan.jobs[0].sample.fps for plan in plans] == [None, 10]


@pytest.mark.ray
@pytest.mark.slow
def test_a_server_makes_the_long_video_that_generate_makes(tmp_path, causal):
    _, frames = generate(tmp_path, causal, num_frames=29)
    with server.command(tmp_path, "--checkpoint-path", causal, "--no-ui") as client:
        result = client.ok("/generate", SAMPLE | {"num_frames": 29})
        (tmp_path / "served.mp4").write_bytes(client.output(result))
    served = read_frames(str(tmp_path / "served.mp4"), "", 999).frames
    assert len(served) == 29 and np.abs(served.astype(int) - frames).mean() < 0.1


def test_a_control_of_any_length_is_followed_chunk_by_chunk(tmp_path, causal):
    def following(frames):
        write_video(tmp_path / "depth.mp4", generation.footage(frames, 64, 32), 10, 10)
        return generate(tmp_path, causal, depth={"control_path": "depth.mp4"})

    (short, _), (long, frames) = following(9), following(14)
    assert len(frames) == 14 and long.shape[1] == 5
    torch.testing.assert_close(long[:, :2], short[:, :2], atol=0.1, rtol=0)
    write_video(tmp_path / "first.mp4", generation.footage(21, 64, 32), 10, 10)
    given = {"vision_path": "first.mp4", "num_first_chunk_conditional_frames": 21}
    assert len(generate(tmp_path, causal, depth={"control_path": "depth.mp4"}, **given)[1]) == 14


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({"num_steps": 8}, [], "distilled to 4 steps"),
        ({"enable_sound": True}, [], "is causal, and makes no sound"),
        ({"model_mode": "image2image", "vision_path": "a.png"}, [], "has no image2image"),
        ({"vision_path": "a.mp4", "condition_frame_indexes_vision": [1]}, [], "from whole chunks"),
        ({}, ["--backend", "diffusers"], "has chunks or steps of its own"),
    ],
)
def test_a_causal_model_refuses_what_it_was_not_taught(tmp_path, causal, fields, flags, message):
    with pytest.raises(UserError, match=message):
        generate(tmp_path, causal, *flags, **fields)


def dry_run(recipe, *overrides):
    driver.dry_run(load_recipe(recipe, overrides), progress := Transcriber(), config_only=False)
    return progress.text


def test_ordinary_training_of_a_distilled_model_warns(recipe, cosmos3, plain):
    warning = "distilled to 4 steps, and flow_sft will undo the distillation"
    assert warning in dry_run(recipe)
    assert warning in dry_run(recipe, f"model.path={cosmos3('distilled')}")
    assert "undo" not in dry_run(recipe, f"model.path={plain}") + dry_run(
        recipe, *keys("dmd", plain)
    )


@pytest.mark.parametrize(
    ("algorithm", "key"),
    [
        ("nft", "rollout.guidance"),
        ("nft", "rl.validation.sampling.guidance"),
        ("flow_grpo", "rl.validation.sampling.guidance"),
    ],
)
def test_a_distilled_model_is_not_guided_towards_a_reward(tmp_path, cosmos3, algorithm, key):
    recipe = world.write_world_recipe(tmp_path, cosmos3("distilled"), algorithm)
    with pytest.raises(UserError, match="is distilled to 4 steps, unguided"):
        dry_run(recipe, "rl.validation.enabled=true", f"{key}=2")


def test_a_teacher_must_take_many_steps_and_share_the_latents(recipe, causal, plain, tmp_path):
    with pytest.raises(UserError, match=r"teacher\.path: .* is distilled itself"):
        dry_run(recipe, *keys("dmd", causal))
    file = shutil.copytree(plain, tmp_path / "other") / "vae/config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"latents_std": [9] * 4}))
    with pytest.raises(UserError, match="has another VAE"):
        dry_run(recipe, *keys("dmd", tmp_path / "other"))


def test_an_unfit_teacher_is_refused_before_the_first_stage(recipe, plain, causal, tmp_path):
    last = {"algorithm": "dmd", "teacher": {"path": str(causal)}}
    listed = json.dumps({"a": {"algorithm": "teacher_forcing", "rl": {"chunk_size": 1}}, "b": last})
    with pytest.raises(UserError, match=r"stage b: teacher\.path: .* is distilled itself"):
        train(recipe, f"model.path={plain}", "data.num_frames=9", f"stages={listed}")
    assert not (tmp_path / "run").exists()


def test_clips_that_do_not_suit_the_chunks_are_named(recipe, plain):
    forcing = [f"model.path={plain}", *keys("teacher_forcing", plain)]
    assert "warning" not in dry_run(recipe, *forcing)
    assert "has the 61 frames of a chunk" in dry_run(recipe, *forcing, "data.num_frames=61")
    assert "on clips of 9 frames" in dry_run(recipe, *keys("dmd", plain), "data.num_frames=5")


def test_the_critics_sound_gradient_does_not_hide_the_models(recipe, plain, monkeypatch):
    loss = DistributionMatching.loss
    monkeypatch.setattr(DistributionMatching, "loss", lambda *a: (loss(*a)[0] * torch.nan, {}))
    run = train(recipe, *keys("dmd", plain), "rl.max_steps=1").output_dir
    assert history(run, "train/skipped_update_count") == [1]


@pytest.mark.parametrize(
    ("algorithm", "override", "message"),
    [
        ("teacher_forcing", "rollout.num_steps=3", "rollout has no effect without rl.reward or"),
        ("teacher_forcing", "rl.history_chunks=2", r"need data\.num_frames=13 or more"),
        ("teacher_forcing", "rl.reward=sharpness", "only judges held-out samples"),
        ("dcm", "rl.sigmas=[1,0.5,0.7]", "must begin at 1, fall, and stay above 0"),
        ("dmd", "rollout.guidance=3", r"rollout\.guidance has no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused(recipe, algorithm, override, message):
    with pytest.raises(UserError, match=message):
        load_recipe(recipe, [*keys(algorithm, "teacher"), override])
