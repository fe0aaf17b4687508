"""YAML as people mean it, for recipes and sample files."""

import re
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_NUMBERS = (f"{_TAG}int", f"{_TAG}float")
# YAML 1.1 would read 16:9 as 969, and 010 as 8. A typed key parses such text itself.
_NOT_DECIMAL = re.compile(r".*:.*|[-+]?0[0-9_]+")
_ESCAPED_WORD = re.compile("[\a\b\f\v\x1b][a-z]")  # what is left of "\boxed" or "\frac"


def documents_in(text: str) -> list[Any]:
    """Those that are not empty. Raises a ValueError that names the line."""
    try:
        return [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        raise _at(error.problem_mark, f"not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {str(error).splitlines()[0]}") from None


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        is_misread = node.tag in _NUMBERS and _NOT_DECIMAL.fullmatch(node.value)
        if is_misread or node.tag == f"{_TAG}timestamp":
            node.tag = f"{_TAG}str"
        if node.style == '"' and _ESCAPED_WORD.search(node.value):
            raise _at(node.start_mark, "in double quotes, \\ starts an escape. Use single quotes")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == f"{_TAG}merge":
                continue
            if key.value in seen:
                raise _at(key.start_mark, f"duplicate key {key.value}. Keep one")
            seen.add(key.value)
            if key.value == "name" and value.tag in _NUMBERS and not value.value.isdigit():
                value.tag = f"{_TAG}str"  # such as 1.10 or 2024_01_15
            if key.value.endswith("prompt") and value.tag == f"{_TAG}str" and not value.style:
                _check_bare_prompt(value)
        return node


_Loader.add_implicit_resolver(  # YAML 1.1 takes 1e-5 for text
    f"{_TAG}float", re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _check_bare_prompt(node: Any) -> None:
    end = node.end_mark
    if re.compile(r"[ \t]+#[^\s\0]").match(end.buffer, end.pointer):
        raise _at(end, "a # ends the prompt. Put it in single quotes, or a space after the #")
    if node.value == "None":
        raise _at(end, "None is text in YAML. Write null, or put it in quotes")


def _at(mark: Any, problem: str) -> ValueError:
    line = mark.buffer[mark.pointer - mark.column :].partition("\n")[0].rstrip("\0")
    return ValueError(f"line {mark.line + 1}, {line!r:.100}: {problem}.")
