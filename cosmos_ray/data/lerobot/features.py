"""Fit conventions to a data set's features, where that cannot change what a number means."""

import math
from collections.abc import Sequence
from typing import Any

from cosmos_ray.config.robot import RobotData
from cosmos_ray.data.lerobot.folder import Folder
from cosmos_ray.errors import UserError, did_you_mean

_OTHER_NAMES = {  # of a camera, in the conversions that the LeRobot project publishes
    "wrist_image": "image2",
    "wrist_image_left": "wrist_left",
    "exterior_image_1_left": "exterior_1_left",
    "exterior_image_2_left": "exterior_2_left",
}
_DROID_ACTIONS = ("action.joint_position", "action.gripper_position")
_DROID_JOINTS = ("observation.state.joint_positions", "observation.state.joint_position")
_DROID_POSE = "observation.state.cartesian_position"
_DROID_GRIPPER = "observation.state.gripper_position"


def is_droid(folder: Folder) -> bool:
    features = folder.info.features
    return {*_DROID_ACTIONS} <= features.keys() and bool(_camera("wrist_image_left", folder))


def fitted(robot: RobotData, usual: dict[str, Any], droid: bool, folder: Folder) -> dict[str, Any]:
    """The keys of `robot`. `usual` has a preset's or a checkpoint's conventions, or none."""
    given, fps = robot.given(), round(folder.info.fps)
    values = (usual or {"action_normalization": "quantile"}) | {"fps": fps}
    values |= _cameras(robot, usual, folder)
    values |= _numbers(robot, values | given, droid, folder)
    if "image_height" in given and "image_width" in values:
        values["image_width"] = None
    values |= given
    if not values.get("image_width"):
        values["image_width"] = _width(values, folder)
    return values


def fitted_plainly(robot: RobotData, usual: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """For a family that takes each camera apart, and the state with a width of its own."""
    known, features = "raw_action_dim" in usual, folder.info.features
    if known and robot.cameras is None:
        found = {key: _camera(key.rpartition("/")[2], folder) for key in usual["camera_keys"]}
        if lacking := [key for key, name in found.items() if not name]:
            raise UserError(f"data.robot.cameras: {folder.root} has no camera for {lacking[0]}.")
        cameras = [str(name) for name in found.values()]
    else:
        every = [n for n, each in features.items() if each.is_camera and not _is_depth(n, folder)]
        cameras = list(robot.cameras if robot.cameras is not None else every)
    sensed = ("observation.state" in features) if not known else usual["state_keys"]
    state = ("observation.state",) * bool(sensed) if robot.state is None else robot.state
    _require("cameras", cameras, folder)
    actions = robot.actions or ("action",)
    values: dict[str, Any] = {
        "action_normalization": "quantile",
        "raw_action_dim": _count("actions", actions, folder),
    }
    values |= usual | {"cameras": cameras, "actions": actions, "state": state}
    for key, names in {"camera_keys": cameras, "state_keys": state}.items():
        if len(values.get(key, ())) != len(names) or not known:
            values[key] = [_key_for(name, [*cameras, *state]) for name in names]
    if len(robot.camera_keys or cameras) != len(cameras):
        raise UserError(f"data.robot.camera_keys: give one for each of {', '.join(cameras)}.")
    if cameras and not known:
        values["image_height"] = features[cameras[0]].size[1]
    return values | {
        "state_dim": _count("state", state, folder) or None,
        "fps": round(folder.info.fps),
    }


def require_features(robot: RobotData, folder: Folder) -> int:
    """Of a settled `robot`. Gives the number of the data set's frames to each one that is taken."""
    rules, fps = robot.conventions(), round(folder.info.fps)
    _require("cameras", robot.cameras or (), folder)
    actions, state = (_count(key, getattr(robot, key), folder) for key in ("actions", "state"))
    poses = rules.action_space == "midtrain"
    wanted = {"joint_pos": rules.raw_action_dim, "axis_angle": 7}.get(rules.action_space, actions)
    if actions != wanted or not actions:
        raise UserError(
            f"data.robot.actions: {' and '.join(robot.actions)} has {actions} numbers in "
            f"{folder.root}, but {rules.domain_name} takes {wanted} as {rules.action_space}. Name "
            "other features, or another data.robot.domain_name."
        )
    if robot.state and state not in (rules.state_width, rules.state_width - poses):
        what = "xyz, Euler angles or xyzw, and a gripper" if poses else "those of an action"
        raise UserError(
            f"data.robot.state: {' and '.join(robot.state)} has {state} numbers in {folder.root}, "
            f"but a state has {rules.state_width}: {what}. Name other features, or set it to []."
        )
    if fps % rules.fps or (fps != rules.fps and rules.action_space == "axis_angle"):
        raise UserError(
            f"data.robot.fps: {folder.root} has {fps} frames a second, not {rules.fps}. Only "
            "positions, not moves, can be thinned out, and only by a whole factor."
        )
    return fps // rules.fps


def _cameras(robot: RobotData, usual: dict[str, Any], folder: Folder) -> dict[str, Any]:
    keys = list(usual.get("camera_keys", ()))
    found = {key: name for key in keys if (name := _camera(key.rpartition("/")[2], folder))}
    every = [name for name, feature in folder.info.features.items() if feature.is_camera]
    in_colour = [name for name in every if not _is_depth(name, folder)]
    cameras = list(robot.cameras or (found.values() if usual else in_colour))
    if not cameras:
        raise UserError(
            f"data.robot.cameras: {folder.root} has no camera for {', '.join(keys) or 'a picture'}."
            + f" Choose from {', '.join(every)}." * bool(every)
        )
    _require("cameras", cameras, folder)
    if len(robot.camera_keys or cameras) != len(cameras):
        raise UserError(f"data.robot.camera_keys: give one for each of {', '.join(cameras)}.")
    known = {name: key for key, name in found.items()}
    values: dict[str, Any] = {"cameras": cameras}
    if len(cameras) == len(keys):
        # A key follows its camera to any place, and other cameras take the keys that are left.
        own = [known.pop(name, None) for name in cameras]
        left = (key for key in keys if key not in own)
        values["camera_keys"] = ordered = [key or next(left) for key in own]
        return values if ordered[0] == keys[0] else values | {"view_description": ""}
    values |= {"view_description": "", "image_width": None}
    values["camera_keys"] = [known.get(name, _key_for(name, cameras)) for name in cameras]
    values["view_point"] = "concat_view"
    if len(cameras) == 1:
        view = "wrist_view" if "wrist" in cameras[0] else "third_person_view"
        values |= {"layout": "row", "view_point": view}
    return values


def _numbers(
    robot: RobotData, values: dict[str, Any], droid: bool, folder: Folder
) -> dict[str, Any]:
    features, space = folder.info.features, values.get("action_space", "joint_pos")
    actions, state = ("action",), ("observation.state",)  # type: Sequence[str], Sequence[str]
    if droid:
        joints = next((name for name in _DROID_JOINTS if name in features), _DROID_JOINTS[0])
        actions = _DROID_ACTIONS[space == "midtrain" :]
        state = (_DROID_POSE if space == "midtrain" else joints, _DROID_GRIPPER)
    actions = robot.actions or actions
    width = _count("actions", actions, folder) if space == "joint_pos" else 10
    keys = values.get("state_keys")
    if robot.state is not None:
        state = robot.state
    elif "raw_action_dim" in values or keys is not None:  # the embodiment is known
        state = state if keys else ()
    elif state[0] not in features or _count("state", state, folder) != width:
        state = ()
    if robot.state_keys and not state:
        raise UserError("data.robot.state_keys has no effect without data.robot.state.")
    if state and robot.state_keys == ():
        raise UserError("data.robot.state_keys: a client needs a key to send data.robot.state.")
    own = [_key_for(name, [*state, *values["cameras"]]) for name in state]
    return {
        "actions": actions,
        "state": state,
        "state_keys": (keys or own) if state else (),
        "raw_action_dim": width
        if robot.actions or space != "joint_pos"
        else (values.get("raw_action_dim", width)),
    }


def _width(values: dict[str, Any], folder: Folder) -> int:
    """Of the joined picture, from the first camera's ratio."""
    (width, height), count = folder.info.features[values["cameras"][0]].size, len(values["cameras"])
    if not (width and height):
        raise UserError(f"data.robot.image_width: {folder.root} gives no camera's size. Set it.")
    if count > 1 and values.get("layout") == "first_above":
        height += height // (count - 1)
    else:
        width *= count
    return round(values.get("image_height", 256) * width / height)


def _camera(name: str, folder: Folder) -> str | None:
    every = [each for each, feature in folder.info.features.items() if feature.is_camera]
    every.sort(key=lambda each: not _is_depth(each, folder))  # the last of one name wins
    named = {end.lower(): each for each in every for end in _ends(each)}
    return named.get(name.lower()) or named.get(_OTHER_NAMES.get(name, ""))


def _is_depth(name: str, folder: Folder) -> bool:
    return "depth" in name.lower() or folder.info.features[name].is_depth_map


def _key_for(feature: str, among: Sequence[str]) -> str:
    """By the shortest end of its name that no other has."""
    taken = {end for other in among if other != feature for end in _ends(other)}
    return f"observation/{next((end for end in _ends(feature) if end not in taken), feature)}"


def _ends(feature: str) -> list[str]:
    """`c`, `b.c` and `a.b.c`."""
    parts = feature.split(".")
    return [".".join(parts[at:]) for at in reversed(range(len(parts)))]


def _count(key: str, names: Sequence[str], folder: Folder) -> int:
    _require(key, names, folder)
    return sum(math.prod(folder.info.features[name].shape) for name in names)


def _require(key: str, names: Sequence[str], folder: Folder) -> None:
    fit = [n for n, each in folder.info.features.items() if each.is_camera == (key == "cameras")]
    for name in (name for name in names if name not in fit):
        hint = did_you_mean(name, fit) or f" Choose from {', '.join(fit)}."
        raise UserError(f"data.robot.{key}: {folder.root} has no such feature as {name}.{hint}")
