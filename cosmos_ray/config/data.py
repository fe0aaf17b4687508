"""The `data` section: where the rows are, and how to read them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from cosmos_ray.config.base import ImportPath, Section, Text

MAX_SOURCES = 256

Supervise = Literal["all_assistant", "last_assistant"]


class DataSource(Section):
    path: Text | None = None
    subset: Text | None = None
    split: Text | None = None


class MixedSource(DataSource):
    """One entry of `data.mixture`. How to read it comes from `data`, unless it is set here."""

    path: Text
    weight: PositiveFloat = 1.0
    encoding: Text | None = None
    prompt_column: Text | None = None
    response_column: Text | None = None
    messages_column: Text | None = None
    chosen_column: Text | None = None
    rejected_column: Text | None = None
    image_column: Text | None = None
    video_column: Text | None = None
    media_root: Text | None = None
    supervise: Supervise | None = None
    reader: ImportPath | None = None
    transform: ImportPath | None = None

    def overrides(self) -> dict[str, Any]:
        own = self.model_dump(exclude={"weight"}, exclude_none=True)
        return {"subset": None, "split": None, "mixture": []} | own


class DataSettings(DataSource):
    """Prompts to sample from."""

    replies: ClassVar[int] = 0  # that each row must have

    path: Text | None = Field(...)  # required, unless there is a mixture
    mixture: Annotated[list[MixedSource], Field(max_length=MAX_SOURCES)] = []
    encoding: Text = "utf-8"
    prompt_column: Text = "prompt"
    response_column: Text = "answer"
    messages_column: Text = "messages"
    image_column: Text | None = "image"
    video_column: Text | None = "video"
    media_root: Text | None = None
    reader: ImportPath | None = None
    transform: ImportPath | None = None
    system_prompt: str | None = None
    chat_template: bool = True
    template_args: dict[str, Any] = {}
    overlong: Literal["error", "skip"] = "error"
    shuffle: bool = True
    workers: NonNegativeInt = 1

    def has(self, key: str) -> bool:
        """Whether it is set, here or for a source of the mixture."""
        return any(getattr(source, key, None) for source in (self, *self.sources()))

    def sources(self) -> list[Self]:
        """The settings of each source, as if it were the only one."""
        return [self.model_copy(update=entry.overrides()) for entry in self.mixture] or [self]

    def source_keys(self) -> list[str]:
        """What messages call each source."""
        return [f"data.mixture.{at}" for at in range(len(self.mixture))] or ["data"]

    @model_validator(mode="before")
    @classmethod
    def _mixture_needs_no_path(cls, values: Any) -> Any:
        mixed = isinstance(values, dict) and values.get("mixture")
        return {"path": None} | values if mixed else values

    @field_validator("mixture", mode="before")
    @classmethod
    def _null_is_no_mixture(cls, value: Any) -> Any:
        return [] if value is None else value

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if self.path is None and not self.mixture:
            raise ValueError("set data.path or data.mixture")
        for entry in self.mixture:
            if foreign := entry.overrides().keys() - type(self).model_fields.keys():
                raise ValueError(f"the mixture sets {min(foreign)}, which this algorithm lacks")
        return self


class ReplyData(DataSettings):
    """Prompts with the reply to learn."""

    replies: ClassVar[int] = 1

    response_column: Text = "completion"
    supervise: Supervise = "all_assistant"
    max_length: PositiveInt = 4096
    overlong: Literal["error", "skip", "truncate"] = "error"  # type: ignore[assignment]


class PairData(ReplyData):
    """Prompts with a chosen and a rejected reply."""

    replies: ClassVar[int] = 2
    # A pair has no use for these; as class variables they stop being keys.
    response_column: ClassVar[str] = "completion"  # type: ignore[misc]
    supervise: ClassVar[Supervise] = "all_assistant"  # type: ignore[misc]

    chosen_column: Text = "chosen"
    rejected_column: Text = "rejected"
