"""Whole runs of a tiny generator with controls, in this process."""

import json

import pytest

from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.errors import UserError
from tests import support, world
from tests.support import Transcriber, history, train

CONTROLS = "data.controls=[{name: edge, chance: 0.5, preset: [low, high]}, depth]"


@pytest.fixture
def recipe(tmp_path, cosmos3):
    recipe = world.write_world_recipe(tmp_path, cosmos3("edge"), rows=4)
    rows = map(json.loads, (path := tmp_path / "rows.jsonl").read_text().splitlines())
    support.write_rows(path, [row | {"depth": row.get("video") or row["image"]} for row in rows])
    return recipe


@pytest.mark.runs
def test_a_stopped_run_resumes_from_the_cache_to_the_same_bits(recipe, tmp_path):
    overrides = [CONTROLS, "rl.max_steps=3", "rl.batch_per_replica=2", "rl.control_dropout=0.4"]
    whole = train(recipe, *overrides, f"job.output_dir={tmp_path}/whole").output_dir
    overrides.append(f"data.latent_cache={tmp_path}/latents")
    assert not train(recipe, *overrides, progress=Transcriber(stop_after=2)).finished
    with pytest.raises(UserError, match=r"data\.controls was"):
        train(recipe, *overrides, "data.controls=depth")
    assert support.recorded(train(recipe, *overrides).output_dir) == support.recorded(whole)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.runs), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_validation_keeps_its_controls(recipe, tmp_path, device):
    overrides = ["data.controls=[edge, depth]", "rl.max_steps=1", "rollout.num_steps=1"]
    overrides += ["rl.validation={enabled: true, before_training: true, shown: 1}"]
    overrides += [f"cluster.device={device}", "trainer.compile=false"]
    always, seldom = (
        train(
            recipe, *overrides, f"rl.control_dropout={p}", f"job.output_dir={tmp_path}/{p}"
        ).output_dir
        for p in (0, 0.99)
    )
    assert history(always, "val/loss_avg")[0] == pytest.approx(history(seldom, "val/loss_avg")[0])
    assert history(always, "train/loss_avg") != history(seldom, "train/loss_avg")


def test_dropout_needs_controls():
    with pytest.raises(
        UserError, match=r"rl\.control_dropout has no effect without data\.controls"
    ):
        load_recipe("sft/world_quickstart", ["rl.control_dropout=0.2"])
