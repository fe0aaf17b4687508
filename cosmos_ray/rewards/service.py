"""The `http` reward: a service scores completions that are posted to it as JSON."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import requests
from pydantic import (
    BaseModel,
    HttpUrl,
    NonNegativeInt,
    PositiveInt,
    StrictFloat,
    ValidationError,
    field_validator,
)
from pydantic_core import to_json
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from cosmos_ray.config.base import Section, Text
from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.rewards.scorer import Candidates, Score, Scorer, parse_args

MAX_REPLY_BYTES = 2**20
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 8.0
CONNECT_TIMEOUT_S = 5.0
_BROKEN_CONNECTION = (requests.ConnectionError, requests.exceptions.ChunkedEncodingError)


class ServiceArgs(Section):
    url: HttpUrl
    token_env: Text | None = None
    retries: NonNegativeInt = 3
    batch_size: PositiveInt = 32

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: HttpUrl) -> HttpUrl:
        if url.username or url.password:
            raise ValueError("a password here would be saved with the run. Use args.token_env")
        return url


class _Reply(BaseModel):
    scores: list[StrictFloat | None]


@dataclass
class _Unavailable(Exception):
    """A failure that may pass."""

    cause: str
    retry_after_s: float = 0.0


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Never follow one. With `allow_redirects=False`, its body would still be read whole."""


class RewardService(Scorer):
    def __init__(self, term: RewardTerm) -> None:
        self._where, self._args = f"rl.reward: {term.label}", parse_args(term, ServiceArgs)
        self.batch_size = self._args.batch_size
        self._token = self._read_token()

    def load(self, settings: RewardSettings) -> None:
        self._timeout_s, self._session = settings.timeout_s, _Session()
        self._session.headers["Content-Type"] = "application/json"
        if self._token:
            self._session.auth = self._sign  # a plain header would lose to ~/.netrc

    def score(self, groups: Sequence[Candidates]) -> list[Score]:
        deadline, scores = time.monotonic() + self._timeout_s, []
        items = [item for group in groups for item in _items(group)]
        for at in range(0, len(items), self.batch_size):
            batch = items[at : at + self.batch_size]
            request = {"items": batch, "step": groups[0].step, "max_steps": groups[0].max_steps}
            body = to_json(request, bytes_mode="base64", inf_nan_mode="null", fallback=str)
            scores += self._parse(self._post_with_retries(body, deadline), len(batch))
        return scores

    def _read_token(self) -> str:
        if self._args.token_env is None:
            return ""
        token = os.environ.get(self._args.token_env, "").strip()
        if not re.fullmatch("[!-~]+", token):
            # Not even the name is shown: a user may have put the token in its place.
            cause = "holds more than visible ASCII" if token else "is not set"
            raise UserError(
                f"{self._where}: the environment variable that args.token_env names {cause}. "
                "Export the token in it, for the driver and on the reward actors' machines."
            )
        return token

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _post_with_retries(self, body: bytes, deadline: float) -> bytes:
        back_off_s = FIRST_PAUSE_S
        for retries_left in reversed(range(self._args.retries + 1)):
            try:
                return self._post(body)
            except _Unavailable as failure:
                cause, pause_s = failure.cause, max(back_off_s, failure.retry_after_s)
            if retries_left:
                if time.monotonic() + pause_s >= deadline:
                    raise self._error(
                        f"{cause}, and waiting {pause_s:g} s to try again would pass "
                        f"reward.timeout_s={self._timeout_s:g}. Check the service, or raise that."
                    )
                time.sleep(pause_s)
                back_off_s = min(2 * back_off_s, LONGEST_PAUSE_S)
        raise self._error(
            f"{cause}, after args.retries={self._args.retries}. Check the service, or raise that."
        )

    def _post(self, body: bytes) -> bytes:
        # No limit on reading: reward.timeout_s ends this process.
        url, timeout = str(self._args.url), (CONNECT_TIMEOUT_S, None)
        try:
            with self._session.post(url, body, timeout=timeout, stream=True) as response:
                reply = _read_limited(response)
        except _BROKEN_CONNECTION as error:
            raise _Unavailable(f"could not be reached ({error})") from None
        except requests.RequestException as error:
            raise self._error(f"failed ({error}). Check args.url and the service.") from None
        if (status := response.status_code) == 200:
            return reply
        cause = f"answered {status} {self._excerpt(reply)}"
        if status == 429 or status >= 500:
            raise _Unavailable(cause, _retry_after_s(response))
        if 300 <= status < 400:
            raise self._error(f"{cause}. Redirects are not followed: put the target in args.url.")
        raise self._error(f"{cause}. Check args.url, args.token_env and the service's log.")

    def _parse(self, reply: bytes, count: int) -> list[Score]:
        expected = 'It must reply {"scores": [...]}, with a number or null for each item.'
        if len(reply) > MAX_REPLY_BYTES:
            raise self._error(f"sent over {MAX_REPLY_BYTES} bytes. {expected}")
        try:
            scores = _Reply.model_validate_json(reply).scores
        except ValidationError:
            raise self._error(f"sent {self._excerpt(reply)}. {expected}") from None
        if len(scores) != count:
            raise self._error(f"sent {len(scores)} scores for {count} items. {expected}")
        return scores

    def _excerpt(self, reply: bytes) -> str:
        return repr(self._redact(reply.decode(errors="replace"))[:200])

    def _error(self, text: str) -> UserError:
        return UserError(self._redact(f"{self._where}: {self._args.url} {text}"))

    def _redact(self, text: str) -> str:
        """A service may quote the token back, also with JSON's escapes."""
        escapable = "".join(rf"\\?{re.escape(character)}" for character in self._token)
        return re.sub(escapable, "***", text) if self._token else text


def _items(group: Candidates) -> list[dict[str, Any]]:
    example = group.example
    row = {"prompt": example.prompt, "reference": example.reference, "columns": example.columns}
    return [
        row | {"completion": text, "completion_ids": ids}
        for text, ids in zip(group.texts, group.token_ids, strict=True)
    ]


def _read_limited(response: requests.Response) -> bytes:
    reply = bytearray()
    for chunk in response.iter_content(2**16):
        reply += chunk
        if len(reply) > MAX_REPLY_BYTES:
            break
    return bytes(reply)


def _retry_after_s(response: requests.Response) -> float:
    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0.0
