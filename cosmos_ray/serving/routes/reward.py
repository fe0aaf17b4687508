"""The service that training's `http` reward calls."""

from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from cosmos_ray.protocols.batch import Example
from cosmos_ray.serving.limits import require_within
from cosmos_ray.serving.messages import Score
from cosmos_ray.serving.routes.openai_format import Lenient
from cosmos_ray.serving.routes.reach import VERSION_HEADER, Reach

router = APIRouter(tags=["reward"])


class Message(Lenient, extra="allow"):
    role: str
    content: str | list[dict[str, Any]] = ""


class Item(Lenient):
    prompt: str | Annotated[list[Message], Field(min_length=1)] = ""
    completion: str
    completion_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = []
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
    completions = []
    for number, item in enumerate(body.items):
        prompt = item.model_dump(include={"prompt"})["prompt"]
        example = Example(prompt, item.columns, item.reference, f"items.{number}")
        completions.append((example, item.completion, item.completion_ids))
    with link.place():
        done = await link.call(Score(tuple(completions), body.step, body.max_steps))
    return JSONResponse({"scores": done.value}, headers={VERSION_HEADER: done.version})
