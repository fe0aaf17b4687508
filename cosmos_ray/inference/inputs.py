"""The files that a sample names: where they are, whether they changed, and local copies."""

import json
import os
import re
import shutil
import time
import uuid
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import requests
import urllib3

from cosmos_ray.data.json_files import read_document
from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place, as_stored, checksum, locate
from cosmos_ray.storage.s3 import S3Path
from cosmos_ray.storage.s3_client import PASSING_STATUSES

MAX_DOWNLOAD_BYTES = 2**32
CONNECT_TIMEOUT_S, READ_TIMEOUT_S, DEADLINE_S = 10.0, 60.0, 900.0  # the last is for all attempts
ATTEMPTS, FIRST_PAUSE_S, LONGEST_PAUSE_S = 4, 0.5, 30.0
MISSING = "missing"
_LARGEST = float(np.finfo(np.float32).max)


def located(text: str, folder: Place, origin: str) -> str:
    """The URL or absolute path that `text` means in a sample file that lies in `folder`."""
    if not text.strip() or "\0" in text:
        raise UserError(f"{origin}: {text!r} is not a path. Name a file, or leave the field out.")
    if "://" in text:
        return _checked_url(text.strip(), origin)

    def place(name: str) -> Place:
        name = as_stored(os.path.expanduser(name), str(folder))
        return locate(name if os.path.isabs(name) else str(folder / name), origin)

    written = place(text)
    if isinstance(written, Path) and os.path.exists(written):
        return str(written)
    if re.match(r"[A-Za-z]:[\\/]|\\\\", text):
        raise UserError(
            f"{origin}: {text} is on a Windows drive. Give its path from the sample file's folder."
        )
    return str(place(text.replace("\\", "/")))


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def suffix_of(source: str) -> str:
    return PurePosixPath(urlsplit(source).path if is_url(source) else source).suffix.lower()


def fetch(source: str, target: Path, origin: str) -> Path:
    """Copy a file from anywhere. `target` is never half written."""
    place = None if is_url(source) else locate(source, origin)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if place is None:
                _download(_checked_url(source, origin), draft, origin)
            elif not place.is_file():
                raise UserError(f"{origin}: there is no file {place}. Check the path.")
            elif isinstance(place, S3Path):
                place.download(draft)
            elif target.exists() and place.samefile(target):
                return target
            else:
                shutil.copyfile(place, draft)
            return draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"{origin}: cannot copy {place or _public(source)} to {target}: "
            f"{error.strerror or error}"
        ) from None


def identity(source: str) -> str:
    """Changes when the file does. What is behind an http(s) URL is taken not to change."""
    if is_url(source):
        return source
    place = locate(source)
    try:
        if isinstance(place, Path):
            return checksum(place) if place.is_file() else MISSING
        status = place.stat()
    except (FileNotFoundError, PermissionError):
        return MISSING
    return f"{status.st_size}:{status.version}" if status.is_file else MISSING


def read_actions(path: str, origin: str) -> np.ndarray:
    """float32 [T, D] from a JSON list of rows, which may be under "action" or "actions"."""
    rows, where = _document(path, origin), f"{origin}: {path}"
    if isinstance(rows, dict) and len(keys := rows.keys() & {"action", "actions"}) == 1:
        rows = rows[keys.pop()]
    if not isinstance(rows, list) or not rows:
        raise UserError(
            f"{where} must hold a list of one or more rows, such as [[0.1, 0.2], [0.3, 0.4]], "
            'by itself or under either "action" or "actions".'
        )
    for number, row in enumerate(rows, 1):
        at = f"{where}, row {number}"
        if not isinstance(row, list) or not row:
            raise UserError(
                f"{at}: {_shown(row)} is not a list of numbers. Give one for each step."
            )
        if len(row) != len(rows[0]):
            raise UserError(f"{at}: its length is {len(row)}, but that of row 1 is {len(rows[0])}.")
        for value in row:
            if type(value) not in (int, float) or not abs(value) <= _LARGEST:
                raise UserError(f"{at}: {_shown(value)} is not a finite number. Mend it there.")
    return np.array(rows, np.float32)


def _document(path: str, origin: str) -> Any:
    place = locate(path, origin)
    try:
        return read_document(place, None)
    except OSError as error:
        raise UserError(f"{origin}: cannot read {path}: {error.strerror or error}") from None
    except UserError as error:  # some of whose remedies are for training data
        message = re.sub(r"Shorten the row, .*", "Split the file.", str(error))
        raise UserError(f"{origin}: {message}") from None


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:40]


def _checked_url(url: str, origin: str) -> str:
    """No message repeats the URL, which may hold a secret."""
    scheme = url.partition("://")[0]
    if scheme.lower() == "s3":
        return str(locate(url, origin))
    if not is_url(url):
        raise UserError(f"{origin}: cannot read {scheme}:// URLs. Use a path, http(s):// or s3://.")
    try:
        parts = urlsplit(url)
        valid = parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError(f"{origin}: the URL's host or port is not valid. Mend it there.")
    if "@" in parts.netloc:
        raise UserError(
            f"{origin}: a password in a URL would be saved with the results. Put it in ~/.netrc."
        )
    return url


def _public(url: str) -> str:
    """A query may be a signature."""
    return re.split("[?#]", url)[0]


class _Failed(Exception):
    def __init__(self, cause: str, passing: bool = False, pause_s: float = 0.0) -> None:
        super().__init__(cause)
        self.passing, self.pause_s = passing, pause_s


def _download(url: str, draft: Path, origin: str) -> None:
    deadline = time.monotonic() + DEADLINE_S
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return _download_once(url, draft, deadline)
        except _Failed as failure:
            pause_s = min(max(FIRST_PAUSE_S * 2 ** (attempt - 1), failure.pause_s), LONGEST_PAUSE_S)
            if not failure.passing or attempt == ATTEMPTS or time.monotonic() + pause_s > deadline:
                raise UserError(
                    f"{origin}: cannot download {_public(url)}: {failure}. Check the URL, or "
                    "download the file and give its path."
                ) from None
        time.sleep(pause_s)


def _download_once(url: str, draft: Path, deadline: float) -> None:
    timeout = CONNECT_TIMEOUT_S, READ_TIMEOUT_S
    try:
        with requests.get(url, timeout=timeout, stream=True) as response, draft.open("wb") as file:
            if (status := response.status_code) != 200:
                asked = response.headers.get("Retry-After", "")
                pause_s = float(asked) if asked.isdecimal() else 0.0
                raise _Failed(f"the server answered {status}", status in PASSING_STATUSES, pause_s)
            declared = response.raw.length_remaining or 0
            # Unlike `iter_content`, this returns what has come, so a trickle meets the deadline.
            while chunk := response.raw.read1(2**20, decode_content=True):
                if max(declared, file.tell() + len(chunk)) > MAX_DOWNLOAD_BYTES:
                    raise _Failed(f"it is over {MAX_DOWNLOAD_BYTES} bytes")
                if time.monotonic() > deadline:
                    raise _Failed(f"it takes over {DEADLINE_S:g} s")
                file.write(chunk)
    except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
        lasting = (ValueError, requests.TooManyRedirects, requests.exceptions.SSLError)
        raise _Failed(_first_cause(error), not isinstance(error, lasting)) from None


def _first_cause(error: BaseException) -> str:
    """The errors wrapped around it are long, and quote the query."""
    while inner := error.__cause__ or (not error.__suppress_context__ and error.__context__):
        error = inner
    return _public(getattr(error, "strerror", None) or str(error)).rstrip(".")
