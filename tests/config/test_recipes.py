import pytest

from cosmos_ray.config.catalog import group_options, shipped_recipes
from cosmos_ray.config.generator import FlowRecipe
from cosmos_ray.config.policy import PolicyRecipe
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.controller.stages import load, recipes_of
from cosmos_ray.errors import UserError

OWN = """\
defaults:
  - /grpo/gsm8k
  - _self_
data:
  path: café.jsonl
rl:
  resume: off
  optimizer: {lr: 3e-6}
"""


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_recipe_has_a_purpose_and_a_folder_of_its_own(name):
    plain = load(name)
    assert plain.about.purpose and plain.job.output_dir.endswith(
        f"outputs/{name.replace('/', '_')}"
    )


@pytest.mark.parametrize(
    "name",
    [
        name if name == "grpo/quickstart" else pytest.param(name, marks=pytest.mark.slow)
        for name in shipped_recipes()
    ],
)
def test_every_recipe_takes_every_group_option(name):
    last = recipes_of(load(name))[-1]
    for group, options in group_options().items():
        if group == "variant" and last.algorithm != "grpo":
            continue
        if isinstance(last, FlowRecipe | PolicyRecipe):  # the groups are for language models
            continue
        recipes = [recipes_of(load(name, [f"{group}={option}"])) for option in options]
        assert len({repr(each) for each in recipes}) == len(options)


def test_yes_is_not_taken_for_a_number(tmp_path):
    (file := tmp_path / "a.yaml").write_text("defaults: [/grpo/quickstart]\nrl: {max_steps: yes}")
    with pytest.raises(UserError, match=r"rl\.max_steps: it takes a number"):
        load_recipe(str(file))


def test_a_group_wins_over_the_recipe_and_a_key_over_the_group():
    rl = load_recipe(
        "grpo/gsm8k", ["rl.batch_per_replica=64", "variant=gspo", "rl.epsilon_low=0.1"]
    ).rl
    assert (rl.mini_batch_per_replica, rl.epsilon_low, rl.epsilon_high) == (16, 0.1, 4e-4)
    assert load_recipe("grpo/gsm8k", ["variant=dr_grpo"]).rl.optimizer.eps == 1e-8
    swapped = load_recipe("grpo/quickstart", ["data=gsm8k"]).data
    assert swapped == load_recipe("grpo/gsm8k").data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_file_extends_a_shipped_recipe(tmp_path, encoding):
    (tmp_path / "my run.yml").write_bytes(OWN.replace("\n", "\r\n").encode(encoding))
    recipe = load_recipe(str(tmp_path / "my run.yml"))
    assert (recipe.job.name, recipe.data.path, recipe.rl.resume) == ("my run", "café.jsonl", "off")
    assert (recipe.rl.optimizer.lr, recipe.rl.group_size, recipe.about.purpose) == (3e-6, 16, "")


@pytest.mark.parametrize("name", ["0010", "1.10", "2024_01_15", "1e-5", "12:30"])
def test_a_file_keeps_its_spelling_and_so_does_one_that_it_extends(tmp_path, name):
    base = f"defaults: [/sft/world_nano]\njob:\n  name: {name}\nrl: {{seed: 010}}\n"
    (tmp_path / "base.yml").write_text(base, "utf-16")
    (tmp_path / "data").mkdir()
    wide = "# @package _global_\r\ndata:\r\n  aspect_ratio: 16:9\r\n"
    (tmp_path / "data/wide.yml").write_bytes(wide.encode("utf-8-sig"))
    (tmp_path / "own.yaml").write_text("defaults: [base]\ndata:\n  system_prompt: Go. # why\n")
    recipe = load_recipe(str(tmp_path / "own.yaml"), ["data=wide"])
    assert (recipe.job.name, recipe.rl.seed) == (name, 10)
    assert (recipe.data.aspect_ratio, recipe.data.system_prompt) == ("16,9", "Go.")


@pytest.mark.parametrize(
    "text", ["007", "1.10", "1e5", "a=b, c: d", "naïve (1)", "no", "true", "12"]
)
def test_text_on_the_command_line_stays_text(text):
    assert load_recipe("grpo/quickstart", [f"data.system_prompt={text}"]).data.system_prompt == text


def test_lists_mappings_and_hydras_plus():
    overrides = ["+rl.reward=[gsm8k, {function: format, weight: 0.2}]", "++rl.kl_beta=1e-3"]
    overrides += ["rollout.logit_bias={2: -1.5}", "rollout.engine_args.enforce_eager=False"]
    recipe = load_recipe("grpo/quickstart", [*overrides, "rl.validation={max_samples: 4}"])
    assert [(term.label, term.weight) for term in recipe.rl.reward] == [
        ("gsm8k", 1),
        ("format", 0.2),
    ]
    assert (recipe.rl.kl_beta, recipe.rollout.logit_bias) == (0.001, {2: -1.5})
    assert recipe.rollout.engine_args == {"enforce_eager": False}
    assert recipe.rl.validation.enabled and recipe.rl.validation.max_samples == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rl.max_step=3", r"rl.max_step: no such key.*Did you mean rl.max_steps"),
        ("rl.lr=1", "Did you mean rl.optimizer.lr"),
        ("trainr.workers=2", "trainr.workers: no such key.*trainer.workers"),
        ("rl.micro_batch_per_replica=8", "Use trainer.micro_batch_tokens"),
        ("rl.max_steps=many", "rl.max_steps: .*integer.*'many'"),
        ("rl.max_steps=0", "rl.max_steps: .*greater than 0"),
        ("rl.optimizer.lr=nan", "rl.optimizer.lr: .*finite"),
        ("rl.group_size=5", "multiple of rl.group_size"),
        ("rl.group_size=1", "rl.group_size"),
        ("rl.kl_coeff_clamp=5", "no effect unless rl.kl_beta"),
        (
            "rollout.top_p=0.8",
            "top_p and top_k make the sampler's distribution differ",
        ),  # pitfall 10
        ("rollout.top_k=20", "top_p and top_k"),
        ("rollout.repetition_penalty=1.1", "repetition_penalty and presence_penalty make"),
        ("rollout.presence_penalty=-0.5", "repetition_penalty and presence_penalty make"),
        ("rollout.temperature=0", "rollout.temperature"),
        ("rollout.max_tokens=2000", "Raise rollout.max_model_len"),
        ("rl.reward.weight=2", "rl.reward is 'last_number'. Replace it whole"),
        ("algorithm=os:getcwd", "not an algorithm's class"),
        ("rollout=3", "rollout: is a section"),
        ("algorithm=grp", "Did you mean grpo"),
        ("variant=dap", "offers dapo, dr_grpo, gspo"),
        ("job.name=../up", "job.name: must be one folder name"),
        ("job.output_dir=gs://bucket/run", "job.output_dir: .* is a URL"),
        ("data.path=${nowhere}", "nowhere"),
        ("data.system_prompt=${oc.env:HF_TOKEN}", "HF_TOKEN} would be saved with the run"),
        ("about.purpose=a ${oc.env: my_api_key,none}", "my_api_key} would be saved"),
        ("rl.reward=[gsm8k", "rl.reward: .*not a valid list"),
        ("rl.max_steps", "write an override as key=value"),
    ],
)
def test_a_bad_override_names_its_key_and_the_remedy(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("grpo/quickstart", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algorithm: grpo\nrl: {reward: gsm8k}", "model.path: required"),
        ("rl:\n\tseed: 1", "line 2"),
        ("rl: {seed: 1}\nrl: {seed: 2}", "duplicate key rl"),
        ("algorithm: grpo\ndefaults:\nrl.seed: 1", "rl.seed: in YAML, nest each part"),
        ("defaults: grpo/quickstart", "`defaults` is a list"),
        (
            "algorithm: grpo\nrl: {validation: {every_steps: 5}}",
            "no effect without rl.validation.enabled",
        ),
        ("data:\n  system_prompt: End in #### 5", "line 2, .*a # ends the prompt"),
        ('data:\n  system_prompt: "Use \\boxed{}"', "line 2, .*Use single quotes"),
        ("data: {system_prompt: None}", "Write null"),
        ("- a", "a YAML mapping"),
        ("defaults: [/grpo/nothing]", "grpo/nothing"),
        ("a: &a [*a]", "16 levels"),
        ("a: " + "[" * 2000 + "]" * 2000, "16 levels"),
        ("#" * 2**20 + "\n", "over 1048576 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(str(tmp_path / "bad.yaml"))
