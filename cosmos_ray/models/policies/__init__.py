"""Families of robot policies. Importing this package loads no torch.

A family with published checkpoints has a module `files`, which needs no torch either:
`matches(folder)` tells whether a checkpoint is one of them, and `published(folder, asked)` gives
the conventions that its own files imply, given those that a user has `asked` for.
"""

import importlib
from pathlib import Path
from typing import Any

FAMILIES = {
    "small": f"{__name__}.small:SmallPolicy",
    "pi05": f"{__name__}.pi05.policy:Pi05",
    "groot": f"{__name__}.groot.policy:Groot",
    "cosmos3": f"{__name__}.cosmos3:Cosmos3Acting",
}
_PUBLISHED = ("pi05", "groot")


def published_conventions(folder: Path, asked: dict[str, Any]) -> dict[str, Any]:
    """With `family`, unless they are empty. A base model's lack all that depends on a robot."""
    for family in _PUBLISHED:
        files = importlib.import_module(f"{__name__}.{family}.files")
        if files.matches(folder):
            return {"family": family} | files.published(folder, asked)
    return {}
