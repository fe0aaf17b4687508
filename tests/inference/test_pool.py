"""Batches on Ray Data's actors, some of which die."""

import os
import subprocess
import sys
import time

import pytest
import ray
import torch
from safetensors.torch import load_file

from cosmos_ray.cli.main import main
from tests.cosmos3 import result_in, run, write_samples

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

PICTURE = {"width": 32, "height": 32, "num_frames": 1, "num_steps": 2, "seed": 3}
# A user's classifier runs inside the replica, so it can end that process.
SABOTEUR = """
import os, pathlib, psutil, signal, time

def check(text):
    once = pathlib.Path(__file__).with_name("died")
    if text == "stall":
        time.sleep(600)
    if text == "always" or (text == "once" and not once.exists()):
        once.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if text == "huge" or (text == "follower" and not once.exists()):
        siblings = psutil.Process().parent().children()  # the actors of this test's Ray
        (follower,) = (each for each in siblings if "ray::Follower" in "".join(each.cmdline()))
        if text == "huge":
            follower.rlimit(psutil.RLIMIT_AS, (follower.memory_info().vms,) * 2)
        else:
            once.touch()
            follower.kill()
    return True
"""


def command(folder, checkpoint, prompts):
    (folder / "saboteur.py").write_text(SABOTEUR)
    samples = [PICTURE | {"name": prompt, "prompt": prompt} for prompt in prompts]
    words = [
        "-i",
        write_samples(folder / "samples.jsonl", *samples),
        "--checkpoint-path",
        checkpoint,
    ]
    return [*map(str, words), "--device", "cpu"]


def generate(folder, words, *flags):
    guard = ("--guardrail-classifier", f"{folder}/saboteur.py:check")
    return main(["generate", *words, "-o", str(folder / "out"), *guard, *flags])


def assert_the_cluster_comes_free():
    deadline, whole = time.monotonic() + 30, ray.cluster_resources()["CPU"]
    while ray.available_resources().get("CPU") != whole:
        assert time.monotonic() < deadline, ray.available_resources()
        time.sleep(0.2)


def test_a_batch_outlives_a_replica(tmp_path, cosmos3, capsys):
    words = command(tmp_path, cosmos3("nano"), ["first", "once", "third", "fourth"])
    assert generate(tmp_path, words, "--max-num-seqs", "2", "--dp-replicate-size", "2") == 0
    said = capsys.readouterr().out
    assert "2 replicas on cpu" in said and "a replica died" in said and "[4/4]" in said
    run(*words, "-o", tmp_path / "calm")
    for name in ("first", "once", "third", "fourth"):
        ours, calm = (tmp_path / each / name / "vision.jpg" for each in ("out", "calm"))
        assert ours.read_bytes() == calm.read_bytes()
    assert not list((tmp_path / "out").glob(".*"))
    assert_the_cluster_comes_free()


def test_a_model_that_cannot_load_ends_the_run(tmp_path, cosmos3, capsys):
    broken = tmp_path / "broken"
    (broken / "transformer").mkdir(parents=True)
    (broken / "transformer/config.json").write_text('{"hidden_size": 64}')
    assert generate(tmp_path, command(tmp_path, broken, ["first", "second", "third"])) == 2
    assert "text_tokenizer" in capsys.readouterr().err
    assert_the_cluster_comes_free()


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["always", "stall"])
def test_a_sample_that_always_kills_or_stalls_fails_alone(tmp_path, cosmos3, prompt):
    words = command(tmp_path, cosmos3("nano"), ["first", prompt, "third"])
    assert generate(tmp_path, words, "--max-num-seqs", "2", "--call-timeout-s", "30") == 1
    results = {name: result_in(tmp_path / "out" / name) for name in ("first", prompt, "third")}
    assert [result["status"] for result in results.values()] == ["success", "error", "success"]
    assert "3 replicas died" in results[prompt]["message"]
    assert_the_cluster_comes_free()


@pytest.mark.slow
def test_a_replica_of_two_ranks_outlives_its_follower(tmp_path, cosmos3, capsys):
    words = command(tmp_path, cosmos3("nano"), ["first", "follower", "third"])
    assert generate(tmp_path, words, "--cp-size", "2", "--dp-shard-size", "2", "--debug") == 0
    said = capsys.readouterr().out
    assert "1 replica on cpu, of 2 ranks" in said and "rank 1 of the replica died" in said
    run(*words, "-o", tmp_path / "calm", "--debug")
    for name in ("first", "follower", "third"):
        ours, calm = (
            load_file(tmp_path / n / name / "latents.safetensors") for n in ("out", "calm")
        )
        torch.testing.assert_close(ours, calm, rtol=0, atol=1e-4)
    assert_the_cluster_comes_free()


@pytest.mark.slow
def test_a_sample_that_a_follower_has_no_memory_for_fails_once(tmp_path, cosmos3, capsys):
    words = command(tmp_path, cosmos3("nano"), [])
    huge = PICTURE | {"name": "huge", "prompt": "huge", "width": 2048, "height": 2048}
    first, third = (PICTURE | {"name": name, "prompt": name} for name in ("first", "third"))
    write_samples(tmp_path / "samples.jsonl", first, huge | {"num_frames": 33}, third)
    assert generate(tmp_path, words, "--cfgp-size", "2") == 1
    results = {name: result_in(tmp_path / "out" / name) for name in ("first", "huge", "third")}
    assert [result["status"] for result in results.values()] == ["success", "error", "success"]
    assert results["huge"]["message"].startswith("Rank 1 of the replica: ")
    assert capsys.readouterr().out.count("a replica died") == 1
    assert_the_cluster_comes_free()


def test_more_ranks_than_the_machine_has_room_for_are_refused(tmp_path, cosmos3, capsys):
    words = command(tmp_path, cosmos3("nano"), ["first"])
    assert generate(tmp_path, words, "--cp-size", "4", "--cfgp-size", "1000") == 2
    assert "--cp-size 4 --cfgp-size 1000: that takes 4000 CPU" in capsys.readouterr().err


@pytest.mark.slow
def test_a_busy_cluster_is_waited_for_only_so_long(tmp_path, cosmos3, capsys):
    from ray.util.placement_group import placement_group, remove_placement_group

    everything = placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert everything.wait(60)
    words = command(tmp_path, cosmos3("nano"), ["first"])
    try:
        assert generate(tmp_path, words, "--placement-timeout-s", "2") == 2
    finally:
        remove_placement_group(everything)
    assert "No CPU came free" in capsys.readouterr().err
    assert_the_cluster_comes_free()


@pytest.mark.gpu
def test_both_towers_take_the_gpu_in_turn(tmp_path, cosmos3, capsys):
    asking = {"name": "asking", "model_mode": "reasoner", "prompt": "What?", "max_new_tokens": 8}
    video = PICTURE | {"name": "video", "num_frames": 9, "num_steps": 4, "enable_sound": True}
    file = write_samples(tmp_path / "samples.jsonl", asking, video)
    words = ["-i", file, "-o", tmp_path, "--checkpoint-path", cosmos3("nano")]
    assert main(["generate", *map(str, words), "--gpu-memory-gib", "6", "--debug"]) == 0
    said = capsys.readouterr().out
    assert "reasoner: 1 replica on cuda" in said and "GPU memory: about" in said
    assert [result_in(tmp_path / name)["status"] for name in ("asking", "video")] == ["success"] * 2


def with_two_gpus(folder, words, **variables):
    """Ray is told that there are two."""
    variables |= {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "COSMOS_RAY_GPU_BACKEND": "gloo"}
    words = ["generate", *words, "-o", str(folder), "--device", "cuda", "--debug"]
    done = subprocess.run(
        [sys.executable, "-m", "cosmos_ray", *words],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test goes further")
def test_a_replica_of_two_gpus_is_placed(tmp_path, cosmos3):
    said = with_two_gpus(tmp_path, command(tmp_path, cosmos3("nano"), ["first"]))
    assert "of 2 ranks" in said and "torch cannot use it" in said


@pytest.mark.gpu
def test_a_spare_gpu_joins_the_replica_and_the_sample_stays(tmp_path, cosmos3):
    words = [*command(tmp_path, cosmos3("nano"), ["first"]), "--dtype", "float32"]
    words += ["--no-use-torch-compile"]
    said = with_two_gpus(tmp_path / "two", words, CUDA_VISIBLE_DEVICES="0,0")
    assert "of 2 ranks" in said and result_in(tmp_path / "two/first")["status"] == "success", said
    assert main(["generate", *words, "-o", str(tmp_path / "one"), "--debug"]) == 0
    latents = [load_file(next((tmp_path / each).rglob("*.safetensors"))) for each in ("one", "two")]
    torch.testing.assert_close(*latents, atol=1e-3, rtol=0)
