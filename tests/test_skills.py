import re

import pytest
import yaml

from tests.manual import SKILLS, anchors
from tests.support import ROOT

each_skill = pytest.mark.parametrize("page", SKILLS, ids=lambda page: page.parent.name)


def test_claude_finds_the_same_skills():
    links = sorted((ROOT / ".claude/skills").iterdir())
    assert links and [link.resolve() / "SKILL.md" for link in links] == list(SKILLS)
    assert not any(link.readlink().is_absolute() for link in links)


@each_skill
def test_the_front_matter_names_and_describes_it(page):
    front = yaml.safe_load(re.match(r"(?s)---\n(.*?)\n---\n", SKILLS[page])[1])
    assert front.keys() == {"name", "description"} and front["name"] == page.parent.name
    assert 0 < len(front["description"]) <= 1024


@each_skill
def test_every_link_and_path_leads_somewhere(page):
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", SKILLS[page])
    assert links
    for path, anchor in links:
        text = (page.parent / path).read_text()
        assert not anchor or anchor in anchors(text), f"{path}#{anchor}"
    paths = re.findall(r"`((?:cosmos_ray|tests|docs)/[^`]*)`", SKILLS[page])
    assert [path for path in paths if not (ROOT / path).exists()] == []
