"""One file for each algorithm. A recipe's `algorithm` is a file's name here, or an import path."""

import re
from collections.abc import Iterator
from pathlib import Path

from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.plugins import load_object
from cosmos_ray.protocols.algorithm import Algorithm


def _shipped() -> Iterator[tuple[str, str]]:
    """Each file here whose namesake class has a `recipe_type`. Importing them would load torch."""
    for file in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        namesake = rf"(?ims)^class ({file.stem.replace('_', '')})\b.*^    recipe_type\b"
        if found := re.search(namesake, file.read_text(encoding="utf-8")):
            yield file.stem, f"{__name__}.{file.stem}:{found[1]}"


ALGORITHMS = dict(_shipped())


def algorithm_class(name: object) -> type[Algorithm]:
    if not isinstance(name, str) or not (name.lower() in ALGORITHMS or {":", "."} & set(name)):
        raise UserError(
            f"algorithm: set it to one of {', '.join(ALGORITHMS)}, or to FILE.py:CLASS, not "
            f"{name!r}.{did_you_mean(str(name), ALGORITHMS)}"
        )
    found = load_object(ALGORITHMS.get(name.lower(), name), "algorithm")
    if not hasattr(found, "recipe_type"):
        raise UserError(f"algorithm: {name} is not an algorithm's class: it has no recipe_type.")
    return found
