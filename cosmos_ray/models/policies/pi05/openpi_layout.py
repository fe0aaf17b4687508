"""openpi's PyTorch checkpoints, such as RLinf's. How they were trained is in code, not in them."""

import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from cosmos_ray.config.conventions import Conventions, preset_in
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.pi05 import robot
from cosmos_ray.models.policies.pi05.arguments import Arguments, arguments_of
from cosmos_ray.models.source import read_json

TOKENIZER_FOLDER = "."
VARIANTS = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
_STATISTICS = "norm_stats.json"
_EPSILON = 1e-6


def assets(folder: Path) -> dict[str, Path]:
    """The files of statistics, by their asset ids."""
    files = [file for depth in range(5) for file in folder.glob("*/" * depth + _STATISTICS)]
    return {
        file.parent.relative_to(folder).as_posix().removeprefix("assets/"): file
        for file in sorted(files)
    }


def read_model(folder: Path, config: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    libero = preset_in(_chosen(folder, asked) or "") == "libero"  # as openpi's pi05_libero
    return {
        "action_chunk_size": int(config.get("action_horizon", 10 if libero else 50)),
        "num_steps": 10,
        "action_normalization": "quantile",
        "family_args": {"discrete_state_input": not libero},
    }


def read_robot(folder: Path, config: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    if not (asset := _chosen(folder, asked)):
        return {}
    file, libero = assets(folder)[asset], preset_in(asset) == "libero"
    method = "meanstd" if asked.get("action_normalization") == "meanstd" else "quantile"
    widths = robot.LIBERO_WIDTHS if libero else map(asked.get, ("raw_action_dim", "state_dim"))
    with robot.reading(file):
        stored = read_json(file)["norm_stats"]
        action, state = (
            _unpadded(stored[name], method, width)
            for name, width in zip(("actions", "state"), widths, strict=True)
        )
    found = robot.conventions(method, action, state)
    if libero:
        if abs(action[0]).max() > 1:  # which no command of LIBERO's is
            raise UserError(f"{file} is of actions relative to the state, which are unsupported.")
        return found | robot.LIBERO | {"action_steps": 5}
    told = arguments_of(asked.get("family_args")).model_dump(exclude_unset=True, exclude_none=True)
    if "camera_keys" not in asked or not told.keys() >= {"discrete_state_input", "delta_actions"}:
        raise UserError(
            f"The files in {folder} do not say how {asset} was trained. As its openpi config has "
            "them, set camera_keys, family_args.discrete_state_input and "
            f"family_args.delta_actions, which must be false. {robot.AS_BASE}"
        )
    return found | {"domain_name": asset.rpartition("/")[2], "image_height": 224}


def write_model(target: Path, config: dict[str, Any], rules: Conventions) -> None:
    usual = {"action_dim": 32} | VARIANTS
    horizon = {"action_horizon": rules.action_chunk_size}
    robot.write_json(target / "config.json", usual | config | horizon)


def copy_robot(folder: Path, target: Path, rules: Conventions) -> None:
    file = assets(folder)[str(_chosen(folder, rules.model_dump()))]
    (copy := target / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, copy)


def write_robot(folder: Path, target: Path, rules: Conventions, arguments: Arguments) -> None:
    stored = {}
    for name, lists in robot.ends(rules).items():
        low, spread = lists["q01"], lists["q99"] - lists["q01"]
        # The format requires a mean and a deviation. These normalise as the quantiles do.
        stored["actions" if name == "action" else name] = {
            "mean": (low + spread / 2).tolist(),
            "std": (spread / 2 - _EPSILON).clip(0).tolist(),
            "q01": low.tolist(),
            "q99": (low + (spread - _EPSILON).clip(0)).tolist(),
        }
    place = f"assets/{re.sub(r'[^-0-9A-Za-z]', '_', rules.domain_name)}/{_STATISTICS}"
    same = _of_domain(folder, rules.domain_name)
    file = target / (assets(folder)[same].relative_to(folder) if same else place)
    robot.write_json(file, {"norm_stats": stored})


def _chosen(folder: Path, asked: dict[str, Any]) -> str | None:
    """A base model has the statistics of many robots, and is none of them unless told so."""
    known, wanted = assets(folder), arguments_of(asked.get("family_args")).statistics
    if wanted is None:
        only = next(iter(known)) if len(known) == 1 else None
        return only or _of_domain(folder, asked.get("domain_name"))
    if wanted not in (*known, "none"):
        choices = " | ".join((*known, "none"))
        raise UserError(f"family_args.statistics: {wanted} is not one of {choices} in {folder}.")
    return None if wanted == "none" else wanted


def _of_domain(folder: Path, domain: Any) -> str | None:
    fitting = [each for each in assets(folder) if domain in (each, each.rpartition("/")[2])]
    return fitting[0] if len(fitting) == 1 else None


def _unpadded(lists: dict[str, Any], method: str, width: Any) -> robot.Scaling:
    """Earlier versions of openpi measured after padding to 32 numbers."""
    names = ("mean", "std") if method == "meanstd" else ("q01", "q99")
    offset, scale = robot.scaling(lists, names, added=_EPSILON)
    if not isinstance(width, int):
        width = np.flatnonzero(np.any([lists[name] for name in names], 0)).max(initial=0) + 1
    return offset[:width], scale[:width]
