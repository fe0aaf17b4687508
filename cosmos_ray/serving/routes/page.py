"""Passes `/ui` on to the one replica that holds the web page's sessions."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse

from cosmos_ray.serving.desk.client import reachable
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.routes.reach import Reach

_PASSED = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string")

router = APIRouter(include_in_schema=False)


@router.get("/ui")
async def with_slash() -> Response:
    return RedirectResponse("ui/")


@router.api_route("/ui/{rest:path}", methods=["GET", "POST"])
async def forward(request: Request, reach: Reach) -> Response:
    if reach.page is None:
        raise Refusal(404, "The web page is off. It needs the extra `ui`, and no --no-ui.")
    scope = {key: request.scope[key] for key in (*_PASSED, "client", "server")}
    scope["headers"] = [pair for pair in request.headers.raw if pair[0] != b"authorization"]
    stream = reach.page.options(stream=True).answer.remote(scope, await request.body())
    with reachable():
        status, headers = await anext(stream)

    async def body() -> AsyncIterator[bytes]:
        try:
            async for chunk in stream:
                yield chunk
        finally:
            stream.cancel()

    response = StreamingResponse(body(), status)
    response.raw_headers = headers
    return response
