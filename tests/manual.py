"""The manual's pages, and every command that they, the skills and the recipes show."""

import re
import shlex
from typing import NamedTuple

import yaml

from cosmos_ray.config.catalog import RECIPES, shipped_recipes
from tests.support import ROOT

PAGES = {
    page: page.read_text()
    for page in [ROOT / "README.md", ROOT / "AGENTS.md", *sorted(ROOT.glob("docs/*.md"))]
}
SKILLS = {page: page.read_text() for page in sorted(ROOT.glob(".agents/skills/*/SKILL.md"))}
SYNOPSIS = "cosmos-ray train RECIPE"  # how the block starts that has placeholders for values

_BLOCK = re.compile(r"(?sm)^ *```(\w*)\n(.*?)^ *```")
# In the first line of a block without a language: a formula, a diagram, a listing or an output.
_NO_COMMAND = re.compile(r"[^\x00-\x7f]| = |: |:$|  |/$| by \(")
_OPERATORS = {"&&", "||", "|", ";", "&", "(", ")", "do", "done"}


class Command(NamedTuple):
    place: str
    words: tuple[str, ...]

    @property
    def ours(self):
        """What follows `cosmos-ray` or `python -m cosmos_ray`, also as a job's entry point."""
        found = [at for at, word in enumerate(self.words) if word == "cosmos_ray"]
        if self.words[0] == "cosmos-ray":
            return list(self.words[1:])
        return list(self.words[found[0] + 1 :]) if found else None

    def __str__(self):
        return f"{self.place}: {shlex.join(self.words)}"


def blocks(text, *languages):
    return [body for language, body in _BLOCK.findall(text) if language in languages]


def prose(text):
    return _BLOCK.sub("", text)


def anchors(text):
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def shell_lines(text):
    plain = [
        body
        for body in blocks(text, "")
        if re.search(r"(?m)^cosmos-ray ", body)
        or not _NO_COMMAND.search(re.sub(r"'[^']*'| +#.*", "_", body.splitlines()[0]))
    ]
    for body in blocks(text, "bash", "sh", "shell", "console") + plain:
        if not body.startswith(SYNOPSIS):
            yield from body.replace("\\\n", " ").splitlines()


def simple_commands(line):
    """Each program with its arguments. Another command's output stands as one word."""
    lexer = shlex.shlex(re.sub(r"\$\([^)]*\)", "OUTPUT", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split, words = True, []
    for word in [*lexer, ";"]:
        if word in _OPERATORS:
            yield from [tuple(words)] * bool(words)
            words = []
        elif words or not re.match(r"[A-Z_]+=", word):
            words.append(word)


def _shown():
    for page, text in (PAGES | SKILLS).items():
        place = page.parent.name if page in SKILLS else page.name
        yield from ((place, line) for line in shell_lines(text))
    for name, path in shipped_recipes().items():
        about = yaml.safe_load(path.read_text())["about"]
        yield name, f"cosmos-ray train {name}"
        for advice in (*about.get("notes", ()), *about.get("next_steps", ())):
            for line in re.findall("cosmos-ray .*", advice.replace("${recipes:}", str(RECIPES))):
                yield name, line.replace("RUN", f"outputs/{name.replace('/', '_')}")


def _distinct():
    places = {}
    for place, line in _shown():
        for words in simple_commands(line):
            places.setdefault(words, place)
    return [Command(place, words) for words, place in places.items()]


COMMANDS = _distinct()
