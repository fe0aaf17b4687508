import re
import shlex

import pytest
import yaml

from cosmos_ray.algorithms import ALGORITHMS, algorithm_class
from cosmos_ray.cli import suite
from cosmos_ray.cli.main import main, parse
from cosmos_ray.cli.serve import settings_from
from cosmos_ray.config.catalog import shipped_recipes
from cosmos_ray.config.conventions import Conventions
from cosmos_ray.config.validate import dotted_keys
from cosmos_ray.controller.stages import load, recipes_of
from cosmos_ray.evaluation.suite.settings import EvalSettings, RecordSettings
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.settings import GenerateSettings
from cosmos_ray.serving.settings import AppSettings, Batching, Limits, ModelEntry, read_settings
from docs import reference
from tests.support import ROOT

PAGES = {
    page: page.read_text()
    for page in [ROOT / "README.md", ROOT / "AGENTS.md", *sorted(ROOT.glob("docs/*.md"))]
}
# A generated page names every key, and explains none.
TEXT = "\n".join(text for page, text in PAGES.items() if page.name not in reference.GENERATED)


def compose_commands(text):
    """Returns the algorithms that the text's commands run."""
    algorithms = set()
    for command in re.findall(
        r"cosmos[-_]ray train ((?!outputs/)\w+/[^`\n]*)", text.replace("\\\n", "")
    ):
        recipe, *words = shlex.split(command, comments=True)
        loaded = load(recipe, [word for word in words if not word.startswith("--")])
        algorithms |= {each.algorithm for each in recipes_of(loaded)}
    return algorithms


def anchors(text):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_generated_pages_are_up_to_date():
    stale = [page.name for page, text in reference.pages().items() if PAGES.get(page) != text]
    assert not stale, f"run `{reference.COMMAND}` to write {' and '.join(stale)} again"


def test_the_generated_pages_read_the_types_rightly():
    keys, flags = (PAGES[ROOT / "docs" / name] for name in reference.GENERATED)
    every = {key for name in ALGORITHMS for key in dotted_keys(algorithm_class(name).recipe_type)}
    assert [key for key in every if not re.search(rf"\n\| `{key}[`.]", keys)] == []
    assert "| `rl.beta` | number > 0 | `500.0` | `flow_dpo` | [world](world.md) |" in keys
    assert "| `data.robot.preset` | `droid`, `libero` | |" in keys
    assert "| `rl.optimizer.betas` | pair: number ≥ 0, < 1 | `[0.9, 0.999]` |" in keys
    assert "| `--starts` | list: integer | `0-49` |" in flags
    assert "| `--max-body-mib` | number > 0 | `64` |" in flags


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_key_is_documented(name):
    keys = dotted_keys(algorithm_class(name).recipe_type)
    conventions = {f"policy.{key}" for key in Conventions.model_fields}  # as `serve` has them
    assert [key for key in keys if f"`{key}`" not in TEXT and key not in conventions] == []


def test_every_flag_of_suites_is_documented_and_every_command_parses():
    page = PAGES[ROOT / "docs/simulators.md"]
    keys = {*EvalSettings.model_fields, *RecordSettings.model_fields}
    flags = {f"--{key.replace('_', '-')}" for key in keys - {*suite.SECTIONS}}
    assert {flag for flag in flags if f"`{flag}`" not in page} == set()
    commands = re.findall(r"^cosmos-ray ((?:eval|record) --suite .*)", TEXT, re.MULTILINE)
    assert len(commands) > 5
    for words in map(shlex.split, commands):
        suite.settings_from(parse(words), RecordSettings if words[0] == "record" else EvalSettings)


def test_every_field_and_flag_of_generate_is_documented():
    flags = [f"--{key.replace('_', '-')}" for key in GenerateSettings.model_fields]
    names = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", TEXT))))
    sections = {"--cluster", "--guardrails", "--upsampler", "--output-dir"}
    assert {*Sample.model_fields, *flags} - names - sections == set()


def test_every_setting_of_serve_is_documented():
    names = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", TEXT))))
    keys = {
        key
        for each in (AppSettings, ModelEntry, Batching, Conventions)
        for key in each.model_fields
    }
    assert (
        keys | {f"--max-{key.replace('_', '-')}" for key in Limits.model_fields}
    ) - names == set()


def test_every_serving_command_and_example_parses():
    for command in re.findall(r"^cosmos-ray (serve .*)", TEXT, re.MULTILINE):
        assert settings_from(parse(shlex.split(command, comments=True))).models
    (example,) = re.findall(r"(?s)```yaml\n(app:.*?)```", TEXT)
    assert read_settings(yaml.safe_load(example)).models["mine"].watch


def test_every_example_of_a_sample_resolves(tmp_path):
    examples = re.findall(r"(?s)```json\n(.*?)```", PAGES[ROOT / "docs/samples.md"])
    examples += re.findall(r"echo '(\{.*\})'", PAGES[ROOT / "docs/generate.md"])
    for name in ("kitchen.png", "day.mp4"):
        (tmp_path / name).touch()
    (tmp_path / "all.json").write_text(f"[{','.join(examples)}]")
    words = ["-i", f"{tmp_path}/all.json", "-o", "out", "--checkpoint-path", "Cosmos3-Nano"]
    assert len(examples) == 3 and main(["generate", *words, "--dry-run"]) == 0


def test_every_training_command_composes():
    # The commands of extending.md need its examples: test_extending.py has both.
    text = "\n".join(text for page, text in PAGES.items() if page.name != "extending.md")
    assert compose_commands(text) == set(ALGORITHMS)


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_next_step_composes(name):
    compose_commands("\n".join(load(name).about.next_steps))


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target.read_text()), f"{page.name}: #{anchor}"
