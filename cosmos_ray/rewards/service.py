"""The `http` reward: a service scores samples that are posted to it as JSON."""

import base64
import io
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
import requests
from PIL import Image
from pydantic import (
    AfterValidator,
    BaseModel,
    HttpUrl,
    NonNegativeInt,
    PositiveInt,
    StrictFloat,
    ValidationError,
)
from pydantic_core import to_json
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from cosmos_ray.budget import runs_within
from cosmos_ray.config.base import Section, Text
from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.rewards.scorer import Candidates, Reads, Score, Scorer, parse_args

MAX_REPLY_BYTES = 2**20
MAX_FRAME_BYTES = 2**25  # of one request, unless one item has more
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 8.0
CONNECT_TIMEOUT_S = 5.0
_BROKEN_CONNECTION = (requests.ConnectionError, requests.exceptions.ChunkedEncodingError)


def _holds_no_secret(url: HttpUrl) -> HttpUrl:
    if url.username or url.password:
        raise ValueError("a password here would be saved with the run. Use args.token_env")
    return url


Url = Annotated[HttpUrl, AfterValidator(_holds_no_secret)]
Shape = TypeVar("Shape", bound=BaseModel)


class ServiceArgs(Section):
    url: Url
    token_env: Text | None = None
    retries: NonNegativeInt = 3
    batch_size: PositiveInt = 32


class Reply(NamedTuple):
    status: int
    body: bytes


class _Scores(BaseModel):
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
    reads: Reads = "either"
    _args_type: type[ServiceArgs] = ServiceArgs

    def __init__(self, term: RewardTerm) -> None:
        self._where, self._args = f"rl.reward: {term.label}", parse_args(term, self._args_type)
        self.batch_size = self._args.batch_size
        self._token = self._read_token()

    def load(self, settings: RewardSettings) -> None:
        self._timeout_s, self._session = settings.timeout_s, _Session()
        if self._token:
            self._session.auth = self._sign  # a plain header would lose to ~/.netrc

    def score(self, groups: Sequence[Candidates]) -> list[Score]:
        deadline, scores = time.monotonic() + self._timeout_s, []
        url, headers = self._args.url, {"Content-Type": "application/json"}
        expected = 'It must reply {"scores": [...]}, with a number or null for each item.'
        items = (item for group in groups for item in _items(group))
        for batch in runs_within(MAX_FRAME_BYTES, items, _frame_bytes, self.batch_size):
            request = {"items": batch, "step": groups[0].step, "max_steps": groups[0].max_steps}
            body = to_json(request, bytes_mode="base64", inf_nan_mode="null", fallback=str)
            part = self._parse(
                url, self._send(url, body, headers, deadline), _Scores, expected
            ).scores
            if len(part) != len(batch):
                raise self._error(
                    url, f"sent {len(part)} scores for {len(batch)} items. {expected}"
                )
            scores += part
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

    def _send(self, url: HttpUrl, body: Any, headers: dict[str, str], deadline: float) -> Reply:
        back_off_s = FIRST_PAUSE_S
        for retries_left in reversed(range(self._args.retries + 1)):
            try:
                return self._post(url, body, headers)
            except _Unavailable as failure:
                cause, pause_s = failure.cause, max(back_off_s, failure.retry_after_s)
            if retries_left:
                if time.monotonic() + pause_s >= deadline:
                    raise self._error(
                        url,
                        f"{cause}, and waiting {pause_s:g} s to try again would pass "
                        f"reward.timeout_s={self._timeout_s:g}. Check the service, or raise that.",
                    )
                time.sleep(pause_s)
                back_off_s = min(2 * back_off_s, LONGEST_PAUSE_S)
        raise self._error(
            url,
            f"{cause}, after args.retries={self._args.retries}. Check the service, or raise that.",
        )

    def _post(self, url: HttpUrl, body: Any, headers: dict[str, str]) -> Reply:
        timeout = (
            CONNECT_TIMEOUT_S,
            None,
        )  # no limit on reading: reward.timeout_s ends this process
        try:
            post = self._session.post(str(url), body, headers=headers, timeout=timeout, stream=True)
            with post as response:
                reply = Reply(response.status_code, _read_limited(response))
        except _BROKEN_CONNECTION as error:
            raise _Unavailable(f"could not be reached ({error})") from None
        except requests.RequestException as error:
            raise self._error(url, f"failed ({error}). Check that URL and the service.") from None
        if reply.status == 429 or reply.status >= 500:
            cause = f"answered {reply.status} {self._excerpt(reply.body)}"
            raise _Unavailable(cause, _retry_after_s(response))
        return reply

    def _parse(self, url: HttpUrl, reply: Reply, shape: type[Shape], expected: str) -> Shape:
        if reply.status != 200:
            remedy = "Check that URL, args.token_env and the service's log."
            if 300 <= reply.status < 400:
                remedy = "Redirects are not followed: give the target's URL."
            raise self._error(url, f"answered {reply.status} {self._excerpt(reply.body)}. {remedy}")
        if len(reply.body) > MAX_REPLY_BYTES:
            raise self._error(url, f"sent over {MAX_REPLY_BYTES} bytes. {expected}")
        try:
            return shape.model_validate_json(reply.body)
        except ValidationError:
            raise self._error(url, f"sent {self._excerpt(reply.body)}. {expected}") from None

    def _excerpt(self, reply: bytes) -> str:
        return repr(self._redact(reply.decode(errors="replace"))[:200])

    def _error(self, url: HttpUrl, text: str) -> UserError:
        return UserError(self._redact(f"{self._where}: {url} {text}"))

    def _redact(self, text: str) -> str:
        """A service may quote the token back, also with JSON's escapes."""
        escapable = "".join(rf"\\?{re.escape(character)}" for character in self._token)
        return re.sub(escapable, "***", text) if self._token else text


def _items(group: Candidates) -> Iterator[dict[str, Any]]:
    example = group.example
    row = {"prompt": example.prompt, "reference": example.reference, "columns": example.columns}
    for text, ids in zip(group.texts, group.token_ids, strict=True):
        yield row | {"completion": text, "completion_ids": ids}
    for video in group.videos:
        yield row | {"frames": list(map(_as_png, video)), "fps": group.fps}


def _as_png(frame: np.ndarray) -> str:
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def _frame_bytes(item: dict[str, Any]) -> int:
    return sum(map(len, item.get("frames", ())))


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
