"""A client for OpenAI-style chat completions."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import requests
from pydantic import HttpUrl, ValidationError

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.protocols.batch import Messages, text_of

MAX_REPLY_BYTES = 2**22
CONNECT_TIMEOUT_S, LONGEST_PAUSE_S = 10.0, 60.0
NOT_OPENAI = ("top_k", "min_p", "repetition_penalty")
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)


class Unacceptable(UserError):
    """The endpoint will not take this request, though it may take others."""


class Purpose(NamedTuple):
    """What messages call an endpoint, and the variable that holds its token."""

    name: str
    token_variable: str


class Completion(NamedTuple):
    text: str
    cut_off: bool
    tokens: int | None  # if the endpoint counts them


def base_url(text: str, purpose: Purpose) -> str:
    """Raises UserError, because Pydantic's own error would quote a password."""
    try:
        url = HttpUrl(text if "://" in text else f"https://{text.strip()}")
    except ValidationError as error:
        raise UserError(f"The {purpose.name}'s URL: {error.errors()[0]['msg']}.") from None
    if url.username or url.password or url.query or url.fragment:
        raise UserError(
            f"The {purpose.name}'s URL may hold no password, ? or #, as it is shown and saved. "
            f"Put the token in {purpose.token_variable}."
        )
    complete = re.search(r"/v\d|/chat/completions", url.path or "")
    return str(url).rstrip("/") + ("" if complete else "/v1")


@dataclass
class Endpoint:
    """Several threads may use one."""

    purpose: Purpose
    url: str  # as `base_url` gives it
    named_model: str | None
    sampling: Mapping[str, Any]
    token: str = field(default="", repr=False)
    timeout_s: float = 600.0
    attempts: int = 4
    first_pause_s: float = 1.0

    def __post_init__(self) -> None:
        self.url = self.url.removesuffix("/chat/completions")
        self.sampling = {key: value for key, value in self.sampling.items() if value is not None}
        self.token = (self.token or os.environ.get(self.purpose.token_variable, "")).strip()
        if not re.fullmatch("[!-~]*", self.token):
            raise UserError(
                f"The {self.purpose.name}'s token holds more than visible ASCII. Copy it again."
            )

    def ask(self, messages: Messages) -> str:
        """A whole reply."""
        if (completion := self.complete(messages)).cut_off:
            raise RunError(
                f"{self.url} cut its reply off. Raise the {self.purpose.name}'s max tokens."
            )
        return completion.text

    def complete(self, messages: Messages, **fields: Any) -> Completion:
        body = {"model": self.model, "messages": list(map(_for_openai, messages)), **fields}
        sampling = self.sampling  # which another thread may replace meanwhile
        status, reply = self._call("chat/completions", {**body, **sampling})
        if status in (400, 422) and (plain := _plainer(sampling, reply)) != sampling:
            status, reply = self._call("chat/completions", body | plain)
            if status == 200 and self.sampling is sampling:
                left_out = ", ".join(key for key in sampling if key not in plain)
                logging.getLogger(__name__).warning("%s does not take %s", self.url, left_out)
                self.sampling = plain
        self._check(status, reply)
        try:
            whole = json.loads(reply)
            choice = whole["choices"][0]
            cut_off, message = choice.get("finish_reason") == "length", choice["message"]
            # A reply that is filtered, or cut off while the model thinks, has no content.
            withheld = cut_off or choice.get("finish_reason") == "content_filter"
            text = "" if withheld and not message.get("content") else text_of(message)
            return Completion(text, cut_off, (whole.get("usage") or {}).get("completion_tokens"))
        except _MISSHAPEN:
            raise RunError(f"{self.url} sent no completion, but {reply[:300]!r}.") from None

    @cached_property
    def model(self) -> str:
        if self.named_model:
            return self.named_model
        status, reply = self._call("models")
        self._check(status, reply)
        try:
            names = [str(model["id"]) for model in json.loads(reply)["data"]]
        except _MISSHAPEN:
            names = []
        if len(names) != 1:
            raise UserError(f"Name the {self.purpose.name}'s model: {self.url} lists {names[:20]}.")
        return names[0]

    def _check(self, status: int, reply: str) -> None:
        if status != 200:
            raise (Unacceptable if status in (400, 413, 422) else UserError)(
                f"{self.url} answered {status} {reply[:300]!r}. Check the URL, the model and "
                f"{self.purpose.token_variable}."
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
        raise RunError(f"{self.url} {cause}, on attempt {self.attempts}. Check the service.")

    def _send(self, route: str, body: dict[str, Any] | None) -> tuple[requests.Response, str]:
        deadline, reply = time.monotonic() + self.timeout_s, bytearray()
        with requests.request(
            "POST" if body else "GET",
            f"{self.url}/{route}",
            json=body,
            auth=self._sign if self.token else None,  # a plain header would lose to ~/.netrc
            timeout=(CONNECT_TIMEOUT_S, self.timeout_s),
            allow_redirects=False,
            stream=True,
        ) as response:
            for chunk in response.iter_content(2**10):
                reply += chunk
                if len(reply) > MAX_REPLY_BYTES:
                    raise RunError(f"{self.url} sent over {MAX_REPLY_BYTES} bytes.")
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
    if isinstance(turn["content"], str):
        return turn
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{part['data']}"}}
        if part["type"] == "image"
        else part
        for part in turn["content"]
    ]
    # Servers of text-only models may take nothing but a string.
    return turn | {"content": text_of(turn) if all("text" in p for p in parts) else parts}
