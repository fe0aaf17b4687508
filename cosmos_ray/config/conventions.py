"""How a policy's numbers and pictures relate to a robot's, in training and ever after."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from cosmos_ray.config.base import ImportPath, Section, Text, listed, one_of
from cosmos_ray.config.sizes import Tier

POLICY_FILE = "cosmos_ray_policy.json"
COMPLETE = {"preset": "none"}  # in that file: it has every convention, and builds on nothing
STATISTICS = {"action_offset", "action_scale"}
STATE_STATISTICS = {"state_offset", "state_scale"}
COSMOS3 = "cosmos3"
MAX_PROMPT_CHARACTERS = 200_000
VIEWS = ("ego", "third_person", "wrist", "concat", "top_down_2d", "video_game")
_OF_COSMOS3 = (
    *("image_key", "layout", "image_width", "resolution", "view_point", "view_description"),
    *("format_prompt_as_json", "guidance", "guidance_interval", "shift", "decode_video"),
)


def _ordered(interval: tuple[float, float]) -> tuple[float, float]:
    if interval[0] > interval[1]:
        raise ValueError("write the lower timestep first")
    return interval


Seed = Annotated[int, Field(ge=0, le=2**62)]
Steps = Annotated[int, Field(ge=1, le=1000)]
Guidance = Annotated[float, Field(ge=0, le=7)]
Interval = Annotated[tuple[float, float], AfterValidator(_ordered)]
View = Annotated[str, one_of(*(f"{view}_view" for view in VIEWS))]
Keys = Annotated[tuple[Text, ...], listed()]


class Conventions(Section):
    family: ImportPath = COSMOS3
    family_args: dict[str, Any] = {}
    domain_name: Text
    raw_action_dim: PositiveInt
    action_chunk_size: Annotated[int, Field(ge=1, le=1000)] = 16
    action_steps: PositiveInt | None = None  # that a robot takes before it looks again; unset: all
    fps: PositiveInt = 20

    camera_keys: Keys = ("observation/image",)
    image_key: Text | None = None  # of a picture in which the client has joined the cameras
    layout: Literal["row", "first_above"] = "row"
    image_height: Annotated[int, Field(ge=16, le=4096)] = 256
    image_width: Annotated[int, Field(ge=16, le=4096)] | None = None  # unset: as the ratio has it
    resolution: Tier = "256"
    view_point: View = "concat_view"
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
    # With a width of its own the state has its own statistics too, and is not read as actions.
    state_dim: PositiveInt | None = None
    state_offset: tuple[float, ...] = ()
    state_scale: tuple[float, ...] = ()

    num_steps: Steps = 30
    guidance: Guidance = 1.0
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
        keys = [*self.camera_keys, *self.state_keys]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise ValueError(f"camera_keys and state_keys have {twice} twice. Give each its own")
        if {len(self.action_offset), len(self.action_scale)} not in ({0}, {self.raw_action_dim}):
            raise ValueError(f"the statistics must have {self.raw_action_dim} numbers in each list")
        if {len(self.state_offset), len(self.state_scale)} not in ({0}, {self.state_dim}):
            raise ValueError("state_offset and state_scale must have state_dim numbers each")
        if self.state_dim and (self.family == COSMOS3 or self.action_space == "midtrain"):
            raise ValueError("state_dim cannot be set where the state is read as actions")
        if not self.camera_keys and (self.family == COSMOS3 or not self.state_keys):
            raise ValueError("camera_keys is empty, which leaves this policy nothing to go by")
        if self.executed > self.action_chunk_size:
            raise ValueError(
                f"action_steps is over the action_chunk_size, {self.action_chunk_size}"
            )
        return self

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        idle = ("family_args",) if self.family == COSMOS3 else _OF_COSMOS3
        for key in idle if self.family.isidentifier() else ():  # a user's class may read any
            if not self.is_default(key):
                raise ValueError(f"{key} has no effect on the family {self.family}")
        return self

    @property
    def executed(self) -> int:
        return self.action_steps or self.action_chunk_size

    @property
    def state_width(self) -> int:
        """As a robot tells it. A pose is xyz, xyzw and a gripper."""
        return self.state_dim or (8 if self.action_space == "midtrain" else self.raw_action_dim)

    @property
    def state_rows(self) -> int:
        return self.history_length * bool(self.state_keys)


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


def preset_in(name: str) -> str | None:
    """The one that a domain's or a checkpoint's name mentions."""
    words = re.split(r"[\W_]+", name.lower())
    return next((each for each in PRESETS if each in words), None)


def preset_values(preset: str | None, is_edge: bool, action_space: Any) -> dict[str, Any]:
    values = dict(PRESETS.get(preset or "", {}))
    if preset == "droid":
        values |= _OF_EDGE_ON_DROID if is_edge else {}
        values |= _OF_POSES_ON_DROID if action_space == "midtrain" else {}
    return values


class Client(Section):
    """The conventions that a robot's side needs. What is unset is as the simulator has it."""

    action_steps: PositiveInt | None = None
    image_height: Annotated[int, Field(ge=16, le=4096)] = 256
    camera_keys: Keys | None = None
    state_keys: Keys | None = None
    history_length: Annotated[int, Field(ge=0, le=1000)] = 1
    fps: PositiveInt | None = None
