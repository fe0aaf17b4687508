"""The conventions that a checkpoint in NVIDIA's layout implies. Needs no torch."""

from pathlib import Path
from typing import Any

import numpy as np

from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.groot.layout import (
    CONFIG,
    LIBERO,
    NEW,
    PROCESSOR,
    Layout,
    arguments_of,
    tag_for,
)
from cosmos_ray.models.source import read_json

_CHUNK = 16  # for a new robot, of the 40 steps that the model always denoises
_LIBERO_STEPS = 8  # after which NVIDIA's evaluation looks again
_OF_LIBERO = {
    "fps": 20,
    "camera_keys": ("observation/image", "observation/wrist_image"),
    "image_height": 256,
    "gripper": "signed",  # the model's is 0 when closed and 1 when open
}


def matches(folder: Path) -> bool:
    """Also those that `published` refuses, so that it can say why."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    kind = str(config.get("model_type")).lower()
    return kind.startswith("gr00t") or config.get("type") == "groot"


def published(folder: Path, asked: dict[str, Any]) -> dict[str, Any]:
    layout = Layout(folder)
    arguments_of(asked.get("family_args") or {})
    values: dict[str, Any] = {
        "action_chunk_size": min(_CHUNK, layout.config.action_horizon),
        "num_steps": layout.config.num_inference_timesteps,
        "action_normalization": "quantile" if layout.processing.use_percentiles else "minmax",
    }
    tag = tag_for(str(name)) if (name := asked.get("domain_name")) else _own_tag(layout)
    if tag is None or tag not in layout.statistics:
        return values
    values |= _of_robot(layout, tag) | {"domain_name": name or tag}  # an alias is the same robot
    if tag == LIBERO:
        chunks = [each.get("action_chunk_size") for each in (values, asked)]
        steps = min([_LIBERO_STEPS, *(each for each in chunks if isinstance(each, int))])
        values |= _OF_LIBERO | {"action_steps": steps}
    return values


def _own_tag(layout: Layout) -> str | None:
    """What it was fine-tuned for. Those of pre-training, which stay listed, are all relative."""
    tags = sorted(tag for tag in layout.statistics if "_relative_" not in tag)
    if LIBERO in tags and NEW not in tags:
        return LIBERO
    if len(tags) > 1:
        raise UserError(f"domain_name: {layout.folder} knows {', '.join(tags)}. Name one.")
    return tags[0] if tags else None


def _of_robot(layout: Layout, tag: str) -> dict[str, Any]:
    _require_support(layout, tag)
    modalities = layout.modalities(tag)
    values: dict[str, Any] = {
        "domain_name": tag,
        "action_chunk_size": len(modalities.action.delta_indices),
        "camera_keys": tuple(f"observation/{key}" for key in modalities.video.modality_keys),
        "image_height": layout.processing.edge,
        "gripper": "same",
        "state_keys": (),
    }
    widths = {"action": "raw_action_dim"}
    if not (layout.processing.exclude_state or modalities.state.exclude_state):
        values["state_keys"], widths["state"] = ("observation/state",), "state_dim"
    for kind, width in widths.items():
        low, high = np.hstack([*layout.bounds(tag, kind).values()])
        values[width] = len(low)
        values[f"{kind}_offset"] = tuple(((high + low) / 2).tolist())
        values[f"{kind}_scale"] = tuple(((high - low) / 2).tolist())
    return values


def _require_support(layout: Layout, tag: str) -> None:
    settings, modalities = layout.processing, layout.modalities(tag)
    video, state, action = modalities.video, modalities.state, modalities.action
    kinds = {str(each.get("rep")).lower() for each in action.action_configs or ()}
    steps = action.delta_indices
    unsupported = {
        "relative actions": settings.use_relative_action and "relative" in kinds,
        "a state in sines and cosines": settings.apply_sincos_state_encoding
        and state.sin_cos_embedding_keys,
        "groups scaled by mean and deviation": state.mean_std_embedding_keys
        or action.mean_std_embedding_keys,
        "a history of pictures": video.delta_indices != [0],
        "a history of states": state.delta_indices != [0],
        "actions that skip steps": steps != [*range(len(steps))],
    }
    if found := [what for what, holds in unsupported.items() if holds]:
        raise UserError(
            f"{layout.path(PROCESSOR)}: {tag} has {' and '.join(found)}, which cosmos_ray does not "
            "support. To train these weights for a robot, give it another domain_name."
        )
