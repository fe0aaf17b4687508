"""OpenAI's `/v1/chat/completions` and `/v1/models`."""

import asyncio
import base64
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, StreamingResponse

from cosmos_ray.config.sampling import Sampling
from cosmos_ray.serving.gate import error_body
from cosmos_ray.serving.limits import (
    FRAMES_SHOWN,
    check_media,
    require_decodable,
    require_within,
    too_large,
)
from cosmos_ray.serving.link import Link
from cosmos_ray.serving.messages import Conversation, Done, Refusal, Reply, Words
from cosmos_ray.serving.routes.openai_format import ChatRequest, ImagePart, TextPart
from cosmos_ray.serving.routes.reach import EVENT_HEADERS, Backends, Reach, as_event, decoded

router = APIRouter(prefix="/v1", tags=["chat"])


@router.get("/models")
async def models(reach: Reach) -> dict[str, Any]:
    names = [model.name for model in reach.models if "chat" in model.endpoints]
    return {"object": "list", "data": list(map(_card, names))}


@router.get("/models/{name:path}")
async def model(name: str, reach: Reach) -> dict[str, Any]:
    return _card(reach.of("chat", name)[0].name)


@router.post("/chat/completions")
async def complete(request: ChatRequest, reach: Reach) -> Response:
    served, link = reach.of("chat", request.model)
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
    head |= {"model": served.name}
    events = _events(request, link, reach)
    first = await anext(events)  # up to here, a failure still has its own status
    if request.stream:
        chunks = _chunks(first, events, head, request.stream_options.include_usage)
        return StreamingResponse(chunks, headers=EVENT_HEADERS, media_type="text/event-stream")
    await events.aclose()
    assert isinstance(first, Done)
    message = {"role": "assistant", "content": first.value.text}
    choice = {"index": 0, "message": message, "finish_reason": _reason(first.value)}
    whole = {"choices": [choice], "usage": _usage(first.value), "system_fingerprint": first.version}
    return JSONResponse(head | {"object": "chat.completion"} | whole)


async def _events(
    request: ChatRequest, link: Link, reach: Backends
) -> AsyncGenerator[Words | Done, None]:
    with link.place():
        async with aclosing(link.events(await _conversation(request, reach))) as events:
            async for event in events:
                if isinstance(event, Words | Done):
                    yield event


async def _chunks(
    event: Words | Done, rest: AsyncGenerator[Words | Done, None], head: dict, with_usage: bool
) -> AsyncGenerator[str, None]:
    head = head | {"object": "chat.completion.chunk"}

    def chunk(delta: dict[str, str], reason: str | None = None) -> str:
        return as_event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})

    async with aclosing(rest):
        yield chunk({"role": "assistant", "content": ""})
        said = 0
        try:
            while isinstance(event, Words):
                yield chunk({"content": event.text})
                said, event = said + len(event.text), await anext(rest)
        except Refusal as refusal:
            yield as_event(error_body(refusal, "/v1/"))
            return
    head |= {"system_fingerprint": event.version}
    yield chunk({"content": event.value.text[said:]}, _reason(event.value))
    if with_usage:
        yield as_event(head | {"choices": [], "usage": _usage(event.value)})
    yield "data: [DONE]\n\n"


async def _conversation(request: ChatRequest, reach: Backends) -> Conversation:
    limits = reach.settings.limits
    tokens = request.max_completion_tokens or request.max_tokens or limits.tokens
    require_within(limits, "tokens", "max_tokens", tokens)
    require_within(limits, "items", "messages", len(request.messages))
    shown = [p for turn in request.messages for p in turn.content if not isinstance(p, TextPart)]
    require_within(limits, "items", "images and videos", len(shown))
    messages, size, pixels = [], 0, 0
    for number, turn in enumerate(request.messages):
        parts, key = list[dict[str, Any]](), f"messages.{number}"
        for part in turn.content:
            if isinstance(part, TextPart):
                parts.append(part.model_dump())
                continue
            url = part.image_url if isinstance(part, ImagePart) else part.video_url
            data = await _content(url.url, key, reach)
            if (size := size + len(data)) > limits.body_bytes:
                raise too_large(limits, "The sum of the images and videos")
            area, frames = await asyncio.to_thread(check_media, data, key, limits)
            require_decodable(pixels := pixels + area * min(frames, FRAMES_SHOWN), key, limits)
            kind = part.type.removesuffix("_url")
            parts.append({"type": kind, "data": base64.b64encode(data).decode()})
        role = "system" if turn.role == "developer" else turn.role
        messages.append({"role": role, "content": parts})
    own = request.model_dump(
        include={"top_p", "presence_penalty", "repetition_penalty", "logit_bias"}
    )
    sampling = Sampling(
        max_tokens=tokens, temperature=request.temperature, top_k=max(request.top_k, 0), **own
    )
    seed = secrets.randbits(62) if request.seed is None else request.seed
    return Conversation(messages, sampling, seed, request.stop, request.stream, request.video_fps)


async def _content(url: str, key: str, reach: Backends) -> bytes:
    if not url.startswith("data:"):
        return await reach.desk.ask("fetch", url.removeprefix("file://"), key)
    return decoded(url, key)


def _card(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "cosmos_ray"}


def _reason(reply: Reply) -> str:
    return "length" if reply.cut_off else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.tokens}
    return counts | {"total_tokens": sum(counts.values())}
