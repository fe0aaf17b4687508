"""What a checkpoint in NVIDIA's layout says about itself."""

from pathlib import Path
from typing import Any

from cosmos_ray.models.source import read_json


def matches(folder: Path) -> bool:
    """Also those that `published` refuses, so that it can say why."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return (
        str(config.get("model_type")).lower().startswith("gr00t") or config.get("type") == "groot"
    )


def published(folder: Path, asked: dict[str, Any]) -> dict[str, Any]:
    return {"action_chunk_size": 16, "num_steps": 4, "action_normalization": "quantile"}
