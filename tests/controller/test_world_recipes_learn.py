"""The generator's quick starts, under their own settings: the others go on from the first."""

import itertools
import math
import runpy
import statistics

import pytest
from PIL import Image

import cosmos_ray
from tests import cosmos3 as generation
from tests import world
from tests.support import history

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def run(recipe, folder, *overrides):
    return cosmos_ray.train(recipe, [f"job.output_dir={folder}", *overrides]).output_dir


@pytest.fixture(scope="module")
def drawing(tmp_path_factory):
    return run("sft/world_quickstart", tmp_path_factory.mktemp("sft"))


def test_fresh_samples_have_the_prompted_colour(drawing, tmp_path):
    shapes = runpy.run_path(world.SHAPES)
    asked = list(itertools.product(shapes["COLOURS"], shapes["SHAPES"], range(10)))
    samples = [
        {"name": str(at), "prompt": f"a {colour} {shape}", "seed": at, "num_frames": 1}
        for at, (colour, shape, _) in enumerate(asked)
    ]
    file = generation.write_samples(tmp_path / "samples.jsonl", *samples)
    generation.run("-i", file, "-o", tmp_path / "out", "--checkpoint-path", drawing)
    pictures = (Image.open(next(tmp_path.glob(f"out/{at}/vision.*"))) for at in range(len(asked)))
    seen = zip(map(shapes["colour_seen"], pictures), asked, strict=True)
    share = statistics.fmean(found == colour for found, (colour, *_) in seen)
    print("RIGHT COLOUR", share)
    assert share >= 0.8


@pytest.mark.parametrize("recipe", ["nft/quickstart", "nft/motion", "flow_grpo/quickstart"])
def test_the_reward_rises_on_held_out_prompts(drawing, tmp_path, recipe):
    run(recipe, tmp_path, f"model.path={drawing}")
    means, deviations = (history(tmp_path, f"val/reward_{name}") for name in ("mean", "std"))
    error = math.hypot(deviations[0], deviations[-1]) / math.sqrt(4 * 24)  # prompts, samples
    print("HELD OUT", means, "STANDARD ERROR", error)
    assert means[-1] - means[0] > 3 * error


def test_dpo_prefers_large_shapes(drawing, tmp_path):
    run("dpo/world_quickstart", tmp_path, f"model.path={drawing}")
    print("HELD OUT", accuracies := history(tmp_path, "val/dpo_accuracy"))
    assert accuracies[0] == 0.5 and accuracies[-1] >= 0.7
