"""distill/nano's stages on Ray with a tiny model: on a GPU, compiled and in bf16."""

import math

import pytest

import cosmos_ray
from cosmos_ray.cli.main import main
from cosmos_ray.video import read_frames, write_video
from tests import cosmos3 as generation
from tests.support import history, write_rows

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]


def test_the_result_follows_a_longer_control(cluster, cosmos3, tmp_path, device):
    rows = [{"caption": f"a drive {at}", "video": f"{at}.mp4", "wsm": "0.mp4"} for at in range(4)]
    for at in range(4):
        write_video(tmp_path / f"{at}.mp4", generation.footage(21, 64, 32, at), 30, 10)
    overrides = [f"model.path={cosmos3('nano')}", f"job.output_dir={tmp_path}/run"]
    overrides += [f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}", "data.workers=1"]
    overrides += ["data.width=64", "data.height=32", "data.num_frames=9"]
    overrides += ["rl.chunk_size=1", "rl.critic_updates=1", "rl.max_steps=2", "trainer.workers=1"]
    overrides += ["rl.batch_per_replica=2", "rl.validation={max_samples: 1, shown: 0}"]
    run = cosmos_ray.train("distill/nano", [*overrides, f"cluster.device={device}"]).output_dir
    for stage in ("causal", "consistent", "matched"):
        norms = history(run / "stages" / stage, "train/grad_norm")
        assert len(norms) == 2 and all(0 < norm < math.inf for norm in norms)
    sample = {"name": "s", "prompt": "a drive", "width": 64, "height": 32}
    file = generation.write_samples(
        tmp_path / "s.json", sample | {"wsm": {"control_path": "0.mp4"}}
    )
    words = ["-i", file, "-o", tmp_path / "out", "--checkpoint-path", run, "--device", device]
    assert main(["generate", *map(str, words)]) == 0
    frames = read_frames(str(tmp_path / "out/s/vision.mp4"), "", 999).frames
    assert len(frames) == 21 and frames[-1].std() > 1
