import base64
import io
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cosmos_ray.cli.train import _before_and_after
from cosmos_ray.controller.journal import Journal
from cosmos_ray.controller.plan import Plan, load_recipe
from cosmos_ray.controller.showcase import Showcase
from cosmos_ray.monitoring import grid
from cosmos_ray.protocols.batch import Transcript
from cosmos_ray.storage import files_in, remove_tree, write_atomically
from tests.s3_server import BUCKET
from tests.support import Transcriber, records


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def flat(value, prompt="a <b>", reward=math.nan):
    return Transcript(prompt, "", None, reward, np.full((1, 16, 16, 3), value, np.uint8))


def run(recipe, shown, *overrides, resumed_at=None):
    """The part of a run that keeps its records. Returns its folder."""
    recipe = load_recipe(str(recipe), overrides)
    resume = resumed_at and SimpleNamespace(manifest=SimpleNamespace(step=resumed_at))
    held = SimpleNamespace(is_held=lambda: True)
    plan = Plan(recipe, None, None, "", resume, {}, lease=held)
    plan.desk.mkdir(parents=True, exist_ok=True)
    write_atomically(plan.folder / "config_resolved.yaml", "")
    link = SimpleNamespace(progress=Transcriber(), logged=lambda _: None)
    with Showcase(plan), Journal(plan, link) as journal:
        for step, samples in shown.items():
            journal.show(step, "val", samples)
            journal.log(step, {"val/loss_avg": 1.0})
    if plan.desk != plan.folder:
        remove_tree(plan.desk)
    return plan.folder


def embedded(folder):
    page = (folder / "report.html").read_bytes().decode()
    urls = re.findall(r'<img src="data:image/\w+;base64,([^"]*)"', page)
    assert page.count("src=") == len(urls) and "img-src data:;" in page
    return page, [Image.open(io.BytesIO(base64.b64decode(url))) for url in urls]


def test_a_grid_holds_each_sample_s_own_pixels_and_a_video_s_ends():
    picture, video = noise(1, 20, 32), noise(16, 200, 130)
    samples = [Transcript("\ud800 é猫" + "x" * 999, "", None, 1, each) for each in (picture, video)]
    whole, boxes = grid.draw(samples)
    enlarged, strip = (np.asarray(whole.crop(box)) for box in boxes)
    assert np.array_equal(enlarged, np.kron(picture[0], np.ones((4, 4, 1))))
    frames = [strip[:, at : at + 130] for at in range(0, strip.shape[1], 132)]
    assert np.array_equal(frames, video[::3])


def test_a_prompt_s_samples_share_a_row_and_a_grid_has_a_limit(monkeypatch):
    samples = [flat(0, prompt) for prompt in "aaaabbbbcccc"]
    tops = [box[1] for box in grid.draw(samples)[1]]
    assert tops.count(tops[0]) == 8
    monkeypatch.setattr(grid, "MAX_PIXELS", 12 * 40 * 40)
    assert {(r - left, b - t) for left, t, r, b in grid.draw(samples)[1]} == {(40, 40)}


@pytest.mark.parametrize("on_s3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_grids_reach_the_folder_and_the_report_across_a_resume(recipe, request, tmp_path, on_s3):
    place = []
    if on_s3:
        request.getfixturevalue("s3")
        place = [f"job.output_dir={BUCKET}/{tmp_path.name}"]
    before = [flat(10, reward=0.25), flat(20, "other")]
    run(recipe, {0: before, 2: before, 3: before, 5: before}, *place)
    folder = run(recipe, {4: [flat(30, "other"), flat(40, reward=0.75)]}, *place, resumed_at=2)
    assert files_in(folder / "samples") == [f"val_00000{step}.png" for step in (0, 2, 4)]
    assert records(folder / "samples.jsonl")[-1] == {
        "step": 4,
        "split": "val",
        "prompt": "a <b>",
        "completion": "",
        "reference": None,
        "reward": 0.75,
        "grid": "samples/val_000004.png",
        "box": [144, 8, 272, 136],
    }
    page, pictures = embedded(folder)
    assert [np.unique(each).tolist() for each in pictures] == [[20], [30], [10], [40]]
    assert re.findall(r"reward [\d.]+|no reward", page) == ["reward 0.25", "reward 0.75"]
    assert "a &lt;b&gt;" in page
    assert [line.split() for line in _before_and_after(folder, "val/loss_avg")[1:]] == [
        ["before", str(folder / "samples/val_000000.png")],
        ["after", str(folder / "samples/val_000004.png")],
    ]


def test_tensorboard_has_the_grid_and_the_report_outlives_it(recipe):
    folder = run(recipe, {1: [flat(10)]})
    (event,) = EventAccumulator(str(folder / "tensorboard")).Reload().Images("val/samples")
    file = folder / "samples/val_000001.png"
    assert np.array_equal(Image.open(io.BytesIO(event.encoded_image_string)), Image.open(file))
    file.write_bytes(file.read_bytes()[:99])
    page, pictures = embedded(run(recipe, {2: [flat(20)]}, resumed_at=1))
    assert "samples/val_000001.png cannot be read" in page and len(pictures) == 1


@pytest.mark.runs
def test_wandb_has_the_grid_and_the_page_stays_small(recipe):
    samples = [Transcript("p", "", None, 1, noise(6, 256, 256))] * 17
    folder = run(recipe, {1: samples}, "job.wandb_mode=offline")
    assert any(re.search(r"media/images/val/samples.*png", name) for name in files_in(folder))
    page, pictures = embedded(folder)
    assert len(pictures) == 16 and len(page) < 16 * 82_000
