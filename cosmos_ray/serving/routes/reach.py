"""What the routes share."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends
from starlette.requests import HTTPConnection

from cosmos_ray.errors import UserError
from cosmos_ray.serving.catalog import Served, named
from cosmos_ray.serving.desk.client import DeskClient
from cosmos_ray.serving.link import Link
from cosmos_ray.serving.settings import AppSettings, Endpoint

EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
VERSION_HEADER = "X-Model-Version"


@dataclass(frozen=True)
class Backends:
    settings: AppSettings
    models: Sequence[Served]
    links: Mapping[str, Mapping[str, Link]]
    desk: DeskClient
    page: Any = None  # the web page's handle

    def of(self, endpoint: Endpoint, name: str | None) -> tuple[Served, Link]:
        model = named(self.models, [endpoint], name)
        return model, self.links[model.name][endpoint]


async def _backends(connection: HTTPConnection) -> Backends:
    return connection.app.state.backends


Reach = Annotated[Backends, Depends(_backends)]


def as_event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


def decoded(text: str, key: str) -> bytes:
    """Of base64, bare or in a `data:` URL."""
    try:
        return base64.b64decode(text.rpartition(",")[2] + "==")
    except ValueError:
        raise UserError(f"{key}: it is not valid base64.") from None
