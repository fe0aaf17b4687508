"""Cosmos-Framework's HTTP protocol for LIBERO. Its client turns the actions into commands."""

import asyncio
import base64
import io
import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Body, Response
from fastapi.responses import JSONResponse
from PIL import Image

from cosmos_ray.errors import UserError
from cosmos_ray.media import read_image
from cosmos_ray.serving.limits import OverLimit, check_media, require_decodable, require_within
from cosmos_ray.serving.messages import Act, Refusal
from cosmos_ray.serving.routes.reach import VERSION_HEADER, Backends, Reach, decoded
from cosmos_ray.serving.settings import Limits

_EXAMPLE = {"image": "BASE64", "prompt": "Open the drawer.", "domain_name": "libero"}
_turns = itertools.count(step=2**16)

router = APIRouter(tags=["policy"])


@router.post("/predict")
@router.post("/", include_in_schema=False)
async def predict(body: Annotated[dict, Body(examples=[_EXAMPLE])], reach: Reach) -> Response:
    """With `"video": false`, no video is decoded, which is quicker."""
    return await _answer(body, [{"video": True} | body], reach, batch=False)


@router.post("/predict_batch")
async def predict_batch(
    body: Annotated[dict, Body(examples=[{"items": [_EXAMPLE]}])], reach: Reach
) -> Response:
    return await _answer(body, body.get("items"), reach, batch=True)


async def _answer(body: dict[str, Any], items: Any, reach: Backends, batch: bool) -> Response:
    served, link = reach.of("policy", body.get("model"))
    turn = next(_turns)
    with link.place():
        try:
            sent = await asyncio.to_thread(_read, items, batch, reach.settings.limits)
            done = await link.call(Act(sent, turn, libero=True))
        except (UserError, Refusal) as error:
            if isinstance(error, Refusal) and (error.retryable or isinstance(error, OverLimit)):
                raise
            nothing = {"actions": []} if batch else {"action": [], "request_id": turn >> 16}
            strict = served.conventions and served.conventions.http_400_on_error
            return JSONResponse(nothing | {"error": str(error)}, 400 if strict else 200)
    actions, video = [each.actions.tolist() for each in done.value], done.value[0].video
    reply: dict[str, Any] = {"actions": actions} if batch else {"action": actions[0], "video": []}
    if video is not None:
        reply["video"] = await asyncio.to_thread(_as_pictures, video)
    headers = {
        VERSION_HEADER: done.version,
        "Server-Timing": f"infer;dur={1000 * done.seconds:.2f}",
    }
    return JSONResponse(reply, headers=headers)


def _read(items: Any, batch: bool, limits: Limits) -> tuple[dict[str, Any], ...]:
    if not (isinstance(items, list) and items and all(isinstance(each, dict) for each in items)):
        raise UserError("items: send a list of one or more objects.")
    require_within(limits, "items", "items", len(items))
    sent, pixels = [], 0
    for item in items:
        if not isinstance(item.get("image"), str):
            raise UserError("image: send a PNG or a JPEG in base64.")
        data = decoded(item["image"], "image")
        require_decodable(pixels := pixels + check_media(data, "image", limits)[0], "image", limits)
        image = np.asarray(read_image({"type": "image", "data": data}, "image"))
        sent.append(item | {"image": image, "video": not batch and bool(item["video"])})
    return tuple(sent)


def _as_pictures(frames: Sequence[np.ndarray]) -> list[str]:
    pictures = []
    for frame in frames:
        Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
        pictures.append(base64.b64encode(file.getvalue()).decode())
    return pictures
