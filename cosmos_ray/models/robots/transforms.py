"""From what a robot sends to what a policy sees, and from its numbers to the robot's commands."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cosmos_ray.config.conventions import MAX_PROMPT_CHARACTERS, Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.models.robots import spaces
from cosmos_ray.protocols.policy import Observation

_MAX_RATIO = 16  # of a picture's sides


def observation_of(sent: Mapping[str, Any], rules: Conventions, seed: int) -> Observation:
    prompt = sent.get("prompt")
    prompt = prompt.item() if isinstance(prompt, np.ndarray) and prompt.size == 1 else prompt
    prompt = prompt.decode(errors="replace") if isinstance(prompt, bytes) else prompt
    if not isinstance(prompt, str) or len(prompt) > MAX_PROMPT_CHARACTERS:
        raise UserError(f"prompt: send the task, as text of up to {MAX_PROMPT_CHARACTERS} letters.")
    keys = rules.camera_keys
    if rules.image_key in sent and not all(key in sent for key in keys):
        keys = (str(rules.image_key),)
    state = spaces.newest(spaces.normalised_state(_state(sent, rules), rules), rules)
    images = tuple(_picture(_required(sent, key, rules), key) for key in keys)
    return Observation(images, state, prompt, seed, rules.decode_video)


def from_libero(sent: Mapping[str, Any], rules: Conventions, seed: int) -> Observation:
    """Of Cosmos-Framework's HTTP client, which joins the cameras itself."""
    for key, own in {"domain_name": rules.domain_name, "image_size": rules.image_height}.items():
        if str(sent.get(key) or own).lower() != str(own).lower():
            raise UserError(f"{key}: this policy takes {own}, not {sent[key]!r:.100}.")
    whole = {"camera_keys": ("image",), "image_key": None, "decode_video": sent["video"]}
    return observation_of(sent, rules.model_copy(update=whole), seed)


def commands_of(actions: np.ndarray, sent: Mapping[str, Any], rules: Conventions) -> np.ndarray:
    state = _state(sent, rules) if rules.action_space == "midtrain" else np.empty((0, 0))
    return spaces.to_commands(spaces.denormalised(actions, rules), state, rules)


def blank_observation(rules: Conventions) -> Observation:
    picture = np.zeros((rules.image_height, rules.image_height, 3), np.uint8)
    state = np.zeros((rules.state_rows, rules.state_dim or rules.raw_action_dim), np.float32)
    return Observation((picture,) * len(rules.camera_keys), state, "Wait.", 0)


def _picture(value: Any, key: str) -> np.ndarray:
    if not (isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)):
        found = (
            f"{value.dtype} {list(value.shape)}" if isinstance(value, np.ndarray) else "no array"
        )
        raise UserError(f"{key}: send uint8 [height, width, 3]. It is {found}.")
    if not 0 < max(value.shape[:2]) <= _MAX_RATIO * min(value.shape[:2]):
        raise UserError(f"{key}: {value.shape[1]} x {value.shape[0]} is too narrow for a picture.")
    return value


def _state(sent: Mapping[str, Any], rules: Conventions) -> np.ndarray:
    """[T, D] in the space of the actions, not yet normalised."""
    if not rules.state_keys:
        return np.zeros((0, rules.state_dim or rules.raw_action_dim))
    parts = [_numbers(_required(sent, key, rules), key) for key in rules.state_keys]
    width = rules.state_width
    columns = [np.atleast_2d(part) for part in parts]
    if sum(each.shape[1] for each in columns) != width and parts[-1].ndim == 1:
        columns[-1] = columns[-1].T  # a gripper's history
    if sum(each.shape[1] for each in columns) != width:
        found = ", ".join(
            f"{k} {list(p.shape)}" for k, p in zip(rules.state_keys, parts, strict=True)
        )
        raise UserError(
            f"The state has {width} numbers for each step. These do not fit: {found}. This policy "
            f"is for {rules.domain_name}."
        )
    steps = np.arange(-max(map(len, columns)), 0)
    state = np.hstack([each[steps.clip(min=-len(each))] for each in columns])
    return spaces.from_state(state, rules)


def _numbers(value: Any, key: str) -> np.ndarray:
    try:
        numbers = np.array(value, np.float64)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if numbers.ndim > 2 or not numbers.size or not (abs(numbers) < 1e30).all():
        raise UserError(f"{key}: send finite numbers, as [D] or [T, D].")
    return numbers


def _required(sent: Mapping[str, Any], key: str, rules: Conventions) -> Any:
    if key not in sent:
        wanted = ", ".join([*rules.camera_keys, *rules.state_keys])
        raise UserError(
            f"The observation lacks {key}. This policy reads {wanted}. For other keys, start the "
            "server with --camera-keys and --state-keys."
        )
    return sent[key]
