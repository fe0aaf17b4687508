"""Train with each example of docs/extending.md, under the overrides of the page's own command."""

import math
import re
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import cosmos_ray
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.errors import UserError
from cosmos_ray.models.language import model as language
from tests import support
from tests.policies import FEW, outcomes, play
from tests.support import Transcriber, history, train, write_recipe

pytestmark = pytest.mark.runs

PAGE = (support.ROOT / "docs" / "extending.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
FILES = {re.match(r"# (\w+\.py)", block)[1]: block for block in BLOCKS}
COMMANDS = [shlex.split(words) for words in re.findall(r"cosmos-ray train (.*)", PAGE)]


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    for name, block in FILES.items():
        (tmp_path / name).write_text(block)
    monkeypatch.chdir(tmp_path)


def overrides_with(word):
    (overrides,) = [command[1:] for command in COMMANDS if word in " ".join(command)]
    return overrides


def test_every_example_has_a_test_and_every_command_composes():
    assert len(BLOCKS) == len(FILES)
    names = {"olmo", "faq", "length", "focal", "target", "slider", "tiny_flow"}
    assert set(FILES) == {f"{name}.py" for name in names}
    for recipe, *overrides in COMMANDS:
        load_recipe(recipe, overrides)


def test_the_family_packs_rows_and_trains_as_the_general_path_does(tmp_path, monkeypatch):
    folder = support.write_model(tmp_path / "model", "olmo2")
    recipe = write_recipe(tmp_path, folder, algorithm="sft")
    monkeypatch.setattr(language, "packed_states", packs := Mock(wraps=language.packed_states))
    general = train(recipe, "job.output_dir=general").output_dir
    assert not packs.called
    packed = train(recipe, *overrides_with("olmo.py"), f"model.path={folder}").output_dir
    assert [len(call.args[1]) for call in packs.call_args_list] == [4, 4, 4]
    for name in ("train/loss_avg", "train/grad_norm"):
        assert history(packed, name) == pytest.approx(history(general, name), rel=1e-3)


def test_the_reader_gives_the_rows_and_the_transform_drops_one(tmp_path, tiny_model):
    Path("faq.txt").write_text("1+1 => 2\n5+5 => 10\n2+2 => TODO\n99+1 => 100\n999+1 => 1000\n")
    recipe, progress = write_recipe(tmp_path, tiny_model, algorithm="sft"), Transcriber()
    run = train(recipe, *overrides_with("faq.py"), "data.chat_template=false", progress=progress)
    assert "rows: 4" in progress.lines
    digits, end_tokens = 1 + 2 + 3 + 4, 4
    assert history(run.output_dir, "train/valid_token_count") == [digits + end_tokens] * 3


def test_the_reward_scores_each_completion_and_moves_the_model(recipe):
    run = train(recipe, *overrides_with("length.py")).output_dir
    samples = support.records(run / "samples.jsonl")
    expected = [-abs(len(sample["completion"]) - 12) / 12 for sample in samples]
    assert len(set(expected)) > 1
    assert [sample["reward"] for sample in samples] == pytest.approx(expected)
    assert min(history(run, "train/grad_norm")) > 0


@pytest.mark.parametrize(
    "on_ray", [False, pytest.param(True, marks=[pytest.mark.ray, pytest.mark.slow])]
)
def test_the_loss_is_the_focal_one_under_its_own_key(tmp_path, tiny_model, on_ray, request):
    recipe = write_recipe(tmp_path, tiny_model, 4, "sft")
    batch, model = support.encoded(recipe), AutoModelForCausalLM.from_pretrained(tiny_model)
    rows = batch.fetch(batch.rows).values()
    logprobs = torch.cat([support.stock_logprobs(model, fields) for fields in rows]).detach()
    expected = -((1 - logprobs.exp()) * logprobs).mean().item()
    assert expected != pytest.approx(-logprobs.mean().item(), abs=1e-3)
    if on_ray:
        request.getfixturevalue("cluster")
        run = cosmos_ray.train(recipe, overrides_with("focal.py")).output_dir
    else:
        run = train(recipe, *overrides_with("focal.py")).output_dir
    assert history(run, "train/loss_avg")[0] == pytest.approx(expected, abs=1e-5)


def test_the_callback_logs_its_metric_and_ends_the_run_at_its_target(tmp_path, tiny_model):
    rows = [row | {"answer": "7"} for row in support.sums(30)]
    recipe, progress = write_recipe(tmp_path, tiny_model, rows, "sft"), Transcriber()
    often = [
        "rl.max_steps=50",
        "rl.keep_best=false",
        "rl.validation={enabled: true, every_steps: 1}",
    ]
    result = train(recipe, *overrides_with("target.py"), *often, progress=progress)
    *earlier, last = history(result.output_dir, "val/perplexity")
    assert last <= 1.5 < min(earlier)
    assert last == pytest.approx(math.exp(result.metrics["val/loss_avg"]))
    assert result.finished and result.step < 50
    assert "the perplexity is down to" in progress.text


def test_early_stopping_waits_as_long_as_the_command_says(tmp_path, tiny_model):
    recipe = write_recipe(tmp_path, tiny_model, 30, "sft")
    still = ["rl.max_steps=9", "rl.optimizer.lr=0", "rl.validation={enabled: true, every_steps: 1}"]
    assert train(recipe, *overrides_with("early_stopping"), *still).step == 3


def test_the_simulator_and_the_policy_are_recorded_cloned_improved_and_scored():
    recording, scoring = map(shlex.split, re.findall(r"cosmos-ray ((?:record|eval) .*)", PAGE))
    cloning, practising = (command for command in COMMANDS if "policy_quickstart" in command[0])
    assert play(recording[0], recording[-1], *recording[1:-2]) == 0
    train(*cloning, "rl.max_steps=80", "rl.optimizer.lr=0.02")
    run = train(*practising, *FEW.split()).output_dir
    assert min(history(run, "train/grad_norm")) > 0
    assert play(scoring[0], scoring[-1], *scoring[1:-2]) == 0
    assert sum(success for _, _, success, _ in outcomes(scoring[-1])) >= 40
    with pytest.raises(UserError, match="a checkpoint cannot name code"):
        play("eval", "other", "--suite=push", "--checkpoint-path", run)
