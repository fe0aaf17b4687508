"""How a recipe's stages are composed, and which mistakes end it at once."""

import pytest

from cosmos_ray.cli.main import main
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.controller.stages import load
from cosmos_ray.errors import UserError

RECIPE = """\
algorithm: sft
job: {output_dir: /runs/x}
model: {path: org/base, revision: v1}
data: {path: shared.jsonl}
rollout: {max_tokens: 7}
rl:
  max_steps: 5
  save_every: ${rl.max_steps}
  adapters: {rank: 2, export: adapter}
  optimizer: {lr: 0.1, warmup_steps: 3}
stages:
  warm:
    data: {path: own.jsonl}
  distil:
    algorithm: opd
    teacher: {path: "${start:}"}
    rl: {max_steps: 9, adapters: null, optimizer: {lr: 0.2}}
  polish:
    rl: {max_steps: 2}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "staged.yaml").write_text(RECIPE)
    return str(tmp_path / "staged.yaml")


def recipes(file, *overrides):
    return [stage.recipe for stage in load(file, overrides).stages]


def test_a_stage_is_the_shared_keys_under_its_own_and_starts_from_the_one_before(file):
    warm, distil, polish = each = recipes(file)
    assert [
        (r.algorithm, r.rl.save_every, r.rl.optimizer.lr, r.rl.adapters.rank) for r in each
    ] == [
        ("sft", 5, 0.1, 2),
        ("opd", 9, 0.2, 0),
        ("sft", 2, 0.1, 2),
    ]
    assert (distil.rl.optimizer.warmup_steps, distil.rollout.max_tokens) == (3, 7)
    assert (warm.model.path, warm.model.revision) == ("org/base", "v1")
    assert (distil.teacher.path, distil.teacher.revision) == ("org/base", "v1")
    assert (distil.model.path, distil.model.revision) == ("/runs/x/stages/warm/live", None)
    assert polish.model.path == "/runs/x/stages/distil/export"


def test_a_plain_override_holds_for_all_stages_and_a_stages_own_wins_over_it(file):
    overrides = ["stages.polish.rl.max_steps=4", "rl.max_steps=1", "rl={optimizer: {lr: 0.5}}"]
    each = recipes(file, *overrides, "model.path=org/other", "data=gsm8k")
    assert [(r.rl.max_steps, r.rl.optimizer.lr) for r in each] == [(1, 0.5), (1, 0.5), (4, 0.5)]
    assert [r.model.path for r in each[:2]] == ["org/other", "/runs/x/stages/warm/live"]
    assert each[0].data.path == each[2].data.path != "shared.jsonl"


def test_stages_can_be_left_out_and_added(file):
    staged = load(file, ["stages.warm=null", "stages.more={rl: {seed: 3}}"])
    assert [stage.name for stage in staged.stages] == ["distil", "polish", "more"]
    first, _, more = (stage.recipe for stage in staged.stages)
    assert (first.model.path, first.teacher.path, more.rl.seed) == ("org/base", "org/base", 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.polish.rl.max_step=3", "stage polish: rl.max_step: no such key.*rl.max_steps"),
        ("stages.polish.rollout.max_tokens=3", "stage polish: rollout.max_tokens: no such key"),
        ("rl.epsilon_low=0.1", "stage warm: rl.epsilon_low: no such key"),
        ("stages.distill.rl.seed=1", "no stage distill. Did you mean distil"),
        ("stages.distil.teacher.path=${stage:polish}", r"stage:polish} names no earlier stage"),
        ("stages.warm.job.name=x", "stages.warm.job.name: this is for the whole run"),
        ("rl.save_final=false", "Set stages.polish.rl.save_final instead"),
        ("stages=[a, b]", "stages: give a mapping"),
        ("stages={../up: {}}", "a stage's name is"),
    ],
)
def test_a_mistake_in_any_stage_is_named(file, override, message):
    with pytest.raises(UserError, match=message):
        load(file, [override])


def test_config_only_covers_every_stage_and_what_takes_one_recipe_refuses(file, capsys):
    assert main(["train", file, "--dry-run", "--config-only"]) == 0
    first, second, _ = capsys.readouterr().out.split("\nstage ")
    assert second.startswith("2/3: distil (opd)") and "teacher:" in second
    assert "teacher:" not in first
    with pytest.raises(UserError, match="has stages, which only `cosmos-ray train`"):
        load_recipe(file)
