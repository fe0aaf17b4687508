import json
import shutil

import pytest

from cosmos_ray.checkpoint import store
from cosmos_ray.errors import RunError, UserError
from tests import support
from tests.support import Transcriber, assert_same_weights, recorded, records, train

pytestmark = pytest.mark.runs

# Four rows, so every second step ends an epoch.
RUN = ["rl.max_steps=5", "rl.kl_beta=0.05", "rl.optimizer.warmup_steps=2"]
RUN += ["rl.optimizer.schedule=cosine", "rl.mini_batch_per_replica=4"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    recipe = support.write_recipe(tmp_path_factory.mktemp("unbroken"), tiny_model, rows=4)
    return train(recipe, *RUN).output_dir


@pytest.fixture
def recipe(tmp_path, tiny_model):
    return support.write_recipe(tmp_path, tiny_model, rows=4)


def test_pitfall_33_and_35_stopping_after_every_step_changes_nothing(recipe, unbroken):
    for step in range(1, 6):
        result = train(recipe, *RUN, progress=Transcriber(stop_after=step))
        assert (result.step, result.finished) == (step, step == 5)
        latest = result.output_dir / "checkpoints" / "latest_checkpoint.txt"
        assert latest.read_text() == f"iter_{step:06d}\n"
    assert_same_weights(result.output_dir, unbroken)
    assert recorded(result.output_dir) == recorded(unbroken)
    # A reference rebuilt from the resumed weights would start each step at a KL of zero.
    assert result.metrics["train/kl_mean"] > 0.01


def test_pitfall_36_a_failed_save_keeps_the_old_checkpoint(recipe, unbroken, monkeypatch):
    write = store.write_atomically

    def full_disk(path, text):
        if path.parent.name == "iter_000004":
            raise OSError("No space left on device")
        write(path, text)

    overrides = [*RUN, "rl.save_every=2", "rl.keep_model_last=1"]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(store, "write_atomically", full_disk)
        train(recipe, *overrides)
    progress = Transcriber()
    run = train(recipe, *overrides, progress=progress).output_dir
    assert f"resuming from {run}/checkpoints/iter_000002" in progress.lines
    assert_same_weights(run, unbroken)
    assert recorded(run) == recorded(unbroken)  # redone steps are logged once
    assert [folder.name for folder in run.glob("checkpoints/iter_*")] == ["iter_000005"]


@pytest.fixture
def stopped(recipe):
    return train(recipe, progress=Transcriber(stop_after=1)).output_dir


def test_a_recipe_that_would_make_the_checkpoint_meaningless_is_refused(recipe, stopped, tmp_path):
    other_model = support.write_model(tmp_path / "other", seed=1)
    other_rows = support.write_rows(tmp_path / "other.jsonl", support.sums(5))
    before = (stopped / "config_resolved.yaml").read_text()
    changes = [f"model.path={other_model}", f"data.path={other_rows}", "rl.seed=1"]
    for change in [*changes, "data.shuffle=false", "data.prompt_column=answer", "rl.resume=off"]:
        with pytest.raises(UserError, match=change.partition("=")[0]):
            train(recipe, change)
    assert (stopped / "config_resolved.yaml").read_text() == before


def test_moved_files_and_new_hyperparameters_still_resume(recipe, stopped, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "moved")
    rows = shutil.copy(tmp_path / "rows.jsonl", tmp_path / "moved.jsonl")
    changes = [f"model.path={model}", f"data.path={rows}", "rl.optimizer.lr=0.001"]
    assert (
        train(recipe, *changes, "rl.batch_per_replica=12").metrics["train/learning_rate"] == 0.001
    )
    assert store.find_checkpoint(stopped).manifest.rows_seen == 2 + 3 + 3


def test_a_named_checkpoint_starts_a_new_folder_and_a_missing_one_is_an_error(recipe, stopped):
    branch = f"job.output_dir={stopped}-branch"
    with pytest.raises(UserError, match="no complete checkpoint"):
        train(recipe, branch, f"rl.resume={stopped}/checkpoints/iter_000009")
    run = train(recipe, branch, f"rl.resume={stopped}/checkpoints/iter_000001").output_dir
    assert_same_weights(run, train(recipe).output_dir)


def test_a_finished_run_is_left_alone_can_go_on_and_can_start_another(recipe, tmp_path):
    first = train(recipe)
    (report := first.output_dir / "report.html").unlink()
    assert train(recipe) == first and "Finished at step 3 of 3" in report.read_text()
    with pytest.raises(UserError, match="already at step 3"):
        train(recipe, "rl.max_steps=2")
    run = train(recipe, "rl.max_steps=4").output_dir
    assert [step["step"] for step in records(run / "metrics.jsonl")] == [1, 2, 3, 4]
    overrides = [f"model.path={run}", f"job.output_dir={tmp_path}/next", "rl.optimizer.lr=0"]
    assert_same_weights(train(recipe, *overrides).output_dir, run)


def test_one_flipped_byte_is_noticed(recipe, stopped):
    (shard,) = stopped.glob("checkpoints/*/trainer/*.distcp")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(UserError, match=f"{shard.name} is missing or damaged.*no other checkpoint"):
        train(recipe)
    assert shard.exists()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("trainer/__0_0.distcp", lambda content: content[:-100]),
        ("trainer/.metadata", None),
        ("manifest.json", lambda content: content.replace(b'"rows_seen": 6', b'"rows_seen": 7')),
        ("manifest.json", lambda content: content.replace(b'_version": 1', b'_version": 3')),
        ("manifest.json", lambda content: b""),
        ("manifest.json", None),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(recipe, unbroken, name, damage):
    overrides = [*RUN, "rl.save_every=2"]
    run = train(recipe, *overrides, progress=Transcriber(stop_after=3)).output_dir
    path = run / "checkpoints" / "iter_000003" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    train(recipe, *overrides, progress=(progress := Transcriber()))
    assert f"warning: {path} is missing or damaged. Using iter_000002" in progress.text
    assert (run / "checkpoints" / "damaged_iter_000003" / "trainer").is_dir()
    assert_same_weights(run, unbroken)
    assert recorded(run) == recorded(unbroken)


def test_a_damaged_last_checkpoint_is_not_exported(recipe, unbroken, tmp_path):
    class Vandal(Transcriber):
        def say(self, text):
            if text.endswith("iter_000005"):
                shard = tmp_path / "run/checkpoints/iter_000005/trainer/__0_0.distcp"
                shard.write_bytes(shard.read_bytes()[:-1] + b"?")

    with pytest.raises(UserError, match="distcp is missing or damaged"):
        train(recipe, *RUN, "rl.save_every=2", progress=Vandal())
    assert not (tmp_path / "run" / "export").exists()
    assert_same_weights(train(recipe, *RUN, "rl.save_every=2").output_dir, unbroken)


def test_a_full_disk_is_named_and_spares_the_last_checkpoint(recipe, unbroken, monkeypatch):
    begin = store.CheckpointStore.begin

    def onto_a_full_device(self, step):
        folder = begin(self, step)
        if step == 4:
            (folder / "trainer").mkdir()
            (folder / "trainer" / "__0_0.distcp").symlink_to("/dev/full")
        return folder

    overrides = [*RUN, "rl.save_every=2", "rl.keep_model_last=1"]
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"iter_000004.*No space"):
        patch.setattr(store.CheckpointStore, "begin", onto_a_full_device)
        train(recipe, *overrides)
    run = train(recipe, *overrides, progress=(progress := Transcriber())).output_dir
    assert f"resuming from {run}/checkpoints/iter_000002" in progress.lines
    assert_same_weights(run, unbroken)


def test_a_manifest_without_a_seal_opens(stopped):
    (path,) = stopped.glob("checkpoints/*/manifest.json")
    sealed, values = store.Checkpoint.open(path.parent), json.loads(path.read_text())
    del values["seal"]
    path.write_text(json.dumps(values))
    assert store.Checkpoint.open(path.parent) == sealed


def test_a_newer_format_is_refused(recipe, stopped):
    (path,) = stopped.glob("checkpoints/*/manifest.json")
    newer = json.loads(path.read_text()) | {"format_version": 99}
    del newer["seal"]
    path.write_text(json.dumps(newer | {"seal": store._seal(newer)}))
    with pytest.raises(UserError, match="format version 99"):
        train(recipe)


def test_a_finished_run_is_never_overwritten_or_misdescribed(recipe):
    run = train(recipe).output_dir
    (run / "export" / "README.md").write_text("mine")
    with pytest.raises(UserError, match=r"complete, and had other values of rl.optimizer.lr\."):
        train(recipe, "rl.optimizer.lr=0.5")
    train(recipe, "rl.max_steps=9", progress=Transcriber(stop_after=4))
    with pytest.raises(UserError, match="no export of its latest step"):
        train(recipe, f"model.path={run}", f"job.output_dir={run}-next")
    train(recipe, "rl.max_steps=5")
    assert (run / "export" / "README.md").read_text() == "mine"
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="has a trained model"):
        train(recipe)


def test_scores_by_another_reward_do_not_decide_the_best(recipe):
    validating = ["rl.validation={enabled: true, every_steps: 1}"]
    generous = f"rl.reward=[{{function: '{support.REWARDS}:with_alarm', weight: 9}}]"
    train(recipe, *validating, generous, progress=Transcriber(stop_after=1))
    assert store.find_checkpoint(train(recipe, *validating).output_dir, best=True).manifest.step > 1


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("sft", []),
        ("sft", ["rl.adapters={rank: 2, dora: true}", "rl.optimizer.train_keys=norm"]),
        ("dpo", []),
        ("ppo", ["rl.num_minibatches=2", "critic.optimizer.lr=0.003"]),
        ("opd", ["rl.group_size=2"]),
        ("grpo", ["rl.adapters.rank=2", "rl.kl_beta=0.1"]),
    ],
)
def test_every_algorithm_resumes_to_the_same_bits(tiny_model, tmp_path, algorithm, overrides):
    recipe = support.write_recipe(tmp_path, tiny_model, 12, algorithm)
    overrides = [*overrides, "rl.max_steps=4", "rl.validation={enabled: true, every_steps: 2}"]
    if algorithm == "opd":
        overrides.append(f"teacher.path={support.write_model(tmp_path / 'teacher', seed=1)}")
    whole = train(recipe, *overrides, f"job.output_dir={tmp_path}/whole").output_dir
    for step in (1, 3, None):
        result = train(recipe, *overrides, progress=Transcriber(stop_after=step))
        assert result.step == (step or 4)
    assert_same_weights(result.output_dir, whole)
    assert recorded(result.output_dir) == recorded(whole)
