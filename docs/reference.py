"""Write reference.md and flags.md from the types. Run `python -m docs.reference` in the root."""

import argparse
import inspect
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, PlainSerializer
from pydantic.fields import FieldInfo

from cosmos_ray.algorithms import ALGORITHMS, algorithm_class
from cosmos_ray.cli import suite
from cosmos_ray.cli.main import COMMANDS
from cosmos_ray.config.conventions import Conventions
from cosmos_ray.config.generator import FlowRecipe
from cosmos_ray.config.policy import PolicyRecipe
from cosmos_ray.evaluation.suite.settings import EvalSettings, RecordSettings
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.settings import GenerateSettings
from cosmos_ray.serving.settings import AppSettings, Checkpoint, ModelEntry
from cosmos_ray.tuning.prompts.settings import PromptSettings
from cosmos_ray.tuning.settings import TuneSettings

DOCS = Path(__file__).parent
COMMAND = "python -m docs.reference"
GENERATED = ("reference.md", "flags.md")

_NOTICE = f"<!-- Written by `{COMMAND}`. Change the types, not this page. -->"
_WORDS = {bool: "boolean", int: "integer", float: "number", str: "text", dict: "mapping"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_SUBSECTIONS = ("rl.optimizer", "rl.adapters", "rl.validation")
_SUBSECTIONS += ("data.controls[]", "data.mixture[]", "data.robot")
# Where a key's meaning is looked for: its algorithm's own page, its family's, then the others.
_OWN_PAGE = dict.fromkeys(("teacher_forcing", "dcm", "dmd"), "distillation")
_FAMILY_PAGES = {
    "language": ("data", "vision"),
    "generator": ("world", "transfer", "clips", "actions", "nft", "upstream", "robots"),
    "policy": ("robots", "simulators", "actions", "clips"),
}
_SHARED_PAGES = ("configuration", "data", "tuning", "rewards", "scaling", "async")
# Keys and flags' places whose default comes from elsewhere than their type.
_FILLED_IN = ("job.name", "job.output_dir", "entry.policy.", "play.policy.")
_FILLED_IN += ("play.simulator.workers", "play.simulator.lanes", "sample.name")
# The settings that a flag sets, by the start of its `dest`.
_BEHIND_FLAGS: list[tuple[str, type[BaseModel]]] = [
    ("setting.", GenerateSettings),
    ("app.", AppSettings),
    ("entry.", ModelEntry),
    ("entry.policy.", Conventions),
    ("setup.", Checkpoint),
    ("play.", RecordSettings),
    ("play.", EvalSettings),
    ("play.policy.", Conventions),
    ("search.", TuneSettings),
    ("tune.", PromptSettings),
]


def pages() -> dict[Path, str]:
    texts = (_recipe_keys(), _flags_and_fields())
    return {
        DOCS / name: "\n\n".join([_NOTICE, *text]) + "\n"
        for name, text in zip(GENERATED, texts, strict=True)
    }


def fields_of(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """By dotted key. Those of a list's entries follow `[]`."""
    for name, field in section.model_fields.items():
        inner = next((each for each in _parts(field.annotation) if _is_section(each)), None)
        is_list = get_origin(field.annotation) in (list, tuple)
        if inner is None or is_list:
            yield prefix + name, field
        if inner:
            yield from fields_of(inner, f"{prefix}{name}{'[]' * is_list}.")


def _recipe_keys() -> Iterator[str]:
    families: dict[str, list[str]] = defaultdict(list)
    users: dict[tuple[str, ...], list[str]] = defaultdict(list)
    links: dict[tuple[str, ...], set[str]] = defaultdict(set)
    manual = {page.stem: page.read_text() for page in DOCS.glob("*.md")}
    for name in ALGORITHMS:
        kind = algorithm_class(name).recipe_type
        family = "generator" if issubclass(kind, FlowRecipe) else "language"
        families[family := "policy" if issubclass(kind, PolicyRecipe) else family].append(name)
        own = _OWN_PAGE.get(name, name.replace("_", "-"))
        stems = [own, name, *_FAMILY_PAGES[family], *_SHARED_PAGES]
        texts = {stem: manual[stem] for stem in stems if stem in manual}
        for key, field in fields_of(kind):
            users[row := (key, _type(field), _default(field, key), field.description or "")] += [
                name
            ]
            links[row].update(itertools.islice(_pages_on(key, texts), 1))
    # Keys stand with the others of their section, in the order in which they first came.
    order = list(dict.fromkeys(each for key, *_ in users for each in (_parent(key), key)))
    sections: dict[str, list[Sequence[str]]] = defaultdict(list)
    for row in sorted(users, key=lambda row: (order.index(_parent(row[0])), order.index(row[0]))):
        key, kind, default, about = row
        meaning = about or ", ".join(map(_link, sorted(links[row])))
        title = next((s for s in _SUBSECTIONS if key.startswith(f"{s}.")), key.split(".")[0])
        sections[title].append([f"`{key}`", kind, default, _who(users[row], families), meaning])

    yield "# Every key of a recipe"
    yield (
        "[configuration.md](configuration.md) says how to write a recipe, and [flags.md](flags.md) "
        "has the commands.\nThese are the types' defaults, which a shipped recipe may replace. An "
        "empty default is unset, and the key's page\nsays what then happens. `[]` is an entry of a "
        "list. A key that would have no effect beside the others is refused."
    )
    groups = [[family, ", ".join(f"`{n}`" for n in names)] for family, names in families.items()]
    yield _table(["In the tables", "Stands for the algorithms"], groups)
    tops = list(dict.fromkeys(title.split(".")[0] for title in sections))
    for title in sorted(sections, key=lambda title: (tops.index(title.split(".")[0]), title)):
        yield f"## {title.removesuffix('[]')}"
        names = ("Key", "Type", "Default", "Algorithms", "Meaning")
        columns = dict(zip(names, zip(*sections[title], strict=True), strict=True))
        if uniform := [name for name in names[3:] if len(set(columns[name])) == 1]:
            yield " ".join(f"{name}: {columns.pop(name)[0]}." for name in uniform)
        yield _table(list(columns), zip(*columns.values(), strict=True))


def _who(names: list[str], families: dict[str, list[str]]) -> str:
    def grouped(chosen: list[str]) -> list[str]:
        whole = {family: each for family, each in families.items() if {*each} <= {*chosen}}
        return [*whole, *(f"`{n}`" for n in chosen if not any(n in e for e in whole.values()))]

    if not (others := [name for name in ALGORITHMS if name not in names]):
        return "all"
    if len(grouped(others)) + 1 < len(grouped(names)):
        return f"all but {', '.join(grouped(others))}"
    return ", ".join(grouped(names))


def _pages_on(key: str, texts: dict[str, str]) -> Iterator[str]:
    """Those with a row for it, then those that name it, then those that name its section."""
    name = re.escape(key.partition("[")[0])
    for pattern in (rf"(?m)^\|[^|]*`{name}`", f"`{name}`", f"`{re.escape(_parent(key))}[`.]"):
        yield from (stem for stem, text in texts.items() if re.search(pattern, text))


def _parent(key: str) -> str:
    return key.rpartition(".")[0] or key


def _link(stem: str) -> str:
    return f"[{stem}]({stem}.md)"


def _flags_and_fields() -> Iterator[str]:
    yield "# Every flag, and every field of a sample"
    yield (
        "[configuration.md](configuration.md) lists the commands and their pages, and "
        "[reference.md](reference.md) has a recipe's keys.\nA flag may be written with "
        "underscores. An empty default is unset, or follows from the checkpoint or the machine."
    )
    fields = {start + key: f for start, kind in _BEHIND_FLAGS for key, f in fields_of(kind)}
    first_seen: dict[tuple[str, ...], str] = {}
    for name, command in (COMMANDS | {"eval --suite": suite}).items():
        rows, shared = [], defaultdict(list)
        for action, page in _arguments(command):
            row = _flag(action, fields.get(action.dest), page)
            if first_seen.setdefault(row, name) == name or action.required:
                rows.append(row)
            else:
                shared[first_seen[row]].append(row[0])
        yield f"## {name}"
        yield str(command.__doc__)
        if rows:
            yield _table(["Argument", "Type", "Default", "Meaning"], rows)
        for other, flags in shared.items():
            yield f"As in `{other}`: {', '.join(flags)}."
    yield "## A sample's fields"
    yield (
        "Each is also a flag of `generate` and `eval`. [samples.md](samples.md) has their "
        "meanings, and the defaults\nthat a mode or a checkpoint puts in the place of these."
    )
    rows = [
        (f"`{key}`", _type(field), _default(field, f"sample.{key}"))
        for key, field in fields_of(Sample)
    ]
    yield _table(["Field", "Type", "Default"], rows)


def _arguments(command: Any) -> Iterator[tuple[argparse.Action, str]]:
    """Each with a link to the page that its group names. argparse has no public list of them."""
    command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
    for group in parser._action_groups:
        page = "".join(map(_link, re.findall(r"docs/(\w+)\.md", group.title or "")))
        for action in group._group_actions:
            if action.help is not argparse.SUPPRESS and not action.dest.startswith("sample."):
                yield action, page


def _flag(action: argparse.Action, field: FieldInfo | None, page: str) -> tuple[str, ...]:
    names = ", ".join(f"`{name}`" for name in action.option_strings or [action.dest])
    if isinstance(action, argparse.BooleanOptionalAction):
        names = f"`--[no-]{action.option_strings[0][2:]}`"
    about = (action.help or page).replace("default: %(default)s", "").replace("<", r"\<")
    if field:
        kind, default = _type(field), _default(field, action.dest)
    else:
        word = "switch" if action.nargs == 0 else _WORDS.get(action.type, "")
        kind = _either(action.choices) if action.choices else word
        is_fixed = action.default and action.default is not argparse.SUPPRESS and "$" not in about
        default = _shown(action.default) if is_fixed else ""  # never a variable's value
    required = "required" if action.required and action.nargs != "*" else ""
    return names, kind, required or default, about


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for each in get_args(annotation):
        yield from _parts(each)


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _type(field: FieldInfo) -> str:
    return _in_words(field.annotation, field.metadata)


def _in_words(annotation: Any, marks: Sequence[Any] = ()) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    marks = [each for mark in marks for each in getattr(mark, "metadata", [mark])]
    for validator in (mark.func for mark in marks if isinstance(mark, BeforeValidator)):
        if choices := inspect.getclosurevars(validator).nonlocals.get("choices"):  # `one_of`
            return _either(choices)
    if origin is Annotated:
        return _in_words(arguments[0], [*arguments[1:], *marks])
    if origin in (Union, UnionType):
        return " or ".join(_in_words(each, marks) for each in arguments if each is not NoneType)
    if origin is Literal:
        return _either(arguments)
    if origin in (list, tuple):
        length = "pair" if origin is tuple and ... not in arguments else "list"
        return f"{length}: {_in_words(arguments[0])}"
    if _is_section(annotation):
        return "section"
    bounds = [
        f"{sign} {getattr(mark, name):,}".replace(f"{2**62:,}", "2⁶²").removesuffix(".0")
        for name, sign in _BOUNDS.items()
        for mark in marks
        if hasattr(mark, name)
    ]
    return f"{_WORDS[origin or annotation]} {', '.join(bounds)}".strip()


def _default(field: FieldInfo, place: str = "") -> str:
    if place.startswith(_FILLED_IN):
        return ""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    for mark in field.metadata:
        value = mark.func(value) if isinstance(mark, PlainSerializer) else value
    return "" if value in (None, "", (), [], {}) else _shown(value)


def _shown(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value, default=_dumped)}`"


def _dumped(section: BaseModel) -> dict[str, Any]:
    return section.model_dump(exclude_defaults=True)


def _either(choices: Iterable[Any]) -> str:
    return ", ".join(map(_shown, choices))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [header, *rows]]
    lines = [f"| {line} |".replace("  ", " ") for line in lines]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
