"""The connection to S3, which waits out an outage and explains what it cannot do."""

import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.processes import environment

PATIENCE = "COSMOS_RAY_STORAGE_TIMEOUT_S"  # a variable, so that actors and their children have it
LEAST_PATIENCE_S, LONGEST_PAUSE_S = 3.0, 3.0
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_unproven = threading.Event()


@contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Wait out outages, once S3 has answered. Until then, the endpoint may be wrong."""
    _unproven.set()
    try:
        with environment({PATIENCE: str(seconds)}):
            yield
    finally:
        _unproven.clear()


class _Outage:
    """Botocore asks after every attempt whether, and when, to try again."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._told = False

    def __call__(
        self, response: Any, caught_exception: Exception | None, attempts: int, **context: Any
    ) -> float | None:
        if response and response[0].status_code not in PASSING_STATUSES:
            self._since, self._told = None, False
            _unproven.clear()
            return None
        # Once S3 as a whole has been waited for in vain, later requests do not wait again.
        now = time.monotonic()
        self._since = self._since or now
        first = context["request_dict"]["context"].setdefault("first_failure", self._since)
        cause = str(caught_exception or f"status {response[0].status_code}").partition("?")[0]
        limit = 0.0 if _unproven.is_set() else float(os.environ.get(PATIENCE, 0))
        if now - first > max(limit, LEAST_PATIENCE_S) and attempts > 2:
            raise OSError(
                f"S3 has not answered for {now - first:.0f} s ({cause}). Check AWS_ENDPOINT_URL "
                "and the network. A run waits for cluster.storage_timeout_s."
            )
        if now - first > LEAST_PATIENCE_S and not self._told and limit > LEAST_PATIENCE_S:
            self._told = True
            print(f"warning: S3 does not answer; waiting up to {limit:g} s", file=sys.stderr)
        return min(0.1 * 2 ** min(attempts, 8), LONGEST_PAUSE_S)


@functools.cache
def _connect(_settings: tuple[Any, ...]) -> Any:
    import s3fs
    from aiobotocore.session import AioSession

    session = AioSession()
    session.get_component("event_emitter").register_first("needs-retry.s3", _Outage())
    return s3fs.S3FileSystem(
        session=session,
        skip_instance_cache=True,
        use_listings_cache=False,  # other processes write too
        fixed_upload_size=True,  # which some endpoints insist on
        config_kwargs={"retries": {"mode": "standard", "total_max_attempts": 1}},
    )


@contextmanager
def client(url: str) -> Iterator[Any]:
    """The file system, set up by the usual AWS variables and files, for work on `url`."""
    from botocore.exceptions import BotoCoreError

    try:
        yield _connect(tuple(sorted(v for v in os.environ.items() if v[0].startswith("AWS_"))))
    except (BotoCoreError, PermissionError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".:")
        raise UserError(
            f"{url}: {reason}. Check the name, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
            "AWS_ENDPOINT_URL on every node."
        ) from None
    except FileNotFoundError as error:
        if "NoSuchBucket" in str(error.__cause__):
            raise UserError(f"{url}: there is no such bucket. Create it first.") from None
        raise FileNotFoundError(error.errno or 2, "No such file", url) from None
