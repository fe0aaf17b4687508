"""Model families. Importing this package loads neither torch nor Transformers."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cosmos_ray.protocols.model import Model


def build_model(folder: Path, share_prefixes: bool = True) -> Model:
    """The family's module for the checkpoint in `folder`, without weights."""
    from cosmos_ray.models.language.model import LanguageModel

    return LanguageModel(folder, share_prefixes)
