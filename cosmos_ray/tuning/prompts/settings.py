"""What `tune-prompt` searches, where, and for how long. Each field is a flag."""

import re
from typing import Any, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from cosmos_ray.config.base import Section, Text
from cosmos_ray.config.conventions import Seed
from cosmos_ray.config.data import DataSettings
from cosmos_ray.config.sampling import RewardTerms
from cosmos_ray.config.yaml_text import documents_in
from cosmos_ray.errors import UserError
from cosmos_ray.inference.endpoint import Endpoint, Purpose, base_url
from cosmos_ray.inference.settings import flag

TASK = Purpose("task", "TUNE_PROMPT_API_TOKEN")
REFLECTION = Purpose("reflection", "TUNE_PROMPT_REFLECTION_API_TOKEN")
SPLITS = ("train", "validation", "test")
DATA_KEYS = (
    *("subset", "encoding", "media_root", "reader", "transform"),
    *(key for key in DataSettings.model_fields if key.endswith("_column")),
)


class PromptSettings(Section):
    output_dir: Text
    train: Text
    validation: Text
    test: Text
    endpoint_url: Text
    model: Text | None = flag(None, "default: the only one that the endpoint lists")
    system_prompt: str | None = flag(None, "to start from; default: the rows' own, or none")
    system_prompt_file: Text | None = flag(None, "or a file that holds it")
    reward: RewardTerms = flag((), "built in, FILE.py:NAME or {function: ...}; default: the label")
    reward_timeout_s: PositiveFloat = flag(30, "default 30")
    max_calls: PositiveInt = flag(1000, "of the search, before the test rows; default 1000")
    minibatch_size: PositiveInt = flag(3, "training rows in a round; default 3")
    max_samples: PositiveInt | None = flag(None, "only the first so many rows of each split")
    seed: Seed = flag(0, "of the search and of sampling")
    max_tokens: PositiveInt = flag(1024, "of a reply; default 1024")
    temperature: NonNegativeFloat = flag(0.0, "default 0")
    request_args: dict[str, Any] = flag({}, "further fields of a request; null leaves one out")
    max_frames: tuple[PositiveInt, ...] = flag((), "send a video as frames; several are compared")
    max_pixels: tuple[PositiveInt, ...] = flag((), "of an image or frame; several are compared")
    reflection_endpoint_url: Text | None = flag(None, "default: --endpoint-url")
    reflection_model: Text | None = flag(None, "writes the prompts; default: --model")
    reflection_max_tokens: PositiveInt = flag(4096, "default 4096")
    reflection_request_args: dict[str, Any] = flag({}, "as --request-args")
    reflection_template: Text | None = flag(None, "a file with <curr_param> and <side_info>")
    reflection_images: bool = flag(False, "show it the rows' images and frames too")
    concurrency: PositiveInt = flag(8, "requests at once; default 8")
    timeout_s: PositiveFloat = flag(300, "for one attempt; default 300")
    max_retries: PositiveInt = flag(4, "attempts at a request; default 4")
    data: DataSettings

    @field_validator("endpoint_url", "reflection_endpoint_url")
    @classmethod
    def _as_base_url(cls, text: str | None, info: Any) -> str | None:
        return text and base_url(text, TASK if info.field_name == "endpoint_url" else REFLECTION)

    @field_validator("reward", mode="before")
    @classmethod
    def _as_in_a_recipe(cls, words: list[str]) -> list[Any]:
        try:
            return [documents_in(w)[0] if w.lstrip().startswith("{") else w for w in words]
        except ValueError:
            raise ValueError("write a term as {function: NAME, weight: 1, args: {...}}") from None

    @field_validator("request_args", "reflection_request_args")
    @classmethod
    def _leaves_the_rest(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if taken := fields.keys() & {"model", "messages", "stream"}:
            raise ValueError(f"the command sets {min(taken)} itself. Remove it")
        return fields

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.system_prompt is not None and self.system_prompt_file:
            raise UserError("Give --system-prompt or --system-prompt-file, not both.")
        return self

    def endpoints(self) -> tuple[Endpoint, Endpoint]:
        """The task's and the reflection's. A token goes only to the URL that it was set for."""
        patience: dict[str, Any] = {"timeout_s": self.timeout_s, "attempts": self.max_retries}
        sampling = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        task = Endpoint(
            TASK, self.endpoint_url, self.model, sampling | self.request_args, **patience
        )
        url = self.reflection_endpoint_url or self.endpoint_url
        same = url == self.endpoint_url
        purpose = REFLECTION._replace(token_variable=TASK.token_variable) if same else REFLECTION
        model = self.reflection_model or (self.model if same else None)
        sampling = {"max_tokens": self.reflection_max_tokens} | self.reflection_request_args
        return task, Endpoint(purpose, url, model, sampling, **patience)


def in_flags(message: str) -> str:
    """The readers' and the rewards' messages name a recipe's keys."""
    message = message.replace(" or reward.max_timeouts", "").replace("rl.reward:", "--reward:")
    keys = rf"(?<![\w/.-])(?:data\.({'|'.join(DATA_KEYS)})|(reward\.timeout_s))\b"
    return re.sub(keys, lambda key: "--" + re.sub("[._]", "-", key[1] or key[2]), message)
