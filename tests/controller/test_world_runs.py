"""A generator's run around its steps: its start, its checks, its pictures, faults and exports."""

import itertools
import shutil
from fnmatch import fnmatchcase

import pytest
import torch

from cosmos_ray.cli.main import main
from cosmos_ray.config.generator import GeneratorSettings
from cosmos_ray.config.training import OptimizerSettings
from cosmos_ray.controller import driver
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.errors import Fault, UserError
from cosmos_ray.models import source
from cosmos_ray.models.cosmos3 import scratch
from cosmos_ray.storage import files_in, names_in
from cosmos_ray.workers.flow_rollout import FlowRolloutWorker
from tests import cosmos3 as generation
from tests import support, upstream, world
from tests.support import Transcriber, records, train

pytestmark = pytest.mark.runs
SCRATCH = "model.from_scratch=true"


@pytest.fixture
def recipe(tmp_path, cosmos3):
    return world.write_world_recipe(tmp_path, cosmos3("nano"), rows=3)


def dry_run(recipe, *overrides):
    driver.dry_run(load_recipe(recipe, overrides), progress := Transcriber(), config_only=False)
    assert progress.lines[-1] == "The recipe and its data are valid."
    return progress.text


def without(file, checkpoint, folder):
    (shutil.copytree(checkpoint, folder / "partial") / file).unlink()
    return f"model.path={folder}/partial"


def test_a_dry_run_from_scratch_needs_no_weights_and_writes_none(recipe, cosmos3, tmp_path):
    weightless = without(world.WEIGHTS, cosmos3("nano"), tmp_path)
    dry_run(recipe, weightless, SCRATCH)
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match=f"There is no .*{world.WEIGHTS}"):
        dry_run(recipe, weightless)


def test_a_dry_run_of_a_toml_file_that_starts_from_dcp(cosmos3, tmp_path, monkeypatch):
    theirs = upstream.write_run(tmp_path / "theirs", upstream.network(cosmos3("nano")))
    (clips := tmp_path / "clips/train").mkdir(parents=True)
    window = {"start_frame": 0, "end_frame": 60, "temporal_interval": 1, "caption": "blocks"}
    row = {"duration": 2.5, "vision_path": world.write_media(clips, 2)[1].name}
    support.write_rows(clips / "video_dataset_file.jsonl", [row | {"t2w_windows": [window]}])
    monkeypatch.setenv("DATASET_PATH", str(clips.parent))
    monkeypatch.setenv("IMAGINAIRE_OUTPUT_ROOT", str(tmp_path / "out"))
    file = tmp_path / "job.toml"
    file.write_text(f'job.experiment = "vision_sft_nano"\ncheckpoint.load_path = "{theirs}"\n')
    overrides = ["cluster.device=cpu", "rl.batch_per_replica=1", "trainer.workers=1"]
    assert "left behind" in dry_run(str(file), *overrides, f"model.base={cosmos3('nano')}")
    assert not (tmp_path / "out").exists()


def test_from_scratch_downloads_all_but_the_transformers_weights(cosmos3, tmp_path, monkeypatch):
    hub, cache, fetched = cosmos3("nano"), tmp_path / "cache", set()

    def download_file(name, key, file, revision):
        if not (hub / file).is_file():
            return None
        fetched.add(file)
        (cache / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(hub / file, cache / file)

    def download(name, key, revision, ignore_patterns=()):
        for file in files_in(hub):
            if not any(fnmatchcase(file, pattern) for pattern in ignore_patterns):
                download_file(name, key, file, revision)
        return cache

    monkeypatch.setattr(source, "download_file", download_file)
    monkeypatch.setattr(scratch, "download", download)
    scratch.write_random(GeneratorSettings(path="some/model"), tmp_path / "new", 0, weights=True)
    assert world.WEIGHTS not in fetched
    assert {world.WEIGHTS, f"vae/{source.DIFFUSERS_WEIGHTS}"} <= {*files_in(tmp_path / "new")}


def test_a_run_keeps_one_readable_start_that_moves_with_it(recipe, tmp_path):
    with pytest.raises(UserError, match="nowhere"):
        train(recipe, SCRATCH, f"data.path={tmp_path}/nowhere")
    assert not names_in(tmp_path / "run")
    run = train(recipe, SCRATCH, "rl.max_steps=1").output_dir
    with pytest.raises(UserError, match=r"rl\.seed was"):
        train(recipe, SCRATCH, "rl.seed=1")
    (start,) = run.glob("start_*")
    assert len({file.stat().st_mode for file in start.glob("transformer/*")}) == 1
    moved = run.rename(tmp_path / "moved")
    assert main(["export", str(moved), "-o", f"{tmp_path}/again/export"]) == 0
    torch.testing.assert_close(*map(world.exported_weights, (moved, tmp_path / "again")))


@pytest.mark.parametrize(
    ("part", "overrides"),
    [("vae", []), ("vae", [SCRATCH]), ("sound_tokenizer", ["data.sound=true"])],
)
def test_a_codec_without_weights_is_found_while_planning(
    recipe, cosmos3, tmp_path, part, overrides
):
    partial = without(f"{part}/{source.DIFFUSERS_WEIGHTS}", cosmos3("nano"), tmp_path)
    for command in (dry_run, train):
        with pytest.raises(UserError, match=f"partial has no {part}/"):
            command(recipe, partial, *overrides)
    assert not (tmp_path / "run").exists()


def test_settings_that_would_do_nothing_are_named(recipe):
    with pytest.raises(UserError, match=r"nothing would train: without data\.robot, no row"):
        train(recipe, "rl.optimizer.train_keys=action_proj")
    some = "rl.optimizer.train_keys=[audio_proj,time_embedder]"
    assert "train_keys: without data.sound, no row reaches audio_proj" in dry_run(recipe, some)
    assert "warning" not in dry_run(recipe, some, "data.sound=true") + dry_run(recipe)
    for setting in ("model.use_ema_weights=false", "model.base=Cosmos3-Nano"):
        with pytest.raises(UserError, match=r"has no effect with model\.from_scratch"):
            train(recipe, SCRATCH, setting)


@pytest.mark.parametrize("layer", ["action_proj_in", "audio_modality_embed"])
def test_an_idle_rank_goes_back_through_the_blocks_for_the_others_input_layers(cosmos3, layer):
    spec = {"optimizer": OptimizerSettings(train_keys=(layer,))}
    model, reached = world.generator_trainer(cosmos3("nano"), spec=spec).model, []
    model.blocks()[-1].register_forward_pre_hook(lambda _, x: reached.append(x[0].requires_grad))
    model.idle_pass(0, torch.device("cpu"))
    assert reached == [True]


def test_an_adapter_replaces_a_whole_export_and_is_named_by_its_run(recipe, cosmos3, tmp_path):
    run = train(recipe, "rl.adapters.rank=2", "rl.max_steps=1").output_dir
    (run / "export/notes.txt").touch()
    train(recipe, "rl.adapters={rank: 2, export: adapter}")
    held = set(names_in(run / "export"))
    assert {"adapter_model.safetensors", "notes.txt"} <= held
    assert not held & {"transformer", "vae", "model_index.json"}
    sample = {"name": "s", "prompt": "blocks", "width": 64, "height": 32, "num_frames": 1}
    file = generation.write_samples(tmp_path / "sample.json", sample)
    flags = ["--checkpoint-path", cosmos3("nano"), "--adapter-path", run]
    setup = generation.plan_of("-i", file, "-o", tmp_path / "out", *flags).setup
    assert setup.adapter_of("generator") == str(run / "export")


def test_a_grid_takes_its_samples_from_several_batches(cosmos3, tmp_path):
    recipe = world.write_world_recipe(tmp_path, cosmos3("nano"), "nft", rows=5)
    rows = records(tmp_path / "rows.jsonl")
    held_out = support.write_rows(tmp_path / "held_out.jsonl", rows[1:])
    support.write_rows(tmp_path / "rows.jsonl", rows[:1])
    shown = f"rl.validation={{enabled: true, shown: 3, batch_size: 2, data: {{path: {held_out}}}}}"
    step = ["rl.max_steps=1", "rollout.num_steps=1"]
    samples = records(train(recipe, shown, *step).output_dir / "samples.jsonl")
    prompts = [sample["prompt"] for sample in samples if sample["split"] == "val"]
    assert prompts == [row["prompt"] for row in rows[1:4]]


def test_nft_shows_some_steps_and_outlives_its_engines_faults(cosmos3, tmp_path, monkeypatch):
    recipe = world.write_world_recipe(tmp_path, cosmos3("edge"), "nft")
    overrides = ["rl.max_steps=4", "rl.old={update_every: 2, decay: 0.5}", "rl.show_every=3"]
    whole = train(recipe, *overrides, f"job.output_dir={tmp_path}/whole").output_dir
    assert names_in(whole / "samples") == ["train_000001.png", "train_000003.png"]
    rewards = [sample["reward"] for sample in records(whole / "samples.jsonl")]
    assert sum(rewards[:3]) / 3 == pytest.approx(support.history(whole, "train/reward_mean")[0])

    def fail(method, at):
        real, calls = getattr(FlowRolloutWorker, method), itertools.count(1)

        def failing(*arguments):
            if next(calls) == at:
                raise Fault("died", "rollout", (0,))
            return real(*arguments)

        monkeypatch.setattr(FlowRolloutWorker, method, failing)

    fail("sample", at=2)
    fail("load_bucket", at=3)
    run = train(recipe, *overrides, progress=(progress := Transcriber())).output_dir
    assert progress.text.count("Replacing") == 2
    assert support.recorded(run) == support.recorded(whole)
    torch.testing.assert_close(*map(world.exported_weights, (run, whole)), rtol=0, atol=0)
