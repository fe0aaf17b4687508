"""`cosmos-ray serve` with replicas of two ranks: swaps, faults and scaling."""

import io
import shutil

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.cosmos3 import run, write_samples
from tests.services import wait_for
from tests.serving.server import PICTURE, command, replicas, retrain

pytestmark = [pytest.mark.ray, pytest.mark.slow]

TWO_RANKS = ["--name", "m", "--endpoints", "generate", "--no-ui", "--device", "cpu"]
TWO_RANKS += ["--world-size", 2]


def followers(server):
    found = []
    for child in psutil.Process(server.process.pid).children(recursive=True):
        try:
            found += [child] * ("ray::Follower" in "".join(child.cmdline()))
        except psutil.Error:
            continue
    return found


def picture(server):
    return np.array(Image.open(io.BytesIO(server.output(server.ok("/generate", PICTURE)))), int)


def on_one_rank(checkpoint, out):
    file = write_samples(out.with_suffix(".json"), PICTURE | {"name": "cup"})
    run("-i", file, "-o", out, "--checkpoint-path", checkpoint)
    return np.array(Image.open(out / "cup/vision.jpg"), int)


def test_sharded_weights_are_swapped_and_a_dead_follower_costs_no_request(cosmos3, tmp_path):
    folder = shutil.copytree(cosmos3("nano"), tmp_path / "model")
    words = ["--checkpoint-path", folder, *TWO_RANKS, "--dp-shard-size", 2, "--cp-size", 2]
    with command(tmp_path, *words, "--watch", "--watch-interval-s", 0.5) as server:
        old = on_one_rank(folder, tmp_path / "old")
        assert np.abs(picture(server) - old).max() <= 2
        (follower,) = followers(server)

        retrain(folder, float("nan"))
        wait_for(lambda: "holds NaN" in server.log.read_text(), "the refusal", 60)
        assert np.abs(picture(server) - old).max() <= 2
        shutil.copytree(cosmos3("nano"), folder, dirs_exist_ok=True)
        retrain(folder, -2)
        new = on_one_rank(folder, tmp_path / "new")
        assert np.abs(new - old).max() > 10
        wait_for(lambda: np.abs(picture(server) - new).max() <= 2, "the swap", 60)
        assert followers(server) == [follower]

        follower.kill()
        assert np.abs(picture(server) - new).max() <= 2
        assert "rank 1 of the replica died" in server.log.read_text()


def test_a_request_too_large_fails_at_once_and_an_idle_replica_frees_all_ranks(cosmos3, tmp_path):
    scaling = ["--min-replicas", 0, "--max-replicas", 1, "--downscale-delay-s", 10]
    with command(tmp_path, "--checkpoint-path", cosmos3("nano"), *TWO_RANKS, *scaling) as server:
        first = picture(server)
        (follower,) = followers(server)
        follower.rlimit(psutil.RLIMIT_AS, (follower.memory_info().vms,) * 2)
        huge = {"model_mode": "text2video", "width": 1024, "height": 1024, "num_frames": 121}
        reply = server.post("/generate", json=PICTURE | huge)
        assert reply.status_code == 500 and "Rank 1 of the replica" in reply.text
        assert np.array_equal(picture(server), first)
        wait_for(lambda: not replicas(server, "generate-m") + followers(server), "no replica")
