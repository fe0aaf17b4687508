import pytest
import torch

from cosmos_ray.checkpoint.store import CheckpointStore
from cosmos_ray.controller.plan import load_recipe, make_plan
from cosmos_ray.controller.undecodable import Undecodable
from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.codecs import VideoCodec
from tests.support import Transcriber, history, recorded, train, write_rows
from tests.world import exported_weights, write_world_recipe


@pytest.fixture
def recipe(tmp_path, cosmos3):
    return write_world_recipe(tmp_path, cosmos3("nano"))


def test_the_allowance_comes_a_thousand_rows_ahead():
    guard = Undecodable(0.029, 10**6, said := Transcriber())
    guard.in_training(["bad"] * 29, 32)
    with pytest.raises(UserError, match=r"^b: worse\. That makes 30 .*0\.029 allows 29 in 1000"):
        guard.in_training(["b: worse."], 1000)
    guard.in_training(["bad"] * 29, 1001)
    assert said.lines == ["warning: skipped bad"] * 58 and guard.count == 58


@pytest.mark.parametrize(("share", "rows", "allowed"), [(0.05, 8, 1), (0, 8, 0), (1, 3, 2)])
def test_validation_rounds_up_but_needs_a_row(share, rows, allowed):
    guard = Undecodable(share, 100, Transcriber())
    guard.in_validation(["bad"] * allowed, 0, rows)
    with pytest.raises(UserError, match=f"{allowed + 1} validation rows"):
        guard.in_validation(["bad"], allowed, rows)


def test_every_node_must_have_the_clips(recipe, tmp_path):
    plan = make_plan(load_recipe(recipe), tmp_path / "spool", Transcriber(), weights=False)
    assert str(tmp_path / "0.png") in plan.local_files.values()


@pytest.mark.runs
def test_bad_clips_are_skipped_and_counted_across_a_resume(recipe, tmp_path):
    for name in ("1.mp4", "4.png", "7.mp4"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:90])
    held = write_rows(tmp_path / "v.jsonl", [{"text": "a", "video": n} for n in ("6.png", "7.mp4")])
    run, checks = tmp_path / "run", f"rl.validation={{enabled: true, data: {{path: {held}}}}}"
    usual = recipe, checks, "data.shuffle=false", "rl.max_steps=3"
    for _ in range(2):  # the second time, only the checkpoint knows of the first bad clip
        with pytest.raises(UserError, match=r"line 5: .*4\.png.* makes 2 .* allows 1 in 6"):
            train(*usual, "data.max_undecodable=0.2")
        assert CheckpointStore(run).latest().manifest.step == 1
    train(*usual, "data.max_undecodable=0.4", progress=(said := Transcriber()))
    assert "warning: skipped" in said.text and "7.mp4" in said.text and "overlong" not in said.text
    assert history(run, "train/undecodable_row_count") == [1, 1, 1]
    assert history(run, "val/undecodable_row_count")[-1] == 1
    train(*usual, "data.max_undecodable=0.4", f"job.output_dir={tmp_path}/whole")
    assert recorded(run)[1] == recorded(tmp_path / "whole")[1]


@pytest.mark.runs
def test_a_run_is_the_same_with_an_empty_cache_a_full_one_or_none(recipe, tmp_path, monkeypatch):
    cached = f"data.latent_cache={tmp_path}/latents"
    train(recipe)
    train(recipe, cached, f"job.output_dir={tmp_path}/empty")
    monkeypatch.delattr(VideoCodec, "encode")
    train(recipe, cached, f"job.output_dir={tmp_path}/full")
    plain = exported_weights(tmp_path / "run")
    for run in ("empty", "full"):
        torch.testing.assert_close(exported_weights(tmp_path / run), plain, rtol=0, atol=0)
