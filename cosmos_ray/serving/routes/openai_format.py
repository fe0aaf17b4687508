"""OpenAI's request for a chat completion, as far as it can be honoured."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, model_validator

from cosmos_ray.config.base import listed
from cosmos_ray.inference.samples.schema import NewTokens, Presence, Repetition, Temperature, TopK

# Whatever is not one of these values would be ignored, so it is refused.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class Lenient(BaseModel):
    """Other keys are ignored, and a null is as good as no key."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        is_object = isinstance(values, dict)
        return {k: v for k, v in values.items() if v is not None} if is_object else values


class Address(Lenient):
    url: str


Url = Annotated[Address, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v)]


class TextPart(Lenient):
    type: Literal["text"]
    text: str


class ImagePart(Lenient):
    type: Literal["image_url"]
    image_url: Url


class VideoPart(Lenient):
    type: Literal["video_url"]
    video_url: Url


Part = Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Turn(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])
    ] = []


class StreamOptions(Lenient):
    include_usage: bool = False


class ChatRequest(Lenient):
    model: str = ""
    messages: list[Turn] = Field(min_length=1)
    max_tokens: NewTokens | None = None
    max_completion_tokens: NewTokens | None = None
    temperature: Temperature = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: TopK = 0
    presence_penalty: Presence = 0.0
    repetition_penalty: Repetition = 1.0
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=256)], ...], listed()] = (
        Field((), max_length=16)
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    video_fps: Annotated[float, Field(gt=0, le=1000)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, values: Any) -> Any:
        for key, harmless in _UNSUPPORTED.items() if isinstance(values, dict) else ():
            if values.get(key) not in (None, *harmless):
                raise ValueError(f"{key} is not supported")
        return values
