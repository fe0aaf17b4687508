"""The deployment that speaks HTTP. It keeps nothing, so any number of replicas can."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from cosmos_ray.config.validate import explain_value
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.desk.client import DeskClient
from cosmos_ray.serving.gate import Gate, error_response
from cosmos_ray.serving.link import links_of
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.routes import chat, generation, libero, openpi, page, reward, status
from cosmos_ray.serving.routes.reach import Backends
from cosmos_ray.serving.settings import AppSettings
from cosmos_ray.version import __version__


class Gateway:
    def __init__(
        self,
        settings: AppSettings,
        models: Sequence[Served],
        handles: Mapping[str, Any],
        digest: str | None,
    ) -> None:
        links, desk = links_of(models, handles, settings), DeskClient(handles["desk"])
        self._api = api_for(Backends(settings, models, links, desk, handles.get("page")), digest)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api


def api_for(backends: Backends, digest: str | None) -> FastAPI:
    # The pages that show the document would load scripts from other sites.
    api = FastAPI(title="cosmos_ray", version=__version__, docs_url=None, redoc_url=None)
    api.state.backends = backends
    for routes in (generation, chat, openpi, libero, reward, status, page):
        api.include_router(routes.router)
    api.add_middleware(Gate, digest=digest, limits=backends.settings.limits)
    api.add_exception_handler(RequestValidationError, _invalid)
    api.add_exception_handler(HTTPException, _unroutable)
    return api


async def _invalid(request: Request, error: Any) -> Response:
    problems = []
    for problem in error.errors()[:5]:
        key = ".".join(map(str, problem["loc"][1:])) or "the body"
        missing = problem["type"] == "missing"
        problems.append(f"{key}: required." if missing else explain_value(key, problem))
    return error_response(Refusal(422, " ".join(problems)), request.scope["path"])


async def _unroutable(request: Request, error: Any) -> Response:
    response = error_response(Refusal(error.status_code, error.detail), request.scope["path"])
    response.headers.update(error.headers or {})
    return response
