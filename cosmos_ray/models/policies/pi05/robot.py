"""What the layouts share: from a robot's stored statistics to conventions, and back."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError

LIBERO = {
    "domain_name": "libero",
    "fps": 20,
    "camera_keys": ("observation/image", "observation/wrist_image"),
    "image_height": 256,
}
LIBERO_WIDTHS = (7, 8)  # of its commands and its state
AS_BASE = "To train it on another robot, set family_args.statistics to none."
Scaling = tuple[np.ndarray, np.ndarray]  # offset and scale


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        raise UserError(f"{file} is malformed: it lacks {error}.") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError, SafetensorError) as error:
        raise UserError(f"{file} is malformed: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error}") from None


def write_json(file: Path, values: Mapping[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(values, indent=2))


def scaling(
    lists: Mapping[str, Any], names: Sequence[str], added: float = 0.0, least: float = 0.0
) -> Scaling:
    """From a mean and a deviation, or from the two ends that become -1 and 1.

    Against dividing by zero, libraries have something `added` to the spread, or keep a `least`.
    """
    first, second = (np.array(lists[name], np.float64) for name in names)
    if first.ndim != 1 or first.shape != second.shape or not first.size:
        raise ValueError(f"{' and '.join(names)} must be lists of one length")
    centred = names[0].endswith("mean")
    spread = second if centred else second - first
    if not (np.isfinite([first, second]).all() and spread.min() >= 0):
        raise ValueError(f"{' and '.join(names)} must be finite, and give no negative scale")
    spread = np.where(spread == 0, least, spread) + added
    return (first, spread) if centred else (first + spread / 2, spread / 2)


def conventions(method: str, action: Scaling, state: Scaling | None) -> dict[str, Any]:
    """The numbers go to the robot as the model gives them, whatever they stand for."""
    values = {"domain_name": "robot", "action_space": "joint_pos", "gripper": "same"}
    found: dict[str, Any] = values | {"action_normalization": method, "state_keys": ()}
    found["raw_action_dim"] = len(action[0])
    if method != "none":
        found["action_offset"], found["action_scale"] = (tuple(a.tolist()) for a in action)
    if state:
        found |= {"state_keys": ("observation/state",), "state_dim": len(state[0])}
        found["state_offset"], found["state_scale"] = (tuple(a.tolist()) for a in state)
    return found


def ends(rules: Conventions) -> dict[str, dict[str, np.ndarray]]:
    """For "action" and "state", the quantiles with which a library normalises as `rules` do."""
    found = {"action": (rules.action_offset, rules.action_scale, rules.raw_action_dim)}
    if rules.state_keys:
        own = (rules.state_offset, rules.state_scale, rules.state_width)
        offset, scale, width = own if rules.state_dim else found["action"]
        found["state"] = (offset, tuple(each or 1.0 for each in scale), width)
    return {name: _ends(*each) for name, each in found.items()}


def _ends(offset: Sequence[float], scale: Sequence[float], width: int) -> dict[str, np.ndarray]:
    middle, half = np.array(offset or [0.0] * width), np.array(scale or [1.0] * width)
    return {"q01": middle - half, "q99": middle + half}
