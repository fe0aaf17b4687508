import functools
import re
import tomllib

import pytest
import yaml

from cosmos_ray.algorithms import ALGORITHMS, algorithm_class
from cosmos_ray.cli import suite
from cosmos_ray.cli.main import COMMANDS, main
from cosmos_ray.config.catalog import shipped_recipes
from cosmos_ray.config.conventions import Conventions
from cosmos_ray.config.validate import dotted_keys
from cosmos_ray.evaluation.suite.settings import EvalSettings, RecordSettings
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.settings import GenerateSettings
from cosmos_ray.serving.settings import AppSettings, Batching, Limits, ModelEntry, read_settings
from docs import reference
from tests.manual import PAGES, SYNOPSIS, anchors, blocks, prose
from tests.support import ROOT

INDEXES = (*reference.GENERATED, "migration.md", "troubleshooting.md")  # they explain no key
TEXT = "\n".join(text for page, text in PAGES.items() if page.name not in INDEXES)
KEYS, FLAGS = (PAGES[ROOT / "docs" / name] for name in reference.GENERATED)
MIGRATION = PAGES[ROOT / "docs/migration.md"]


@functools.cache
def source():
    return [path.read_text() for path in sorted(ROOT.glob("cosmos_ray/**/*.py"))]


def is_key(name):
    return any(f"`{name}{end}" in KEYS for end in "`.[")


def keys_in(text):
    sections = "|".join(re.findall(r"(?m)^## (\w+)$", KEYS))
    names = re.findall(rf"`((?:{sections})(?:\.[a-z_0-9]+)+)[`=]", text)
    return [name for name in names if not name.endswith((".json", ".safetensors", ".yaml"))]


def rows_under(heading, text):
    (part,) = re.findall(rf"(?s)\n## {heading}\n(.*?)(?:\n## |$)", text)
    return [line.strip("| ").split(" | ") for line in part.splitlines() if line.startswith("| ")]


def test_the_generated_pages_are_up_to_date():
    stale = [page.name for page, text in reference.pages().items() if PAGES.get(page) != text]
    assert not stale, f"run `{reference.COMMAND}` to write {' and '.join(stale)} again"


def test_the_generated_pages_read_the_types_rightly():
    every = {key for name in ALGORITHMS for key in dotted_keys(algorithm_class(name).recipe_type)}
    assert [key for key in every if not is_key(key)] == []
    assert "| `rl.beta` | number > 0 | `500.0` | `flow_dpo` | [world](world.md) |" in KEYS
    assert "| `data.robot.preset` | `droid`, `libero` | |" in KEYS
    assert "| `rl.optimizer.betas` | pair: number ≥ 0, < 1 | `[0.9, 0.999]` |" in KEYS
    assert "| `--starts` | list: integer | `0-49` |" in FLAGS
    assert "| `--max-body-mib` | number > 0 | `64` |" in FLAGS


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_key_is_documented(name):
    keys = dotted_keys(algorithm_class(name).recipe_type)
    conventions = {f"policy.{key}" for key in Conventions.model_fields}  # as `serve` has them
    assert [key for key in keys if f"`{key}`" not in TEXT and key not in conventions] == []


def test_every_flag_of_suites_is_documented():
    page = PAGES[ROOT / "docs/simulators.md"]
    keys = {*EvalSettings.model_fields, *RecordSettings.model_fields}
    flags = {f"--{key.replace('_', '-')}" for key in keys - {*suite.SECTIONS}}
    assert {flag for flag in flags if f"`{flag}`" not in page} == set()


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


def test_the_example_of_a_serve_config_parses():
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


def test_the_readme_leads_to_every_page_and_names_every_extra():
    readme = PAGES[ROOT / "README.md"]
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert {extra for extra in extras if f"`{extra}`" not in readme} == {"bench", "dev"}


def test_every_row_of_a_table_has_as_many_cells_as_its_header():
    for page, text in PAGES.items():
        for table in re.findall(r"(?m)(?:^\|.*\n)+", prose(text)):
            header, *rows = table.replace(r"\|", "").splitlines()
            assert [row for row in rows if row.count("|") != header.count("|")] == [], page.name


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target.read_text()), f"{page.name}: #{anchor}"


def test_every_key_flag_and_recipe_that_a_page_names_exists():
    ours = re.sub(r"(?m)^\|[^|]*", "", MIGRATION)  # the first column is theirs
    pages = {page.name: text for page, text in PAGES.items() if page.name != "upstream.md"}
    missing = [
        f"{name}: {key}"
        for name, text in (pages | {"migration.md": ours}).items()
        for key in keys_in(text)
        if not is_key(key) and key != "rl.focus"  # which an example adds
    ]
    families = "|".join({name.partition("/")[0] for name in shipped_recipes()})
    recipes = re.findall(rf"`((?:{families})/[\w.-]+)`", "\n".join(PAGES.values()))
    missing += set(recipes) - shipped_recipes().keys()
    (synopsis,) = (body for body in blocks(TEXT, "") if body.startswith(SYNOPSIS))
    text = ours + PAGES[ROOT / "docs/troubleshooting.md"] + synopsis
    flags = re.findall(r"`(--[\w-]+)`", FLAGS.replace("[no-]", "") + FLAGS.replace("[no-]", "no-"))
    missing += set(re.findall(r"(?<![\w-])--\w[\w-]*", text)) - {*flags, "--seed"}
    missing += COMMANDS.keys() - set(re.findall(r"(?:cosmos-ray |\|)([\w-]+)", synopsis))
    assert missing == []


def test_the_guide_is_true_to_our_keys_and_variables():
    for there, *rest in rows_under("Keys", MIGRATION):
        if len(rest) == 1:
            assert not any(map(is_key, keys_in(there))), there
        elif there != "Key":
            assert re.search(rf"\| {there} \|[^|]*\| `{rest[1]}` \|", KEYS), there
    read = set(re.findall(r"\b[A-Z][A-Z_0-9]+\b", "\n".join(source())))
    for there, here in rows_under("Environment variables", MIGRATION):
        names = set(re.findall(r"`(\w+)`", there))
        assert not (here.startswith("not read") and names & read), there
        assert not (here.startswith("the same, with") and names - read), there


def test_the_messages_that_troubleshooting_quotes_are_the_products():
    rows = re.findall(r"(?m)^\|[^|]*", PAGES[ROOT / "docs/troubleshooting.md"])
    quotes = re.findall(r'"([^"]+)"', "".join(rows))
    code = re.sub(r'"\n\s*f?"', "", "\n".join(source()))  # a long message takes several lines
    assert len(quotes) > 20 and [quote for quote in quotes if quote not in code] == []
