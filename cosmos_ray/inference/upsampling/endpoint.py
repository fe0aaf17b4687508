"""A client for OpenAI-style chat completions."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import requests

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.inference.upsampling.settings import TOKEN_VARIABLE, UpsamplerSettings
from cosmos_ray.protocols.batch import Messages, text_of

MAX_REPLY_BYTES = 2**22
CONNECT_TIMEOUT_S, LONGEST_PAUSE_S = 10.0, 60.0
NOT_OPENAI = ("top_k", "min_p", "repetition_penalty")
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)


def ask_endpoint(
    messages: Messages, settings: UpsamplerSettings, sampling: Mapping[str, Any]
) -> str:
    return Endpoint(settings, sampling).ask(messages)


@dataclass
class Endpoint:
    settings: UpsamplerSettings
    sampling: Mapping[str, Any]
    token: str = field(default="", repr=False)
    timeout_s: float = 600.0
    attempts: int = 4
    first_pause_s: float = 1.0

    def __post_init__(self) -> None:
        self._url = str(self.settings.endpoint_url).removesuffix("/chat/completions")
        self.sampling = {key: value for key, value in self.sampling.items() if value is not None}
        self.token = (self.token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        if not re.fullmatch("[!-~]*", self.token):
            raise UserError("The upsampler's token holds more than visible ASCII. Copy it again.")

    def ask(self, messages: Messages) -> str:
        body = {"model": self._model, "messages": [_for_openai(turn) for turn in messages]}
        status, reply = self._call("chat/completions", {**body, **self.sampling})
        if status in (400, 422) and (plain := _plainer(self.sampling, reply)) != self.sampling:
            status, reply = self._call("chat/completions", body | plain)
            if status == 200:
                left_out = ", ".join(key for key in self.sampling if key not in plain)
                logging.getLogger(__name__).warning("%s does not take %s", self._url, left_out)
                self.sampling = plain
        self._check(status, reply)
        try:
            choice = json.loads(reply)["choices"][0]
            if choice.get("finish_reason") == "length":
                raise RunError(f"{self._url} cut its reply off. Raise the upsampler's max tokens.")
            return text_of(choice["message"])
        except _MISSHAPEN:
            raise RunError(f"{self._url} sent no completion, but {reply[:300]!r}.") from None

    @cached_property
    def _model(self) -> str:
        if self.settings.model:
            return self.settings.model
        status, reply = self._call("models")
        self._check(status, reply)
        try:
            names = [str(model["id"]) for model in json.loads(reply)["data"]]
        except _MISSHAPEN:
            names = []
        if len(names) != 1:
            raise UserError(f"Name the upsampler's model: {self._url} lists {names[:20]}.")
        return names[0]

    def _check(self, status: int, reply: str) -> None:
        if status != 200:
            raise UserError(
                f"{self._url} answered {status} {reply[:300]!r}. Check the URL, the model and "
                f"{TOKEN_VARIABLE}."
            )

    def _call(self, route: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
        """Waits out the failures that may pass."""
        pause_s = 0.0
        for attempt in range(self.attempts):
            time.sleep(min(pause_s, LONGEST_PAUSE_S))
            pause_s = self.first_pause_s * 2**attempt
            try:
                response, reply = self._send(route, body)
            except requests.RequestException as error:
                cause = f"failed ({error})"
                continue
            if (status := response.status_code) != 429 and status < 500:
                return status, reply
            cause = f"answered {status} {reply[:300]!r}"
            if (asked := response.headers.get("Retry-After", "")).isdecimal():
                pause_s = max(pause_s, float(asked))
        raise RunError(f"{self._url} {cause}, on attempt {self.attempts}. Check the service.")

    def _send(self, route: str, body: dict[str, Any] | None) -> tuple[requests.Response, str]:
        deadline, reply = time.monotonic() + self.timeout_s, bytearray()
        with requests.request(
            "POST" if body else "GET",
            f"{self._url}/{route}",
            json=body,
            auth=self._sign if self.token else None,  # a plain header would lose to ~/.netrc
            timeout=(CONNECT_TIMEOUT_S, self.timeout_s),
            allow_redirects=False,
            stream=True,
        ) as response:
            for chunk in response.iter_content(2**10):
                reply += chunk
                if len(reply) > MAX_REPLY_BYTES:
                    raise RunError(f"{self._url} sent over {MAX_REPLY_BYTES} bytes.")
                if time.monotonic() > deadline:  # gateways send spaces while they wait
                    raise requests.Timeout(f"timed out after {self.timeout_s:g} s")
        text = reply.decode(errors="replace")
        # A token such as EMPTY is also a word, which a caption must keep.
        if self.token and (response.status_code != 200 or len(self.token) >= 16):
            text = re.sub("".join(rf"\\?{re.escape(c)}" for c in self.token), "***", text)
        return response, text

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self.token}"
        return request


def _plainer(sampling: Mapping[str, Any], complaint: str) -> dict[str, Any]:
    plain = {key: value for key, value in sampling.items() if key not in NOT_OPENAI}
    if "max_completion_tokens" in complaint and "max_tokens" in plain:
        plain["max_completion_tokens"] = plain.pop("max_tokens")
    return plain


def _for_openai(turn: dict[str, Any]) -> dict[str, Any]:
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{part['data']}"}}
        if part["type"] == "image"
        else part
        for part in turn["content"]
    ]
    # Servers of text-only models may take nothing but a string.
    return turn | {"content": text_of(turn) if all("text" in p for p in parts) else parts}
