"""A run with stages equals the runs that a user would chain by hand, however it is stopped."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cosmos_ray.cli.main import main
from cosmos_ray.controller import stages
from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.card import source_of
from cosmos_ray.storage import locate
from cosmos_ray.storage.lease import lease
from tests import support, world
from tests.s3_server import BUCKET
from tests.services import wait_for
from tests.support import Transcriber, assert_same_weights, recorded, train

STAGES = {
    "warm": {"rl": {"max_steps": 2}},
    "distil": {
        "algorithm": "opd",
        "teacher": {"path": "${start:}"},
        "rollout": {"max_tokens": 4, "max_model_len": 128, "threads": 1},
        "rl": {"top_k": 8},
    },
}


def with_stages(plain, listed):
    file = Path(plain).with_name("staged.yaml")
    file.write_text(json.dumps(json.loads(Path(plain).read_text()) | {"stages": listed}))
    return str(file)


def write_staged(folder, model):
    return with_stages(support.write_recipe(folder, model, algorithm="sft"), STAGES)


@pytest.fixture
def staged(tmp_path, tiny_model):
    return write_staged(tmp_path, tiny_model)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    return train(write_staged(tmp_path_factory.mktemp("unbroken"), tiny_model)).output_dir


def assert_same_stages(run, unbroken):
    for name in STAGES:
        assert_same_weights(run / "stages" / name, unbroken / "stages" / name)
    assert recorded(run / "stages/distil") == recorded(unbroken / "stages/distil")


@pytest.mark.runs
def test_stages_equal_runs_chained_by_hand(unbroken, tiny_model, tmp_path):
    plain = support.write_recipe(tmp_path, tiny_model, algorithm="sft")
    first = train(plain, "rl.max_steps=2").output_dir
    own = ["algorithm=opd", f"teacher.path={tiny_model}", "rl.top_k=8", f"model.path={first}"]
    own += [f"rollout={STAGES['distil']['rollout']}", f"job.output_dir={tmp_path}/second"]
    assert_same_weights(train(plain, *own).output_dir, unbroken / "stages/distil")


@pytest.mark.runs
def test_stops_between_and_in_stages_resume_to_the_same_bits(staged, unbroken, tmp_path):
    run = tmp_path / "run"
    between = train(staged, progress=Transcriber(stop_after=2))  # at the first stage's last step
    assert not between.finished and not (run / "stages/distil").exists()
    with pytest.raises(UserError, match="has no export of its latest step"):
        train(str(tmp_path / "tiny.yaml"), f"model.path={run}", f"job.output_dir={tmp_path}/next")
    assert train(staged, progress=Transcriber(stop_after=1)).step == 1
    moved = run.rename(tmp_path / "moved")
    result = train(str(moved / "config_resolved.yaml"), f"job.output_dir={moved}", "trainer.cpus=1")
    assert (result.finished, result.step, result.output_dir) == (True, 3, moved)
    assert_same_stages(moved, unbroken)


@pytest.mark.slow
def test_a_finished_stage_is_skipped_and_fixed_once_a_later_one_began(staged, tmp_path):
    run, rows = train(staged, "rl.max_steps=1").output_dir, tmp_path / "rows.jsonl"
    hidden = rows.rename(tmp_path / "hidden")
    again = train(staged, "rl.max_steps=1")
    assert again.finished and again.metrics["step"] == 1
    hidden.rename(rows)
    other = support.write_rows(tmp_path / "other.jsonl", support.sums(9))
    for change, message in [
        ("stages.warm.rl.max_steps=2", "stage warm: rl.max_steps changed after stage distil began"),
        ("stages.warm=null", "stage distil: it followed warm, and would now follow none"),
        (f"stages.warm.data.path={other}", "stage warm: Cannot resume.*data.path has other"),
        ("rl.resume=off", "stage warm: rl.resume=off would overwrite"),
    ]:
        with pytest.raises(UserError, match=message):
            train(staged, "rl.max_steps=1", change)
    with pytest.raises(UserError, match="is a run with stages"):
        train(str(tmp_path / "tiny.yaml"))
    shutil.rmtree(run / "stages/distil")  # as the message advises
    assert train(staged, "stages.distil=null").step == 2


@pytest.mark.runs
def test_the_folder_stands_for_its_last_stage(unbroken, tiny_model, tmp_path):
    last = unbroken / "stages/distil"
    assert source_of(str(unbroken), None).path == str(last / "export")
    assert main(["export", str(unbroken), "-o", f"{tmp_path}/copy/export"]) == 0
    assert_same_weights(tmp_path / "copy", last)
    plain = support.write_recipe(tmp_path, tiny_model, algorithm="sft")
    after = train(plain, f"model.path={unbroken}", "rl.max_steps=1", "rl.optimizer.lr=0")
    assert_same_weights(after.output_dir, last)


@pytest.mark.runs
def test_a_later_stages_files_are_checked_before_the_first_starts(staged, tmp_path):
    for mistake in ("data.path=none.jsonl", "teacher.path=/no/teacher", "rl.reward=gsm8"):
        with pytest.raises(UserError, match=f"stage distil: {mistake.partition('=')[0]}"):
            train(staged, f"stages.distil.{mistake}")
    stages.dry_run(stages.load(staged), progress := Transcriber(), config_only=False)
    assert progress.text.count("rows: 10\n") == 2 and progress.text.endswith("stages are valid.")
    narrow = stages.load(staged, ["stages.distil.rollout.max_model_len=6"])
    with pytest.raises(UserError, match=r"stage distil: .*line 1: its 5 tokens exceed"):
        stages.dry_run(narrow, progress, config_only=False)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_generator_hands_on_its_live_weights_and_starts_afresh_once(cosmos3, tmp_path):
    still = {"rl": {"max_steps": 1, "ema": None, "optimizer": {"lr": 0}}}
    listed = {"first": {}, "live": still}
    listed["start"] = still | {"model": {"path": "${start:}"}}
    listed["ema"] = still | {"model": {"path": "${stage_export:first}"}}
    file = with_stages(world.write_world_recipe(tmp_path, cosmos3("nano"), rows=1), listed)
    shared = ["model.from_scratch=true", "model.reinit=proj_out", "rl.batch_per_replica=1"]
    shared.append("stages.first.rl.ema.enabled=true")
    stages.dry_run(stages.load(file, shared), progress := Transcriber(), config_only=False)
    assert progress.text.endswith("stages are valid.")
    folder = train(file, *shared).output_dir / "stages"
    assert main(["export", f"{folder}/first", "--weights=live", "-o", f"{tmp_path}/export"]) == 0
    live, ema = world.exported_weights(tmp_path), world.exported_weights(folder / "first")
    assert any(not torch.equal(live[name], ema[name]) for name in live)
    (start,) = folder.glob(f"first/start_*/{world.WEIGHTS}")
    for name, expected in {"live": live, "ema": ema, "start": load_file(start)}.items():
        torch.testing.assert_close(world.exported_weights(folder / name), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_an_adapter_is_handed_on_merged_even_to_a_stage_that_is_added_later(staged, tmp_path):
    lora = "stages.warm.rl.adapters={rank: 2, export: adapter}"
    warm = train(staged, lora, "stages.distil=null").output_dir / "stages/warm"
    train(staged, lora, "stages.distil.rl.optimizer.lr=0")
    assert (warm / "export/adapter_config.json").is_file()
    assert main(["export", str(warm), "--merged", "-o", f"{tmp_path}/export"]) == 0
    assert_same_weights(tmp_path, warm.with_name("distil"))


@pytest.mark.slow
def test_one_lock_keeps_out_the_whole_and_each_stage(unbroken):
    with lease(unbroken, print):
        for folder in (unbroken, unbroken / "stages/distil"):
            with pytest.raises(UserError, match=f"another run is using {unbroken} "):
                train(str(folder / "config_resolved.yaml"))


@pytest.mark.slow
def test_stages_on_s3(staged, unbroken, s3, tmp_path):
    run = locate(f"{BUCKET}/{tmp_path.name}")
    for stop_after in (2, 1, None):
        result = train(staged, f"job.output_dir={run}", progress=Transcriber(stop_after))
        assert result.finished == (stop_after is None)
    assert_same_stages(run, unbroken)
    assert source_of(str(run), None).path == f"{run}/stages/distil/export"
    with pytest.raises(UserError, match=r"rl\.seed changed after stage distil began"):
        train(staged, f"job.output_dir={run}", "rl.seed=1")


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_command_takes_a_kill_and_a_signal_between_stages(staged, unbroken, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"

    def command(moment, number):
        with log.open("w") as output:
            words = [sys.executable, "-m", "cosmos_ray", "train", staged, "rl.save_every=1"]
            process = subprocess.Popen(words, stdout=output, stderr=output)
        try:
            wait_for(lambda: moment() or process.poll() is not None, "the moment", 200, 0.002)
            process.send_signal(number)
            return process.wait(100), log.read_text()
        finally:
            process.kill()

    status, said = command((run / "stages/warm/checkpoints/iter_000002").exists, signal.SIGTERM)
    assert status == 0 and "Stopped after stage warm" in said, said
    shutil.rmtree(run)  # so that the next command crosses from stage to stage on its one Ray
    status, said = command((run / "stages/distil/checkpoints/iter_000002").exists, signal.SIGKILL)
    assert status == -signal.SIGKILL, said
    status, said = command(lambda: False, signal.SIGKILL)
    assert status == 0 and "finished at step 2" in said, said
    assert_same_stages(run, unbroken)
