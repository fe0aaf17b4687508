"""The transfer quick start under its own settings, judged by `generate` on its export."""

import runpy
import statistics

import pytest
from PIL import Image

import cosmos_ray
from cosmos_ray.video import read_frames
from tests import cosmos3 as generation
from tests import world

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
SHAPES = runpy.run_path(world.SHAPES)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    return cosmos_ray.train("sft/transfer_quickstart", [f"job.output_dir={folder}"]).output_dir


@pytest.mark.parametrize("hints", [["edge"], ["seg"], ["edge", "seg"]], ids="+".join)
def test_samples_follow_their_control_and_not_a_shuffled_one(trained, tmp_path, hints):
    held_out = SHAPES["masked"](world.SHAPES.with_suffix("") / "validation.json")
    rows, samples = [row for row in held_out if "video" in row], []
    for at, row in enumerate(rows):
        for column in ("video", "seg"):
            (tmp_path / f"{at}.{column}.mp4").write_bytes(row[column])
        for name, source in (("own", at), ("shuffled", (at + 1) % len(rows))):
            sample = {"name": f"{name}{at}", "prompt": row["caption"], "seed": at}
            if "edge" in hints:
                sample |= {"edge": True, "vision_path": f"{source}.video.mp4"}
            if "seg" in hints:
                sample |= {"seg": {"control_path": f"{source}.seg.mp4"}}
            samples.append(sample)
    file = generation.write_samples(tmp_path / "samples.jsonl", *samples)
    generation.run("-i", file, "-o", tmp_path / "out", "--checkpoint-path", trained)

    def videos(pattern):
        files = (str(tmp_path / pattern.format(at)) for at in range(len(rows)))
        return [read_frames(file, "a test").frames for file in files]

    clips, made = videos("{}.video.mp4"), videos("out/own{}/vision.mp4")
    own = statistics.fmean(map(SHAPES["overlap"], made, clips))
    shuffled = statistics.fmean(map(SHAPES["overlap"], videos("out/shuffled{}/vision.mp4"), clips))
    lasts, captions = (Image.fromarray(video[-1]) for video in made), (r["caption"] for r in rows)
    colour = statistics.fmean(map(SHAPES["right_colour"], lasts, captions))
    print("OVERLAP", hints, own, "SHUFFLED", shuffled, "RIGHT COLOUR", colour, "OF", len(rows))
    assert own >= 0.65 and own >= 2 * shuffled and colour >= 0.8
