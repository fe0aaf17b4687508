import re
import shlex

import pytest

from cosmos_ray.algorithms import ALGORITHMS, algorithm_class
from cosmos_ray.config.validate import dotted_keys
from cosmos_ray.controller.plan import load_recipe
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "AGENTS.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(page.read_text() for page in PAGES)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_key_is_documented(name):
    assert [k for k in dotted_keys(algorithm_class(name).recipe_type) if f"`{k}`" not in TEXT] == []


def test_every_training_command_composes():
    advice = "\n".join(load_recipe("grpo/quickstart").about.next_steps)
    commands = re.findall(r"cosmos-ray train (grpo/[^`\n]*)", f"{TEXT}\n{advice}")
    assert len(commands) > 5
    for command in commands:
        recipe, *overrides = shlex.split(command, comments=True)
        load_recipe(recipe, [word for word in overrides if not word.startswith("--")])


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
