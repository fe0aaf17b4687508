"""Who upsamples, and by which instruction."""

from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from cosmos_ray.config.base import Section, Text
from cosmos_ray.inference.endpoint import Endpoint, Purpose, base_url
from cosmos_ray.protocols.batch import Messages

UPSAMPLER = Purpose("upsampler", "PROMPT_UPSAMPLER_API_TOKEN")


class UpsamplerSettings(Section):
    endpoint_url: Text | None = None  # unset: the checkpoint's reasoner does it
    model: Text | None = None  # unset: the only one that the endpoint serves
    template: Text | None = None

    @field_validator("endpoint_url")
    @classmethod
    def _as_base_url(cls, text: str | None) -> str | None:
        return text and base_url(text, UPSAMPLER)

    def endpoint(self, sampling: Mapping[str, Any], **options: Any) -> Endpoint:
        return Endpoint(UPSAMPLER, str(self.endpoint_url), self.model, sampling, **options)


def ask_endpoint(
    messages: Messages, settings: UpsamplerSettings, sampling: Mapping[str, Any]
) -> str:
    return settings.endpoint(sampling).ask(messages)
