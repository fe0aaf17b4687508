"""A recipe's conventions, and `data.robot`: how a LeRobot data set's features meet them."""

from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, create_model, model_validator

from cosmos_ray.config.base import Section, one_of
from cosmos_ray.config.conventions import PRESETS, Conventions, Keys
from cosmos_ray.errors import did_you_mean

# These only tell `serve` and `generate` what to start from, and may change when a run resumes.
OF_SAMPLING = {"num_steps", "guidance", "guidance_interval", "shift", "deterministic_seed"}
OF_SAMPLING |= {"action_steps"}
OF_THE_CLIENT = {"camera_keys", "image_key", "state_keys"}
_OF_THE_SERVER = {"seed", "decode_video", "http_400_on_error"}

_OPTIONAL: dict[str, Any] = {
    name: (field.rebuild_annotation() | None, None)
    for name, field in Conventions.model_fields.items()
    if name not in _OF_THE_SERVER
}
_Overrides: Any = create_model("_Overrides", __base__=Section, **_OPTIONAL)


class PolicyOverrides(_Overrides):
    """It has the conventions as keys. Planning fills in all that is unset."""

    preset: Annotated[str, one_of(*PRESETS)] | None = None

    def given(self) -> dict[str, Any]:
        """The conventions that are set."""
        return self.model_dump(include={*_OPTIONAL}, exclude_none=True)

    def conventions(self) -> Conventions:
        """Once the plan has settled them."""
        return Conventions(**self.given())

    @model_validator(mode="before")
    @classmethod
    def _known(cls, values: Any) -> Any:
        for key in values.keys() - cls.model_fields.keys() if isinstance(values, dict) else ():
            hint = did_you_mean(str(key), cls.model_fields)
            raise ValueError(f"it has no key {key}.{hint}".rstrip(".?"))
        return values


class RobotData(PolicyOverrides):
    domain_id: NonNegativeInt | None = None
    # The data set's features, each joined in this order.
    cameras: Keys | None = None
    actions: Keys = ()
    state: Keys | None = None  # empty is no state
    stored_gripper: Literal["auto", "command", "model"] = "auto"
    keep_statistics: bool = True  # of the starting checkpoint
