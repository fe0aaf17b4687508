"""A search's checks and decisions, without a cluster."""

import copy
import csv
import json
import sys
from pathlib import Path

import pytest
import yaml

from cosmos_ray.cli.main import main
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.errors import UserError
from cosmos_ray.storage.lease import lease
from cosmos_ray.tuning import table
from cosmos_ray.tuning.ledger import Ledger
from cosmos_ray.tuning.room import on_cores
from cosmos_ray.tuning.schedule import Schedule
from cosmos_ray.tuning.search import Search
from cosmos_ray.tuning.settings import TuneSettings
from cosmos_ray.tuning.space import split
from tests import support

LR = "rl.optimizer.lr"
FIXED = ["rl.max_steps=30", "rl.validation.every_steps=5"]


@pytest.fixture(scope="module")
def checked():
    return Search("sft/quickstart", [*FIXED, f"{LR}=1e-5,1e-4,1e-3,1e-2,1e-1"], TuneSettings())


@pytest.fixture
def search(checked, tmp_path):
    own = copy.copy(checked)
    own.folder, own.has_changed = tmp_path, lambda: False  # some tests edit its `base`
    return own


@pytest.fixture
def opened(search):
    """Gives a schedule as the command makes it from the folder."""
    with lease(search.folder, print) as held:
        yield lambda said=None, **digests: Schedule(
            search, Ledger.open(search, digests, said := said or support.Transcriber()), held, said
        )


def play(schedule, *losses, ends=True):
    """The next trial logs these at its validations. None stands for a loss that is not finite."""
    schedule.start(trial := schedule.next_trial(), schedule.search.base)
    run = schedule.running[trial.number]
    (schedule.search.folder / trial.label / "checkpoints").mkdir(parents=True, exist_ok=True)
    for number, loss in enumerate(losses, 1):
        record = {"step": 5 * number, "timer/validation_s": 1}
        schedule.hear(
            run, "record", record := record | ({"val/loss_avg": float(loss)} if loss else {})
        )
    if ends:
        schedule.hear(run, "finished", record)
        schedule.end(trial)
    return trial


def test_weak_trials_stop_also_after_a_resume_and_the_best_is_kept(search, opened):
    first = opened()
    baseline, good = play(first, 9, 9, 9, 9, 9, 5), play(first, 2, 2, 2, 2, 2, 1)
    cut = play(first, 1.9, ends=False)
    first.save()

    second = opened()
    assert (resumed := play(second, 9, 2, 8)).values == cut.values  # step 5 was judged before
    weak, diverged = play(second, 7), play(second, 1, None)
    assert second.next_trial() is None and not second.has_more  # the baseline was one of the five
    assert (baseline.values, baseline.changes) == ({LR: "0.0001"}, {})
    rows = list(csv.reader((search.folder / "trials.csv").read_text().splitlines()))
    assert rows == [
        ["trial", "state", "step", "val/loss_avg", LR, "cause"],
        ["1", "finished", "30", "1.0", good.values[LR], ""],
        ["0", "finished", "30", "5.0", "0.0001", ""],
        ["2", "stopped", "15", "8.0", resumed.values[LR], ""],
        ["3", "stopped", "5", "7.0", weak.values[LR], ""],
        [
            "4",
            "diverged",
            "5",
            "1.0",
            diverged.values[LR],
            "val/loss_avg is not finite at step 10.",
        ],
    ]
    assert [path.parent.name for path in search.folder.glob("*/checkpoints")] == ["trial_001"]
    best = load_recipe(str(search.folder / "best.yaml"))
    assert (best.rl.optimizer.lr, best.rl.max_steps) == (float(good.values[LR]), 30)
    assert best.job.output_dir == str(search.folder / "best")


def test_the_baseline_runs_to_its_end_and_wins_a_tie(search, opened):
    schedule = opened()
    schedule.start(baseline := schedule.next_trial(), search.base)
    play(schedule, 1, 1, 1, 1, 1, 1)
    del schedule.running[0]
    assert play(schedule, 9, 9, 9, 9, 9, 1) is baseline is schedule.ledger.best()
    assert table.verdict(schedule.ledger, baseline, search.folder)[0].startswith("No trial beat")


def test_a_resume_takes_other_ranges_but_no_other_keys_or_settings(search, opened):
    schedule, said = opened(), support.Transcriber()
    play(schedule, 3, ends=False)
    schedule.end(schedule.next_trial(), "trainer failed: in x\n  File y\nValueError: z")
    assert table.as_lines(schedule.ledger)[-1].endswith("trainer: ValueError: z")

    search.space = split([f"{LR}=interval(0.5,0.6)"])[1]
    search.settings = TuneSettings(retry_failed=True)
    assert [trial.state for trial in opened(said).ledger.trials] == ["unfinished"] * 2
    assert f"{LR} was 1e-5,1e-4" in said.lines[0]
    search.space = split(["rl.seed=1,2"])[1]
    with pytest.raises(UserError, match=r"keys was \['rl.optimizer.lr'\] and is now \['rl.seed'\]"):
        opened()
    rl = search.base.rl.model_copy(update={"max_steps": 31})
    search.space = split([f"{LR}=1,2"])[1]
    search.base = search.base.model_copy(update={"rl": rl})
    with pytest.raises(UserError, match=r"rl\.max_steps was 30 and is now 31"):
        opened()
    (search.folder / "search.json").write_text("{")
    with pytest.raises(UserError, match=r"search\.json is damaged"):
        opened()


def test_a_resume_may_mend_the_memory_but_not_replace_the_rows(search, opened):
    play(opened(**{"data.path": "a"}), 3)
    trainer = search.base.trainer.model_copy(update={"micro_batch_tokens": 64})
    search.base = search.base.model_copy(update={"trainer": trainer})
    assert len(opened(**{"data.path": "a"}).ledger.trials) == 1
    with pytest.raises(UserError, match=r"data\.path has other contents"):
        opened(**{"data.path": "b"})


def test_weights_that_were_kept_outlast_a_rerun_without_the_flag(search, opened):
    search.settings = TuneSettings(keep_weights="all")
    play(schedule := opened(), 3), play(schedule, 2)
    search.settings = TuneSettings()
    play(opened(), 4)
    kept = sorted(path.parent.name for path in search.folder.glob("*/checkpoints"))
    assert kept == ["trial_000", "trial_001"]


def test_an_edited_recipe_starts_no_trial_and_leaves_the_best_as_it_ran(tmp_path):
    (path := tmp_path / "own.yaml").write_text("defaults: [/sft/quickstart, _self_]")
    search = Search(str(path), [f"{LR}=1,2", f"job.output_dir={tmp_path}"], TuneSettings())
    with lease(search.folder, print) as held:
        said = support.Transcriber()
        schedule = Schedule(search, Ledger.open(search, {}, said), held, said)
        play(schedule, 3)
        path.write_text(path.read_text() + "\nrl: {max_steps: 77}")
        assert schedule.next_trial() is None and not schedule.has_more
        schedule.tidy()
    assert load_recipe(str(search.folder / "best.yaml")).rl.max_steps == search.base.rl.max_steps


def test_every_flag_is_documented():
    page = (support.ROOT / "docs/tune.md").read_text()
    flags = [f"--{key.replace('_', '-')}" for key in TuneSettings.model_fields]
    assert [flag for flag in flags if f"`{flag}`" not in page] == []


def test_a_wrong_metric_ends_the_search_and_does_not_block_the_right_one(search, opened):
    right, search.goal = search.goal, type(search.goal)("val/los_avg", False)
    with pytest.raises(UserError, match=r"logs no val/los_avg\. Did you mean val/loss_avg"):
        play(opened(), 3)
    search.goal = right
    assert opened().ledger.trials == []


def test_trials_on_cpus_divide_the_cores(checked):
    two = checked.base.trainer.model_copy(update={"workers": 2})
    shared = on_cores(checked.base.model_copy(update={"trainer": two}), 8)
    assert shared.trainer.threads == 4 == on_cores(shared, 2).trainer.threads


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert main(["tune", "sft/quickstart", f"{LR}=1,2"]) == 2
    assert "cosmos-ray[tune]" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("sft/quickstart rl.optimizer.rl=1,2", "Did you mean rl.optimizer.lr"),
        ("sft/quickstart rl.optimizer.lr=interval(-1,1)", "for -1.0: rl.optimizer.lr: Input"),
        ("sft/quickstart rl.batch_per_replica=interval(2,8)", "whole numbers with range"),
        ("sft/quickstart rl.optimizer.schedule=linear,cosin", "for cosin"),
        ("sft/quickstart rl.seed=choice(0)", "none of these values changes the recipe"),
        ("sft/quickstart job.name=a,b", "job.name does not change what a run learns"),
        ("sft/quickstart rl.seed=1,2 rl.resume=off", "rl.resume: trials resume by themselves"),
        ("sft/quickstart rl.seed=1,2 rl.validation.enabled=false", "rl.validation.enabled=true"),
        ("sft/quickstart rl.seed=1,2 --metric train/loss_avg", "needs --mode"),
        ("sft/quickstart rl.seed=1,2 --trials 1", "--trials: Input should be greater"),
        ("sft/quickstart rl.seed=1,2 --no-early-stop --reduction 2", "no effect"),
        ("sft/quickstart rl.ce_exponent=0.5,1", "changes what val/loss_avg measures"),
        ("sft/quickstart rl.validation.max_samples=2,5", "changes what val/loss_avg measures"),
        ("grpo/quickstart rl.reward=last_number,format", "changes what val/reward_mean measures"),
        ("sft/quickstart rl.seed=1,2 rl.save_final=false", "the best trial no weights"),
        ("sft/quickstart rl.seed=1,2 --stage a", "has no stages"),
        ("distill/quickstart rl.seed=1,2", "of teacher, causal, consistent, matched"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(words, reason, capsys):
    assert main(["tune", *words.split()]) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.slow
def test_a_dry_run_checks_the_data_and_writes_nothing(tiny_model, tmp_path, capsys):
    recipe = support.write_recipe(tmp_path, tiny_model, rows=40, algorithm="sft")
    words = ["tune", recipe, "--dry-run", "trainer.workers=1,2", "trainer.parallel.tp=1,2"]
    assert main([*words, "rl.validation.enabled=true"]) == 0  # tp=2 is valid with two workers
    said = capsys.readouterr().out
    assert "rows: 36" in said and "no trial can be stopped early" in said
    assert not (tmp_path / "run").exists()
    assert main([*words, "rl.validation.enabled=true", "data.path=nowhere.jsonl"]) == 2
    assert "nowhere.jsonl" in capsys.readouterr().err


@pytest.mark.slow
def test_a_stage_is_searched_from_what_the_earlier_ones_left(tiny_model, tmp_path):
    recipe = support.write_recipe(tmp_path, tiny_model, rows=40, algorithm="sft")
    stages = {"stages": {"a": {}, "b": {"rl": {"optimizer": {"lr": 0.5}}}}}
    Path(recipe).write_text(json.dumps(yaml.safe_load(Path(recipe).read_text()) | stages))
    fixed = ["rl.max_steps=1", "rl.validation.enabled=true"]
    words = [*fixed, f"{LR}=interval(0,1)"]
    with pytest.raises(UserError, match=r"stage b needs .*stages/a/export, which is not there"):
        Search(recipe, words, TuneSettings(stage="b"))
    support.train(recipe, *fixed)
    search = Search(recipe, words, TuneSettings(stage="b"))
    assert search.baseline == {LR: "0.5"} and search.folder == tmp_path / "run/tune_b"
    trial = search.recipe({LR: "0.25"})
    assert (trial.rl.optimizer.lr, trial.model.path) == (0.25, f"{tmp_path}/run/stages/a/export")
