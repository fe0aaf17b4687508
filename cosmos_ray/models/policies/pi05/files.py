"""What the files of a π0.5 checkpoint say. Nothing here needs torch."""

from pathlib import Path
from typing import Any

from cosmos_ray.models.source import has_weights, index_weights, read_json


def matches(folder: Path) -> bool:
    """π0 and openpi's JAX checkpoints match too, so that `published` can say what they are."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if kind := config.get("type") or config.get("model_type"):
        return kind in ("pi05", "pi0", "pi0_fast")
    if "paligemma_variant" in config or any(folder.glob("**/norm_stats.json")):
        return True
    return (
        not config
        and has_weights(folder)
        and any("paligemma_with_expert." in key for key in index_weights(folder))
    )


def published(folder: Path, asked: dict[str, Any]) -> dict[str, Any]:
    raise NotImplementedError
