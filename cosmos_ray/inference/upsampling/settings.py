"""Who upsamples, and by which instruction."""

import re

from pydantic import HttpUrl, ValidationError, field_validator

from cosmos_ray.config.base import Section, Text
from cosmos_ray.errors import UserError

TOKEN_VARIABLE = "PROMPT_UPSAMPLER_API_TOKEN"


class UpsamplerSettings(Section):
    endpoint_url: Text | None = None  # unset: the checkpoint's reasoner does it
    model: Text | None = None  # unset: the only one that the endpoint serves
    template: Text | None = None

    @field_validator("endpoint_url")
    @classmethod
    def _as_base_url(cls, text: str | None) -> str | None:
        """Raises UserError, because Pydantic's own error would quote a password."""
        if text is None:
            return None
        try:
            url = HttpUrl(text if "://" in text else f"https://{text.strip()}")
        except ValidationError as error:
            raise UserError(f"The upsampler's URL: {error.errors()[0]['msg']}.") from None
        if url.username or url.password or url.query or url.fragment:
            raise UserError(
                "The upsampler's URL may hold no password, ? or #, as it is shown and saved. "
                f"Put the token in {TOKEN_VARIABLE}."
            )
        complete = re.search(r"/v\d|/chat/completions", url.path or "")
        return str(url).rstrip("/") + ("" if complete else "/v1")
