"""What an action's numbers mean: the published embodiments, and those that users declare."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from cosmos_ray.config.base import Section
from cosmos_ray.errors import UserError

EMBODIMENTS_FILE = "cosmos_ray_embodiments.json"  # in a checkpoint: those that it was trained on


class Embodiment(Section):
    domain_id: NonNegativeInt  # which of the model's action projections it uses
    raw_action_dim: Annotated[int, Field(ge=1)] | None = None  # unset: as the data has it
    channels: tuple[str, ...] = ()


# The move from one pose to the next, in the first one's frame: a shift, and two columns of R.
_POSE = ("x", "y", "z", "r11", "r21", "r31", "r12", "r22", "r32")
ARM = (*_POSE, "gripper")
_TABLE: dict[str, tuple[int, int | tuple[str, ...] | None]] = {
    "no_action": (0, None),
    "av": (1, _POSE),
    "camera_pose": (2, _POSE),
    "hand_pose": (3, None),
    "pusht": (4, 2),
    "libero": (5, None),
    "umi": (6, ARM),
    "bridge_orig_lerobot": (7, ARM),
    "droid_lerobot robomind-franka": (8, ARM),
    "embodiment_b galbot": (9, 30),
    "robomind-franka-dual": (12, 20),
    "robomind-ur": (13, ARM),
    "agibotworld embodiment_c_gripper embodiment_c_gripper_ext": (15, 29),
    "agibot_gear_gripper agibot_gear_gripper_ext": (15, 29),
    "xdof_yam molmoact2_yam abc_yam": (16, 20),
    "robotwin": (17, 14),
    "fractal": (20, ARM),
    "drawanything": (21, 3),
    "behavior1k_lerobot": (22, 23),
    "maniparena": (23, 20),
}
PUBLISHED = {
    name: Embodiment(domain_id=domain, raw_action_dim=len(shape), channels=shape)
    if isinstance(shape, tuple)
    else Embodiment(domain_id=domain, raw_action_dim=shape)
    for names, (domain, shape) in _TABLE.items()
    for name in names.split()
}


def declared(document: Any, origin: str) -> dict[str, Embodiment]:
    try:
        named = TypeAdapter(dict[str, Embodiment]).validate_python(document)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{origin}: {'.'.join(map(str, problem['loc'])) or 'the file'}: {problem['msg']}. "
            'Write {"my_arm": {"domain_id": 24, "raw_action_dim": 12}}.'
        ) from None
    for name, body in named.items():
        if body.channels and len(body.channels) != body.raw_action_dim:
            raise UserError(f"{origin}: {name} must name as many channels as its raw_action_dim.")
    return {name.strip().lower(): body for name, body in named.items()}
