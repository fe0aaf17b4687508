"""How a policy's numbers and pictures relate to a robot's. Needs no torch."""

import functools
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from cosmos_ray.config.base import ImportPath, Section, Text, listed
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.config.validate import explain_value
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.inference.inputs import located
from cosmos_ray.inference.policies.statistics import document_in, method_in, with_statistics
from cosmos_ray.inference.samples.schema import VIEWS, Interval, Seed, Tier, one_of
from cosmos_ray.models.cosmos3.card import KEY, Card
from cosmos_ray.models.source import model_files, read_json
from cosmos_ray.storage import Place, locate

POLICY_FILE, UPSTREAM_FILE = "cosmos_ray_policy.json", "checkpoint.json"
_UPSTREAM_KEYS = {
    "action_chunk_size": "action_chunk_size",
    "conditioning_fps": "fps",
    "domain_name": "domain_name",
}
_NUMBERS = {"action_offset", "action_scale"}
Keys = Annotated[tuple[Text, ...], listed()]


class Conventions(Section):
    family: ImportPath = "cosmos3"
    domain_name: Text
    raw_action_dim: PositiveInt
    action_chunk_size: Annotated[int, Field(ge=1, le=1000)] = 16
    fps: PositiveInt = 20

    camera_keys: Keys = Field(("observation/image",), min_length=1)
    image_key: Text | None = None  # of a picture in which the client has joined the cameras
    layout: Literal["row", "first_above"] = "row"
    image_height: Annotated[int, Field(ge=16, le=4096)] = 256
    image_width: Annotated[int, Field(ge=16, le=4096)] | None = None  # unset: as the ratio has it
    resolution: Tier = "256"
    view_point: Annotated[str, one_of(*(f"{view}_view" for view in VIEWS))] = "concat_view"
    view_description: str = ""
    format_prompt_as_json: bool = True

    state_keys: Keys = ()
    history_length: NonNegativeInt = 1
    action_space: Literal["joint_pos", "midtrain", "axis_angle"] = "joint_pos"
    gripper: Literal["same", "inverted", "signed"] = "same"
    action_normalization: Literal["none", "meanstd", "minmax", "quantile", "quantile_rot"] = "none"
    action_stats_path: Text | None = None
    action_offset: tuple[float, ...] = ()  # action = offset + scale * the model's number
    action_scale: tuple[float, ...] = ()

    num_steps: Annotated[int, Field(ge=1, le=1000)] = 30
    guidance: Annotated[float, Field(ge=0, le=7)] = 1.0
    guidance_interval: Interval | None = None
    shift: Annotated[float, Field(gt=0, le=1000)] = 5.0
    seed: Seed = 0
    deterministic_seed: bool = True
    decode_video: bool = False
    http_400_on_error: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.action_space != "joint_pos" and self.raw_action_dim != 10:
            raise ValueError(f"action_space {self.action_space} needs a raw_action_dim of 10")
        if self.action_space == "midtrain" and not self.state_keys:
            raise ValueError("action_space midtrain needs state_keys, for the pose to start from")
        if self.layout == "first_above" and len(self.camera_keys) < 2:
            raise ValueError("layout first_above needs two camera_keys or more")
        if {len(self.action_offset), len(self.action_scale)} not in ({0}, {self.raw_action_dim}):
            raise ValueError(f"the statistics must have {self.raw_action_dim} numbers in each list")
        return self


PRESETS: dict[str, dict[str, Any]] = {
    "droid": {
        "domain_name": "droid_lerobot",
        "raw_action_dim": 8,
        "action_chunk_size": 32,
        "fps": 15,
        "camera_keys": [
            f"observation/{camera}_left"
            for camera in ("wrist_image", "exterior_image_1", "exterior_image_2")
        ],
        "image_key": "observation/image",
        "layout": "first_above",
        "resolution": "480",
        "image_height": 540,
        "image_width": 640,
        "format_prompt_as_json": False,
        # The published policies were trained on these very words.
        "view_description": "The top row is from the wrist-mounted camera. The bottom row contains "
        "two horizontally concatenated third-person perspective views of the scene from opposite "
        "sides, with the robot visible.",
        "state_keys": ["observation/joint_position", "observation/gripper_position"],
        "gripper": "inverted",
        "num_steps": 4,
        "guidance": 3.0,
        "deterministic_seed": False,
    },
    "libero": {
        "domain_name": "libero",
        "raw_action_dim": 10,
        "action_space": "axis_angle",
        "camera_keys": ["observation/image", "observation/wrist_image"],
        "gripper": "signed",
        "action_normalization": "quantile_rot",
    },
}
_OF_EDGE_ON_DROID = {"format_prompt_as_json": True, "guidance_interval": (960, 1001)}
_OF_POSES_ON_DROID = {
    "raw_action_dim": 10,
    "state_keys": [f"observation/{key}" for key in ("eef_pos", "eef_quat", "gripper_position")],
}


def conventions_of(
    card: Card, asked: dict[str, Any], adapter: str | None = None
) -> Conventions | None:
    """A preset, the checkpoint's, its adapter's and what is `asked`. None if it is no policy.

    `asked` may name the `preset`, and a `file` of more conventions.
    """
    layers, asked = _stored(card.source), _anchored(asked, locate("."))
    if adapter and not locate(adapter).is_file():
        layers += _stored(ModelSource(path=adapter))
    if file := asked.pop("file", None):
        layers.append(_anchored(document_in(file, "--policy-file"), locate(file).parent))
    given = functools.reduce(_over, [*layers, asked])
    name = card.source.path.removesuffix("/export").rpartition("/")[2]
    words = re.split(r"[\W_]+", str(given.get("domain_name", name)).lower())
    preset = given.pop("preset", None) or next((each for each in PRESETS if each in words), None)
    if not (any([*layers, asked]) or (preset and "policy" in words)):
        return None
    if preset is not None and (preset := str(preset).lower()) not in PRESETS:
        raise UserError(f"--policy: there is no preset {preset}. Choose {' or '.join(PRESETS)}.")
    values = dict(PRESETS.get(preset or "", {}))
    if preset == "droid":
        values |= _OF_EDGE_ON_DROID if card.is_edge else {}
        values |= _OF_POSES_ON_DROID if given.get("action_space") == "midtrain" else {}
    return _validated(with_statistics(_over(values, given)))


def _stored(source: ModelSource) -> list[dict[str, Any]]:
    folder = model_files(source, [POLICY_FILE, UPSTREAM_FILE], KEY)
    ours, theirs = (
        _tidy(read_json(file)) if file.is_file() else {}
        for file in (folder / POLICY_FILE, folder / UPSTREAM_FILE)
    )
    if not str(ours.get("family", "cosmos3")).isidentifier():
        raise UserError(f"{POLICY_FILE}: a checkpoint cannot name code. Give --family yourself.")
    if stats := str(ours.get("action_stats_path", "")):
        if re.search(r"^[/~\\]|\.\.|://", stats):
            raise UserError(f"{POLICY_FILE}: action_stats_path must be inside the checkpoint.")
        model_files(source, [stats], KEY)
    trained = theirs["policy"] if isinstance(theirs.get("policy"), dict) else {}
    known = {key: trained[old] for old, key in _UPSTREAM_KEYS.items() if trained.get(old)}
    return [known, _anchored(ours, folder)]


def _tidy(values: dict[str, Any]) -> dict[str, Any]:
    return {str(k).strip().lower().replace("-", "_"): v for k, v in values.items() if v is not None}


def _anchored(values: dict[str, Any], folder: Place) -> dict[str, Any]:
    if isinstance(path := (values := _tidy(values)).get("action_stats_path"), str):
        values["action_stats_path"] = located(path, folder, "action_stats_path")
    return values


def _over(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Statistics come as a file or as numbers, and the later form replaces the other."""
    gone = {"action_stats_path"} if later.keys() & _NUMBERS else set()
    was, now = method_in(earlier), method_in(later)
    if "action_stats_path" in later or now not in ("auto", was):
        gone |= _NUMBERS
    if was == "none" and later.keys() & {"action_stats_path", *_NUMBERS}:
        gone.add("action_normalization")
    return {key: value for key, value in earlier.items() if key not in gone} | later


def _validated(values: dict[str, Any]) -> Conventions:
    try:
        return Conventions.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("policy", *problem["loc"])))
        if problem["type"] == "missing":
            raise UserError(f"{key}: required. Set it, or start from --policy droid.") from None
        if problem["type"] == "extra_forbidden":
            hint = did_you_mean(str(problem["loc"][0]), Conventions.model_fields)
            raise UserError(f"{key}: no such convention.{hint}") from None
        raise UserError(explain_value(key, problem)) from None
