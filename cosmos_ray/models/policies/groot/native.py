"""An export's conventions in NVIDIA's files, so that other libraries act as this one does."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.groot.layout import (
    CONFIG,
    IDS,
    LIBERO,
    PROCESSOR,
    STATISTICS,
    Layout,
    arguments_of,
)
from cosmos_ray.models.robots import spaces

_POSE = dict.fromkeys(("x", "y", "z", "roll", "pitch", "yaw"), 1)
_LIBERO_GROUPS = {"state": _POSE | {"gripper": 2}, "action": _POSE | {"gripper": 1}}
_ABSOLUTE = {"rep": "ABSOLUTE", "type": "NON_EEF", "format": "DEFAULT", "state_key": None}
_LANGUAGE = {"delta_indices": [0], "modality_keys": ["annotation.human.action.task_description"]}


def write_native(
    target: Path, layout: Layout, rules: Conventions, tag: str, ids: dict[str, int]
) -> None:
    """Only for this robot: training has moved the weights away from every other."""
    statistics = {
        kind: _grouped(bounds, _groups(layout, tag, kind, bounds.shape[1]))
        for kind, bounds in _bounds(layout, rules, tag).items()
    }
    cameras = [key.removeprefix("observation/") for key in rules.camera_keys]
    modalities = {
        "video": {"delta_indices": [0], "modality_keys": cameras},
        "state": {"delta_indices": [0], "modality_keys": [*statistics["state"]]},
        "action": {
            "delta_indices": [*range(rules.action_chunk_size)],
            "modality_keys": [*statistics["action"]],
            "action_configs": [_ABSOLUTE] * len(statistics["action"]),
        },
        "language": layout.processing.modality_configs.get(tag, {}).get("language", _LANGUAGE),
    }
    processor = layout.document(PROCESSOR)
    processor["processor_kwargs"] |= {
        "modality_configs": {tag: modalities},
        "use_percentiles": rules.action_normalization != "minmax",
        "use_relative_action": False,
        "exclude_state": not rules.state_rows,
    }
    if (letterbox := arguments_of(rules.family_args).letterbox) is not None:
        processor["processor_kwargs"]["letter_box_transform"] = letterbox
    documents = {
        CONFIG: layout.document(CONFIG) | {"num_inference_timesteps": rules.num_steps},
        PROCESSOR: processor,
        STATISTICS: {tag: statistics | {"relative_action": {}}},
        IDS: ids,
    }
    for name, document in documents.items():
        (target / name).write_text(json.dumps(document, indent=2) + "\n")


def _bounds(layout: Layout, rules: Conventions, tag: str) -> dict[str, np.ndarray]:
    """[2, width]: what -1 and 1 stand for. NVIDIA's files have no other way to turn a gripper."""
    ends = np.array([[-1.0], [1.0]])
    plain = rules.model_copy(update={"action_space": "joint_pos"})
    actions = spaces.denormalised(ends.repeat(rules.raw_action_dim, 1), rules)
    state = actions = spaces.to_commands(actions, np.empty((0, 0)), plain)
    if tag == LIBERO:  # whose readers all make commands of a gripper from 0 to 1
        actions = np.hstack([actions[:, :-1], (1 - actions[:, -1:]) / 2])
    if not rules.state_rows:  # lerobot ignores exclude_state, but makes 0 of a constant channel
        state = np.zeros((2, layout.config.max_state_dim))
    elif rules.state_scale:
        state = ends * rules.state_scale + rules.state_offset
    elif rules.state_dim:
        state = ends.repeat(rules.state_dim, 1)
    return {"state": state, "action": actions}


def _groups(layout: Layout, tag: str, kind: str, width: int) -> dict[str, int]:
    """Clients know the groups by name, so they stay where they still fit."""
    groups = _LIBERO_GROUPS[kind] if tag == LIBERO else {}
    with suppress(UserError):  # it may not know this robot yet
        groups = {key: pair.shape[1] for key, pair in layout.bounds(tag, kind).items()}
    return groups if sum(groups.values()) == width else {kind: width}


def _grouped(bounds: np.ndarray, groups: dict[str, int]) -> dict[str, Any]:
    """Readers require all six lists, and use one pair of them."""
    low, high = bounds
    lists = {"min": low, "max": high, "q01": low, "q99": high}
    lists |= {"mean": (low + high) / 2, "std": abs(high - low) / 2}
    return {
        key: {name: each[end - width : end].tolist() for name, each in lists.items()}
        for (key, width), end in zip(groups.items(), np.cumsum([*groups.values()]), strict=True)
    }
