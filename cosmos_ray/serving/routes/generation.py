"""Samples: Cosmos-Framework's `/generate` and `/outputs`, and jobs and uploads beyond them."""

import mimetypes
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Response, UploadFile
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import WithJsonSchema

from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.routes.reach import EVENT_HEADERS, VERSION_HEADER, Reach, as_event

_CHUNK_BYTES = 2**22
_SHOWN = re.compile(r"image/(png|jpeg|webp|gif)|video/.*|audio/.*|text/plain|application/json")

router = APIRouter(tags=["generation"])


def _nullable_fields() -> dict[str, Any]:
    schema = Sample.model_json_schema()

    def inlined(node: Any) -> Any:
        if isinstance(node, dict) and "$ref" in node:
            return inlined(schema["$defs"][node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {key: inlined(value) for key, value in node.items() if key != "default"}
        return list(map(inlined, node)) if isinstance(node, list) else node

    fields = inlined(schema["properties"])
    properties = {key: {"anyOf": [field, {"type": "null"}]} for key, field in fields.items()}
    example = {"prompt": "A robot arm stacks cups.", "model_mode": "text2image"}
    return {"type": "object", "properties": properties, "examples": [example]}


Fields = Annotated[dict[str, Any], WithJsonSchema(_nullable_fields()), Body()]


@router.post("/generate")
async def generate(sample: Fields, reach: Reach) -> Response:
    """Waits for the sample, and returns its `sample_outputs.json`."""
    job = await reach.desk.ask("generate", sample)
    if error := job["error"]:
        raise Refusal(error["status"], error["message"])
    if not job["result"]:
        raise Refusal(503, "The job was cancelled. Try again.")
    return JSONResponse(job["result"], headers={VERSION_HEADER: job["version"]})


@router.post("/jobs", status_code=202)
async def submit(sample: Fields, reach: Reach) -> Response:
    """Takes what `/generate` does, and returns the job's status at once."""
    job = await reach.desk.ask("submit", sample)
    return JSONResponse(job, 202, {"Location": f"jobs/{job['id']}"})


@router.get("/jobs/{id}")
async def status(id: str, reach: Reach) -> Response:
    return JSONResponse(await reach.desk.ask("status", id))


@router.get("/jobs/{id}/events")
async def follow(id: str, reach: Reach) -> Response:
    """The status at each change, as server-sent events, until the job ends."""
    await reach.desk.ask("status", id)

    async def events() -> AsyncIterator[str]:
        with suppress(Refusal):  # the desk restarts: a client that connects again learns the end
            async for status in reach.desk.follow(id):
                yield as_event(status)

    return StreamingResponse(events(), headers=EVENT_HEADERS, media_type="text/event-stream")


@router.delete("/jobs/{id}")
async def cancel(id: str, reach: Reach) -> Response:
    """A job that has ended stays as it is."""
    return JSONResponse(await reach.desk.ask("cancel", id))


@router.post("/uploads", status_code=201)
async def upload(file: UploadFile, reach: Reach) -> dict[str, str]:
    """Returns a `path` that requests may name, as in `vision_path`."""
    return {"path": await reach.desk.ask("upload", file.filename or "", await file.read())}


@router.get("/outputs/{name:path}")
async def download(name: str, reach: Reach, range: Annotated[str, Header()] = "") -> Response:
    asked = re.fullmatch(r"bytes=(\d{1,15})-(\d{0,15})|bytes=(-[1-9]\d{0,14})", range, re.ASCII)
    start = int(asked[1] or asked[3]) if asked else 0
    first, size = await reach.desk.ask("read", name, start, _CHUNK_BYTES)
    start = max(size + start, 0) if start < 0 else start
    end = min(int(asked[2]) + 1, size) if asked and asked[2] else size
    if asked and start >= end:
        return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})

    async def chunks() -> AsyncIterator[bytes]:
        at, chunk = start, first
        while chunk := chunk[: end - at]:
            yield chunk
            if (at := at + len(chunk)) < end:
                chunk, _ = await reach.desk.ask("read", name, at, _CHUNK_BYTES)

    # An upload may be a page with scripts, which must not run as this site.
    kind = mimetypes.guess_type(name)[0] or ""
    kind = kind if _SHOWN.fullmatch(kind) else "application/octet-stream"
    headers = {"Content-Length": str(end - start), "Accept-Ranges": "bytes"}
    headers |= {"X-Content-Type-Options": "nosniff"}
    headers |= {"Content-Range": f"bytes {start}-{end - 1}/{size}"} if asked else {}
    return StreamingResponse(chunks(), 206 if asked else 200, headers, kind)
