"""The files and URLs that a request may name, and their bytes."""

import asyncio
import os
from pathlib import Path

import aiohttp
from yarl import URL

from cosmos_ray.errors import UserError
from cosmos_ray.inference.inputs import is_url, located
from cosmos_ray.serving.desk.shelf import Shelf
from cosmos_ray.serving.limits import too_large
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.settings import AppSettings
from cosmos_ray.storage import Place, locate

MAX_REDIRECTS, DOWNLOAD_TIMEOUT_S = 5, 120.0
MAX_PARSED_BYTES, _PARSED = 2**20, ("defaults_file", "prompt_path", "negative_prompt_file")
_LONGEST_NAME, _LONGEST_PART = 4096, 255
_REDIRECTS = (301, 302, 303, 307, 308)


class Sources:
    def __init__(self, settings: AppSettings, shelf: Shelf) -> None:
        self._settings, self._shelf, self._limits = settings, shelf, settings.limits

    def find(self, text: str, folder: Place, key: str) -> str:
        """As `located`. A refusal does not tell whether the file exists."""
        if key.startswith("extra."):  # notes for `eval`, which no server reads
            return text
        if len(text) > _LONGEST_NAME or text.startswith("data:"):
            raise UserError(f"{key}: name a file or a URL. Send a file's content to /uploads.")
        try:
            os.fsencode(source := located(text, folder, key))
        except (OSError, ValueError):
            raise UserError(f"{key}: {text!r:.100} is not a path.") from None
        if is_url(source):
            self._allowed(source, key)
            return source
        if max(map(len, os.fsencode(source).split(b"/"))) > _LONGEST_PART:
            raise UserError(f"{key}: {text!r:.100} is too long for a file's name.")
        if not self._may_read(source):
            raise Refusal(
                403,
                f"{key}: this server may not read {text!r:.200}. Send the file to /uploads, or "
                "start the server with --allowed-folders.",
            )
        file = locate(source)
        if key in _PARSED and file.is_file() and file.stat().st_size > MAX_PARSED_BYTES:
            raise Refusal(413, f"{key}: it is over this server's limit of 1 MiB.")
        return source

    async def read(self, source: str, key: str) -> bytes:
        """`source` is what `find` returned."""
        if not is_url(source):
            return await asyncio.to_thread(self._read_file, locate(source), key)
        try:
            async with asyncio.timeout(DOWNLOAD_TIMEOUT_S):
                return await self._download(source, key)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            host = self._allowed(source, key).host  # the rest of a URL may be a secret
            raise UserError(
                f"{key}: cannot download from {host}: {type(error).__name__}."
            ) from None

    def _may_read(self, source: str) -> bool:
        if self._shelf.holds(source.removeprefix(f"{self._shelf.root}/")):
            return source.startswith(f"{self._shelf.root}/")
        folders = self._settings.allowed_folders
        if "://" in source:
            return any(source.startswith(f"{folder}/") for folder in folders)
        real = Path(os.path.realpath(source))
        return any(real.is_relative_to(os.path.realpath(f)) for f in folders if "://" not in f)

    def _read_file(self, place: Place, key: str) -> bytes:
        try:
            if place.is_file():
                if place.stat().st_size > self._limits.body_bytes:
                    raise too_large(self._limits, key)
                return place.read_bytes()
        except OSError as error:
            raise UserError(f"{key}: cannot read {place.name}: {error.strerror}.") from None
        name = str(place).removeprefix(f"{self._shelf.root}/")
        raise UserError(f"{key}: there is no file {name}.")

    def _allowed(self, text: str | URL, key: str) -> URL:
        """Parsed as the client that fetches it will. A host without a port has the usual ones."""
        try:
            url = URL(text)
            host, port = url.host_subcomponent or "", url.port
        except ValueError:
            raise UserError(f"{key}: the URL is not valid.") from None
        names = [f"{host}:{port}", *[host] * url.is_default_port()]
        for allowed in self._settings.allowed_hosts if url.scheme in ("http", "https") else ():
            if any(n.endswith(allowed[1:]) if allowed[0] == "*" else n == allowed for n in names):
                return url
        raise Refusal(
            403,
            f"{key}: this server may not fetch from {names[-1]!r:.100}. Send the file to /uploads, "
            "or start the server with --allowed-hosts.",
        )

    async def _download(self, source: str, key: str) -> bytes:
        url = self._allowed(source, key)
        async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS:
                        return await self._body(response, key)
                    url = self._allowed(url.join(URL(response.headers.get("Location", ""))), key)
        raise UserError(f"{key}: the URL redirects more than {MAX_REDIRECTS} times.")

    async def _body(self, response: aiohttp.ClientResponse, key: str) -> bytes:
        if response.status != 200:
            raise UserError(f"{key}: {response.url.host} answered {response.status}.")
        data = bytearray()
        async for chunk in response.content.iter_chunked(2**20):
            data += chunk
            if max(len(data), response.content_length or 0) > self._limits.body_bytes:
                raise too_large(self._limits, key)
        return bytes(data)
