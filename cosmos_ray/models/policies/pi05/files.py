"""What the files of a π0.5 checkpoint say. Nothing here needs torch.

Each layout is a module. It reads and writes what belongs to the model, and what belongs to the
robot that it was trained for.
"""

from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from cosmos_ray.config.conventions import STATE_STATISTICS, STATISTICS, Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.pi05 import lerobot_layout, openpi_layout, transformers_layout
from cosmos_ray.models.policies.pi05.arguments import arguments_of
from cosmos_ray.models.policies.pi05.robot import reading
from cosmos_ray.models.source import has_weights, index_weights, read_json

_NATIVE = ("domain_name", "camera_keys", "state_keys", *STATISTICS, *STATE_STATISTICS)


def matches(folder: Path) -> bool:
    """π0 and openpi's JAX checkpoints match too, so that an error can say what they are."""
    config = config_in(folder)
    if kind := _kind(config):
        return kind in ("pi05", "pi0", "pi0_fast")
    if "paligemma_variant" in config or openpi_layout.assets(folder):
        return True
    return (
        not config
        and has_weights(folder)
        and any("paligemma_with_expert." in key for key in index_weights(folder))
    )


def published(folder: Path, asked: dict[str, Any]) -> dict[str, Any]:
    layout, config = layout_of(folder), config_in(folder)
    is_base = arguments_of(asked.get("family_args")).statistics == "none"
    with reading(folder / "config.json"):
        found = layout.read_model(folder, config, asked)
        found |= {} if is_base else layout.read_robot(folder, config, asked)
    found["family_args"] = arguments_of(found["family_args"]).model_dump(exclude_none=True)
    chunk = asked.get("action_chunk_size") or found["action_chunk_size"]
    if "action_steps" in found and isinstance(chunk, int):
        found["action_steps"] = min(found["action_steps"], chunk)
    return found


def config_in(folder: Path) -> dict[str, Any]:
    return read_json(file) if (file := folder / "config.json").is_file() else {}


def layout_of(folder: Path) -> ModuleType:
    config = config_in(folder)
    if (kind := _kind(config)) not in ("pi05", None):
        raise UserError(f"{folder} holds {kind}. The family pi05 runs only π0.5.")
    for key, usual in openpi_layout.VARIANTS.items():
        if config.get(key, usual) != usual:
            raise UserError(f"{folder} has the {key} {config[key]}. Only {usual} is supported.")
    if not has_weights(folder):
        if (folder / "params").is_dir():
            raise UserError(
                f"{folder} is a JAX checkpoint. Convert it with openpi's "
                "examples/convert_jax_model_to_pytorch.py."
            )
        if pickle := next(folder.glob("**/*.pt"), None):
            raise UserError(
                f"{folder} has no model.safetensors. {pickle.name} is a pickle, and is not read."
            )
    if kind is None:
        return openpi_layout
    return lerobot_layout if "type" in config else transformers_layout


def write_assets(folder: Path, target: Path, rules: Conventions) -> None:
    """In the layout of `folder`. Its library finds statistics that act as `rules` do, or none."""
    layout, config = layout_of(folder), config_in(folder)
    layout.write_model(target, config, rules)
    if (rules.action_space, rules.gripper) != ("joint_pos", "same"):
        return
    start = None
    with suppress(UserError):  # then its statistics were not the ones in use
        start = published(folder, rules.model_dump(exclude_none=True))
    arguments = arguments_of(rules.family_args)
    if (
        start
        and all(start.get(key, ()) == getattr(rules, key) for key in _NATIVE)
        and start["family_args"]["discrete_state_input"] == arguments.discrete_state_input
    ):
        layout.copy_robot(folder, target, rules)
    else:
        layout.write_robot(folder, target, rules, arguments)


def _kind(config: dict[str, Any]) -> Any:
    return config.get("type") or config.get("model_type")
