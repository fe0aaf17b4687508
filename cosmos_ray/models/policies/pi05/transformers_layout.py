"""What Transformers' `save_pretrained` writes. The processor's config holds the statistics."""

import shutil
from pathlib import Path
from typing import Any

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.pi05 import robot
from cosmos_ray.models.policies.pi05.arguments import Arguments
from cosmos_ray.models.source import read_json

TOKENIZER_FOLDER = "."
_PROCESSOR = "processor_config.json"
_EPSILON = 1e-8


def read_model(folder: Path, config: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    return {
        "action_chunk_size": int(config.get("chunk_size", 50)),
        "num_steps": int(config.get("num_inference_steps", 10)),
        "action_normalization": "quantile",
        "family_args": {},
    }


def read_robot(folder: Path, config: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    stored = _processor(folder)
    with robot.reading(folder / _PROCESSOR):
        (method, action), (_, state) = _scaling(stored, "actions"), _scaling(stored, "state")
    if not action:
        return {}
    found = robot.conventions(method, action, state)
    if state and (len(action[0]), len(state[0])) == robot.LIBERO_WIDTHS:
        return found | robot.LIBERO
    if "camera_keys" not in asked:
        raise UserError(f"The files in {folder} name no cameras. Set camera_keys. {robot.AS_BASE}")
    return found | {"image_height": 224}


def write_model(target: Path, config: dict[str, Any], rules: Conventions) -> None:
    steps = {"chunk_size": rules.action_chunk_size, "num_inference_steps": rules.num_steps}
    robot.write_json(target / "config.json", config | steps)


def copy_robot(folder: Path, target: Path, rules: Conventions) -> None:
    _write_processor(folder, target, rules, {})


def write_robot(folder: Path, target: Path, rules: Conventions, arguments: Arguments) -> None:
    if not arguments.discrete_state_input:
        return  # the processor has no such prompt
    lists = [f"{a}_{b}" for a in ("state", "actions") for b in ("mean", "std", "q01", "q99")]
    new = {
        f"{'actions' if name == 'action' else name}_{end}": values.tolist()
        for name, ends in robot.ends(rules).items()
        for end, values in ends.items()
    }
    _write_processor(folder, target, rules, dict.fromkeys(lists) | new)


def _write_processor(folder: Path, target: Path, rules: Conventions, new: dict[str, Any]) -> None:
    if stored := _processor(folder):
        chunk = {"chunk_size": rules.action_chunk_size}
        robot.write_json(target / _PROCESSOR, stored | new | chunk)
    if (images := folder / "preprocessor_config.json").is_file():
        shutil.copyfile(images, target / images.name)


def _processor(folder: Path) -> dict[str, Any]:
    return read_json(file) if (file := folder / _PROCESSOR).is_file() else {}


def _scaling(stored: dict[str, Any], name: str) -> tuple[str, robot.Scaling | None]:
    if stored.get(f"{name}_q01") is not None:
        return "quantile", robot.scaling(stored, (f"{name}_q01", f"{name}_q99"), least=_EPSILON)
    if stored.get(f"{name}_mean") is not None:
        return "meanstd", robot.scaling(stored, (f"{name}_mean", f"{name}_std"), added=_EPSILON)
    return "none", None
