import subprocess
import sys
from functools import partial

import pytest

from cosmos_ray.cli import train as train_command
from cosmos_ray.cli.main import main, parse
from cosmos_ray.config.catalog import shipped_recipes
from cosmos_ray.config.policy import EpisodeRecipe
from cosmos_ray.controller.stages import load, recipes_of
from tests import support


def loaded_by(*arguments):
    """The command's output, and which heavy libraries it imported."""
    script = f"""
import atexit, sys
from cosmos_ray.cli.main import main
atexit.register(lambda: print(*sorted({{"torch", "ray"}} & set(sys.modules))))
sys.exit(main({arguments!r}))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return done.stdout, done.stdout.splitlines()[-1]


@pytest.mark.parametrize(("word", "expected"), [("--help", "doctor"), ("recipes", "grpo/gsm8k")])
def test_help_and_recipes_import_neither_torch_nor_ray(word, expected):
    output, heavy = loaded_by(word)
    assert expected in output and heavy == ""


@pytest.mark.runs
def test_a_dry_run_counts_rows_shows_placement_and_starts_nothing(recipe, tmp_path):
    output, heavy = loaded_by("train", recipe, "--dry-run", "trainer.workers=2", "rl.kl_beta=0.1")
    assert "rows: 10\n" in output and "ray" not in heavy
    for role in ("trainer: 2 workers", "rollout: 2 workers", "reward: 1 worker", "reference: 2"):
        assert role in output
    assert not (tmp_path / "run").exists()


@pytest.mark.runs
@pytest.mark.parametrize("name", shipped_recipes())
def test_config_only_opens_no_data_or_model(name, capsys):
    overrides = ["model.path=/nowhere", "data.path=/nowhere", "cluster.device=cuda"]
    if all(isinstance(each, EpisodeRecipe) for each in recipes_of(load(name))):
        overrides.remove("data.path=/nowhere")
    assert main(["train", name, *overrides, "--dry-run", "--config-only"]) == 0
    assert "rank i on GPU i" in capsys.readouterr().out


def test_gsm8k_reads_the_real_files(tiny_model, capsys):
    if not (rows := support.SHARED_DATA / "gsm8k").is_dir():
        pytest.skip(f"needs GSM8K's files in {rows}")
    overrides = [f"model.path={tiny_model}", f"data.path={rows}", "rollout.max_model_len=2048"]
    assert main(["train", "grpo/gsm8k", *overrides, "--dry-run"]) == 0
    assert "rows: 1000\nvalidation: 200 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.path=/no/such/model", "model.path: there is no folder /no/such/model"),
        ("data.path=missing.jsonl", "data.path: there is no file or folder missing.jsonl"),
        ("rollout.max_model_len=8", "rows.jsonl, line 1: its 5 tokens exceed"),
        ("rollout.logit_bias={99: 1}", "the model has no token 99"),
        ("data.split=test", "data.split has no effect"),
        ("data.encoding=hex", "no text encoding hex"),
        ("model.revision=main", "a revision has no effect"),
        ("job.output_dir=/etc/passwd/run", "not a folder that can be written to"),
        ("rl.resume=/no/such/run", "no complete checkpoint"),
    ],
)
def test_a_mistake_exits_with_2_before_ray_starts(recipe, tmp_path, capsys, override, message):
    assert main(["train", recipe, override]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_overlong_prompts_can_be_left_out(recipe, tmp_path, capsys):
    support.write_rows(tmp_path / "rows.jsonl", support.sums(13))
    assert (
        main(["train", recipe, "--dry-run", "rollout.max_model_len=11", "data.overlong=skip"]) == 0
    )
    assert "left out 3 overlong rows\nrows: 10" in capsys.readouterr().out


def test_answers_before_and_after_are_shown_as_plain_text(recipe, tmp_path):
    rows = support.write_rows(tmp_path / "held.jsonl", [{"prompt": "1+\x1b[2J\n1="}])
    validation = f"{{enabled: true, before_training: true, data: {{path: '{rows}'}}}}"
    lines = train_command._before_and_after(
        support.train(recipe, f"rl.validation={validation}").output_dir, "val/reward_mean"
    )
    assert "after 3 steps" in lines[0] and lines[1].strip() == "1+ [2J 1="
    assert [line.split()[0] for line in lines[2:]] == ["before", "after"]


def test_advice_can_be_pasted_and_never_drops_the_users_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = ["cosmos-ray train grpo/quickstart rl.max_steps=60", "cosmos-ray export RUN -o out"]
    advice = partial(train_command._advice, steps, tmp_path / "my runs/a")
    export = "cosmos-ray export 'my runs/a' -o out"
    assert advice(parse(["train", "grpo/quickstart"])) == [steps[0], export]
    assert advice(parse(["train", "grpo/quickstart", "data.path=rows.jsonl"])) == [export]


def test_doctor_fails_only_for_what_would_stop_a_run(capsys, monkeypatch):
    from cosmos_ray.cli import doctor

    assert main(["doctor"]) == 0 and "ok    torch 2." in capsys.readouterr().out
    monkeypatch.setattr(doctor, "_REQUIRED", ["no-such-library"])
    assert main(["doctor"]) == 1 and "FAIL  no no-such-library" in capsys.readouterr().out


def test_chats_that_hold_their_answer_are_warned_about(recipe, tmp_path, capsys):
    chat = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}]
    support.write_rows(tmp_path / "rows.jsonl", [{"prompt": chat}])
    assert main(["train", recipe, "--dry-run"]) == 0
    assert "1 prompts end in an assistant's message" in capsys.readouterr().out
