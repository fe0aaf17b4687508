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


def published_family(folder: Path) -> str | None:
    return next((family for family in _PUBLISHED if _files(family).matches(folder)), None)


def published_conventions(folder: Path, asked: dict[str, Any]) -> dict[str, Any]:
    """With `family`, unless they are empty. A base model's lack all that depends on a robot."""
    if not (family := published_family(folder)):
        return {}
    return {"family": family} | _files(family).published(folder, asked)


def _files(family: str) -> Any:
    return importlib.import_module(f"{__name__}.{family}.files")
