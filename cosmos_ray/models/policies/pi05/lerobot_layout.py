"""lerobot's checkpoints: a config, and two pipelines whose steps hold the statistics."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.pi05 import robot
from cosmos_ray.models.policies.pi05.arguments import Arguments
from cosmos_ray.models.source import read_json

TOKENIZER_FOLDER = "tokenizer"
_BEFORE, _AFTER = "policy_preprocessor", "policy_postprocessor"
_STATE, _IMAGES = "observation.state", "observation.images."
_RENAME, _BATCH = "rename_observations_processor", "to_batch_processor"
_NORMALIZE, _UNNORMALIZE = "normalizer_processor", "unnormalizer_processor"
_PROMPT, _TOKENIZE = "pi05_prepare_state_tokenizer_processor_step", "tokenizer_processor"
_DEVICE = "device_processor"
_STEPS = (_RENAME, _BATCH, _NORMALIZE, _UNNORMALIZE, _PROMPT, _TOKENIZE, _DEVICE)
_UNSUPPORTED = (
    "use_relative_actions",
    "use_visual_memory",
    "use_proprioceptive_memory",
    "use_peft",
)
_MODES = {
    "IDENTITY": ("none", ()),
    "MEAN_STD": ("meanstd", ("mean", "std")),
    "MIN_MAX": ("minmax", ("min", "max")),
    "QUANTILES": ("quantile", ("q01", "q99")),
    "QUANTILE10": ("quantile", ("q10", "q90")),
}
_ON_LIBERO = {
    "image": "observation/image",
    "wrist_image": "observation/wrist_image",
    "image2": "observation/wrist_image",
}


def read_model(folder: Path, config: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    if switch := next(filter(config.get, _UNSUPPORTED), None):
        raise UserError(f"{folder / 'config.json'} has {switch}, which is unsupported.")
    tokenizing = _steps(folder, _BEFORE).get(_TOKENIZE, {}).get("config", {})
    arguments = {
        "tokenizer": tokenizing.get("tokenizer_name", config.get("text_tokenizer_name")),
        "max_token_len": tokenizing.get("max_length", config.get("tokenizer_max_length")),
    }
    mode = config.get("normalization_mapping", {}).get("ACTION", "QUANTILES")
    return {
        "action_chunk_size": int(config.get("chunk_size", 50)),
        "num_steps": int(config.get("num_inference_steps", 10)),
        "action_normalization": _MODES[mode][0],
        "family_args": {k: v for k, v in arguments.items() if v not in (None, TOKENIZER_FOLDER)},
    }


def read_robot(folder: Path, config: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    before, after = _steps(folder, _BEFORE), _steps(folder, _AFTER)
    if "state_file" not in before.get(_NORMALIZE, {}):
        return {}
    inputs = config["input_features"]
    with robot.reading(folder / f"{_AFTER}.json"):
        method, action = _scaling(folder, after[_UNNORMALIZE], "action", "ACTION")
    with robot.reading(folder / f"{_BEFORE}.json"):
        _, state = _scaling(folder, before[_NORMALIZE], _STATE, "STATE")
        mode = before[_NORMALIZE]["config"]["norm_map"].get("VISUAL", "IDENTITY")
        if mode != "IDENTITY":
            raise UserError(f"{folder} normalises pictures by {mode}, which is unsupported.")
        renamed = before.get(_RENAME, {}).get("config", {}).get("rename_map", {})
        sent = {own: key for key, own in renamed.items()}
    cameras = [k for k, v in inputs.items() if v["type"] == "VISUAL" and "empty_camera" not in k]
    # A model keeps its base's cameras. Those that its data lacked have no statistics.
    measured = {name.rpartition(".")[0] for name in _tensors(folder, before[_NORMALIZE])}
    cameras = [key for key in cameras if measured & {key, sent.get(key)}] or cameras
    keys = tuple(sent.get(key, key) for key in cameras)
    found = robot.conventions(method, action, state)
    found["action_steps"] = int(config.get("n_action_steps", 50))
    on_libero = tuple(_ON_LIBERO.get(key.removeprefix(_IMAGES), "") for key in keys)
    widths = (len(action[0]), len(state[0]))
    if widths == robot.LIBERO_WIDTHS and {*on_libero} == {*_ON_LIBERO.values()}:
        return found | robot.LIBERO | {"camera_keys": on_libero}
    height = int(inputs[cameras[0]]["shape"][1])
    own = {"camera_keys": keys, "state_keys": (sent.get(_STATE, _STATE),), "image_height": height}
    return found | own


def write_model(target: Path, config: dict[str, Any], rules: Conventions) -> None:
    steps = {"n_action_steps": rules.executed, "num_inference_steps": rules.num_steps}
    robot.write_json(
        target / "config.json", config | steps | {"chunk_size": rules.action_chunk_size}
    )


def copy_robot(folder: Path, target: Path, rules: Conventions) -> None:
    for pipeline in (_BEFORE, _AFTER):
        states = [step.get("state_file") for step in _steps(folder, pipeline).values()]
        for name in filter(None, (f"{pipeline}.json", *states)):
            shutil.copyfile(folder / name, target / name)


def write_robot(folder: Path, target: Path, rules: Conventions, arguments: Arguments) -> None:
    if not (rules.state_keys and arguments.discrete_state_input):
        return  # lerobot's prompt always has a state
    names = {key: name for name, key in _ON_LIBERO.items()}
    picture = [3, rules.image_height, rules.image_width or rules.image_height]
    inputs = {
        _IMAGES + names.get(key, key.removeprefix(_IMAGES).replace("/", "_")): {
            "type": "VISUAL",
            "shape": picture,
        }
        for key in rules.camera_keys
    } | {_STATE: {"type": "STATE", "shape": [rules.state_width]}}
    outputs = {"action": {"type": "ACTION", "shape": [rules.raw_action_dim]}}
    modes = {"VISUAL": "IDENTITY", "STATE": "QUANTILES", "ACTION": "QUANTILES"}
    config = read_json(target / "config.json")
    config |= {"input_features": inputs, "output_features": outputs, "empty_cameras": 0}
    config.pop("action_feature_names", None)
    robot.write_json(target / "config.json", config | {"normalization_mapping": modes})
    tensors = {
        f"{_STATE if name == 'state' else name}.{end}": values.astype(np.float32)
        for name, lists in robot.ends(rules).items()
        for end, values in lists.items()
    }
    tokenizer = {"tokenizer_name": TOKENIZER_FOLDER}
    pipelines: dict[str, dict[str, Any]] = {
        _BEFORE: {
            _RENAME: {"rename_map": {}},
            _BATCH: {},
            _NORMALIZE: {"features": inputs | outputs, "norm_map": modes},
            _PROMPT: {},
            _TOKENIZE: tokenizer | {"max_length": arguments.max_token_len},
            _DEVICE: {"device": "cpu"},
        },
        _AFTER: {
            _UNNORMALIZE: {"features": outputs, "norm_map": modes},
            _DEVICE: {"device": "cpu"},
        },
    }
    for pipeline, configs in pipelines.items():
        steps = [{"registry_name": name, "config": each} for name, each in configs.items()]
        for index, (name, step) in enumerate(zip(configs, steps, strict=True)):
            if name in (_NORMALIZE, _UNNORMALIZE):
                step["state_file"] = file = f"{pipeline}_step_{index}_{name}.safetensors"
                save_file(tensors, target / file)
            elif name == _TOKENIZE:
                step["artifacts"] = tokenizer
        robot.write_json(target / f"{pipeline}.json", {"name": pipeline, "steps": steps})


def _steps(folder: Path, pipeline: str) -> dict[str, Any]:
    """Those that are switched on, by name."""
    if not (file := folder / f"{pipeline}.json").is_file():
        return {}
    with robot.reading(file):
        steps = {
            step.get("registry_name") or step["class"]: step
            for step in read_json(file)["steps"]
            if step.get("config", {}).get("enabled", True)
        }
        if any("/" in step.get("state_file", "") for step in steps.values()):
            raise ValueError("a state_file must lie beside it")
    if unknown := next((name for name in steps if name not in _STEPS), None):
        raise UserError(f"{file} has the step {unknown}, which is unsupported.")
    return steps


def _tensors(folder: Path, step: dict[str, Any]) -> dict[str, np.ndarray]:
    with robot.reading(file := folder / step["state_file"]):
        return load_file(file)


def _scaling(folder: Path, step: dict[str, Any], key: str, kind: str) -> tuple[str, robot.Scaling]:
    config = step["config"]
    method, names = _MODES[config["norm_map"].get(kind, "IDENTITY")]
    if not names:
        (width,) = config["features"][key]["shape"]
        return method, (np.zeros(width), np.ones(width))
    epsilon = {"added" if method == "meanstd" else "least": float(config.get("eps", 1e-8))}
    with robot.reading(folder / step["state_file"]):
        return method, robot.scaling(
            _tensors(folder, step), [f"{key}.{n}" for n in names], **epsilon
        )
