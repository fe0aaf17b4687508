"""A bound on what a YAML file expands to."""

from typing import Any


def check_extent(tree: Any, max_values: int, max_depth: int) -> None:
    """Aliases let a small file expand without end, so count values before anything copies them."""
    pending, seen = [(tree, 0)], 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if depth > max_depth or seen > max_values:
            raise ValueError(f"over {max_values} values or {max_depth} levels")
        if isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            pending += [(child, depth + 1) for child in children]
