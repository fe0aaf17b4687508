"""The `data` section of a generator: prompts, captioned clips, or pairs of clips."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from cosmos_ray.config.base import Fraction, Text, listed
from cosmos_ray.config.controls import HINTS, Control
from cosmos_ray.config.data import DataSettings
from cosmos_ray.config.robot import RobotData
from cosmos_ray.config.sizes import Ratio, Side, Tier
from cosmos_ray.storage import locate
from cosmos_ray.storage.workdir import refuse_as_output


class SceneData(DataSettings):
    """Prompts, and the size of what is made of them."""

    clips: ClassVar[int] = 0  # that each row must have
    # Chats have these; as class variables they stop being keys.
    messages_column: ClassVar[str] = "messages"  # type: ignore[misc]
    chat_template: ClassVar[bool] = True  # type: ignore[misc]
    template_args: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    overlong: ClassVar[str] = "error"  # type: ignore[misc, assignment]

    resolution: Annotated[tuple[Tier, ...], listed(), Field(min_length=1)] = ("256",)
    aspect_ratio: Ratio | None = None
    width: Side | None = None
    height: Side | None = None
    num_frames: Annotated[int, Field(ge=1, le=4097)] | None = None
    fps: PositiveFloat | None = None
    max_caption_tokens: PositiveInt = 2048

    @field_validator("num_frames")
    @classmethod
    def _whole_latents(cls, frames: int | None) -> int | None:
        if frames and frames % 4 != 1:
            raise ValueError(f"must be 4k + 1, such as {frames + (1 - frames) % 4}")
        return frames

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if bool(self.width) != bool(self.height):
            raise ValueError("give both width and height, or neither")
        if self.width and self.aspect_ratio:
            raise ValueError("aspect_ratio has no effect beside width and height")
        if len(self.resolution) > 1 and (self.width or not self.clips):
            raise ValueError("several resolutions need clips to sort, and no width and height")
        for key in () if self.clips else ("image_column", "video_column", "media_root"):
            if not self.is_default(key):
                raise ValueError(f"{key} has no effect, since only prompts are read")
        return self


class ClipData(SceneData):
    """Captioned pictures and videos, or a robot's episodes."""

    clips: ClassVar[int] = 1
    response_column: ClassVar[str] = "answer"  # type: ignore[misc]

    # For rows with `t2w_windows`. Cosmos-Framework always has both at 61.
    max_duration_s: PositiveFloat | None = None
    min_window_frames: PositiveInt | None = None
    sound: bool = False
    controls: Annotated[tuple[Control, ...], listed("name")] = ()
    max_undecodable: Fraction = 0.05
    latent_cache: Text | None = None
    robot: RobotData | None = None

    @field_validator("latent_cache", check_fields=False)  # a subclass has no such key
    @classmethod
    def _from_any_folder(cls, folder: str | None) -> str | None:
        if folder:
            refuse_as_output(
                folder := str(locate(folder, "data.latent_cache")), "data.latent_cache"
            )
        return folder

    @field_validator("controls", check_fields=False)
    @classmethod
    def _in_the_models_order(cls, controls: tuple[Control, ...]) -> tuple[Control, ...]:
        if len({each.name for each in controls}) < len(controls):
            raise ValueError("name each control once. Its preset may be a list to draw from")
        if len(controls) == 1 and not controls[0].is_default("chance"):
            raise ValueError("chance has no effect on the only control. Set rl.control_dropout")
        return tuple(sorted(controls, key=lambda each: HINTS.index(each.name)))

    @model_validator(mode="after")
    def _episodes_have_their_own_keys(self) -> Self:
        used = {"path", "subset", "mixture", "shuffle", "workers", "robot"}
        used |= {"max_undecodable", "latent_cache"}
        for source in self.sources() if self.robot else ():
            for key in type(self).model_fields:
                if key not in used and not source.is_default(key):
                    own = f". Set data.robot.{key}" * (key in RobotData.model_fields)
                    raise ValueError(f"{key} has no effect on a robot's episodes{own}")
        return self

    @model_validator(mode="after")
    def _sound_needs_time(self) -> Self:
        if self.sound and self.num_frames == 1:
            raise ValueError("sound has no effect on pictures. Raise num_frames")
        if self.sound and self.controls:
            raise ValueError("transfer generates no sound. Leave out sound or controls")
        return self


class ClipPairData(ClipData):
    """Prompts with a better and a worse picture or video."""

    clips: ClassVar[int] = 2
    robot: ClassVar[None] = None  # type: ignore[misc]
    controls: ClassVar[tuple[()]] = ()  # type: ignore[misc]
    image_column: ClassVar[None] = None  # type: ignore[misc]
    video_column: ClassVar[None] = None  # type: ignore[misc]
    max_duration_s: ClassVar[None] = None  # type: ignore[misc]
    min_window_frames: ClassVar[None] = None  # type: ignore[misc]

    chosen_column: Text = "winner_video"
    rejected_column: Text = "loser_video"
    tar_path: Text | None = None  # for rows with offsets; by default, the file's name with .tar
