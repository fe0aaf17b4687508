"""The service that training's `http` reward calls."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import Field, PositiveFloat

from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Example
from cosmos_ray.serving.limits import check_media, require_decodable, require_within
from cosmos_ray.serving.messages import Score
from cosmos_ray.serving.routes.openai_format import Lenient
from cosmos_ray.serving.routes.reach import VERSION_HEADER, Reach, decoded
from cosmos_ray.serving.settings import Limits

router = APIRouter(tags=["reward"])


class Message(Lenient, extra="allow"):
    role: str
    content: str | list[dict[str, Any]] = ""


class Item(Lenient):
    prompt: str | Annotated[list[Message], Field(min_length=1)] = ""
    completion: str | None = None
    completion_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = []
    frames: list[str] = []
    fps: PositiveFloat = 24.0
    reference: Any = None
    columns: dict[str, Any] = {}


class Items(Lenient):
    items: list[Item]
    step: int = 0
    max_steps: int = 0


@router.post("/reward")
async def score(body: Items, reach: Reach) -> Response:
    """By the first model that has a reward."""
    return await score_by("", body, reach)


@router.post("/rewards/{name}")
async def score_by(name: str, body: Items, reach: Reach) -> Response:
    _, link = reach.of("reward", name)
    require_within(reach.settings.limits, "items", "items", len(body.items))
    request = await asyncio.to_thread(checked, body, reach.settings.limits)
    with link.place():
        done = await link.call(request)
    return JSONResponse({"scores": done.value}, headers={VERSION_HEADER: done.version})


def checked(body: Items, limits: Limits) -> Score:
    """Frames are measured here, and decoded in the replica."""
    require_within(limits, "input_frames", "frames", sum(len(item.frames) for item in body.items))
    samples, pixels = list[Any](), 0
    for number, item in enumerate(body.items):
        prompt, key = item.model_dump(include={"prompt"})["prompt"], f"items.{number}"
        example = Example(prompt, item.columns, item.reference, key)
        if (item.completion is None) != bool(item.frames):
            raise UserError(f"{key}: give either completion or frames.")
        if item.frames:
            files = [decoded(frame, f"{key}.frames") for frame in item.frames]
            pixels += sum(check_media(data, f"{key}.frames", limits)[0] for data in files)
            require_decodable(pixels, "items", limits)
            samples.append((example, files, item.fps))
        else:
            samples.append((example, item.completion, item.completion_ids))
    return Score(tuple(samples), body.step, body.max_steps)
