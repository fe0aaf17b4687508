"""What the server holds, whether it is alive, and its metrics."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

import aiohttp
import ray
from fastapi import APIRouter, Header, Response
from fastapi.responses import JSONResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from cosmos_ray.cluster.session import ray_token
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.messages import Describe, Refusal
from cosmos_ray.serving.routes.reach import Backends, Reach
from cosmos_ray.version import __version__

_PATIENCE_S = 3.0
_RELAYED = ("ray_serve_", "ray_cosmos_ray_serve_")
_AS_UPSTREAM = ("guidance", "num_steps", "fps", "seed", "action_chunk_size", "raw_action_dim")

router = APIRouter(tags=["status"])


@router.get("/", include_in_schema=False)
async def root(reach: Reach, accept: Annotated[str, Header()] = "") -> Response:
    if reach.page and "text/html" in accept:
        return RedirectResponse("ui/")
    return JSONResponse({"status": "ok"})


@router.get("/healthz")
async def health() -> dict[str, str]:
    """Needs no token, and wakes no model."""
    return {"status": "ok"}


@router.get("/models")
async def models(reach: Reach) -> list[str]:
    return [model.name for model in reach.models]


@router.get("/info")
async def info(reach: Reach) -> dict[str, Any]:
    """With the keys of Cosmos-Framework's policy server, for the first policy."""
    details = await asyncio.gather(*(_details(model, reach) for model in reach.models))
    whole: dict[str, Any] = {
        "environment": {"cosmos3_version": f"cosmos_ray {__version__}", "commit_sha": ""},
        "models": [model.name for model in reach.models],
        "output_dir": reach.settings.output_dir,
        "details": {model.name: each for model, each in zip(reach.models, details, strict=True)},
        "limits": reach.settings.limits.model_dump(),
    }
    for model, each in zip(reach.models, details, strict=True):
        if rules := each.get("policy"):
            whole |= {key: rules[key] for key in (*_AS_UPSTREAM, "action_stats_path")}
            whole |= {"run_name": model.name, "checkpoint": each["checkpoint"]}
            whole |= {"config_file": None, "config_file_type": None}
            return whole | {"max_action_dim": model.setup.card.transformer.get("action_dim")}
    return whole


async def _details(model: Served, reach: Backends) -> dict[str, Any]:
    details: dict[str, Any] = {"endpoints": model.endpoints, "watch": model.entry.watch}
    if setup := model.checkpoint:
        details |= {"checkpoint": setup.card.source.path, "adapter": setup.settings.adapter_path}
    if "policy" in model.endpoints and (rules := model.conventions):
        with suppress(Refusal, TimeoutError):  # a replica has them as the newest version does
            asking = reach.links[model.name]["policy"].call(Describe())
            held = (await asyncio.wait_for(asking, _PATIENCE_S)).value
            rules, details["version"] = held.conventions, held.version
        details["policy"] = rules.model_dump(mode="json")
    return details


@router.get("/metrics", response_class=Response)
async def metrics() -> Response:
    """Serve's metrics and ours, from all of Ray's nodes, for Prometheus."""
    nodes = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
    headers = {"Authorization": f"Bearer {token}"} if (token := ray_token()) else {}
    patience = aiohttp.ClientTimeout(_PATIENCE_S)
    async with aiohttp.ClientSession(
        headers=headers, timeout=patience, raise_for_status=True
    ) as session:
        texts = await asyncio.gather(*(_exported(session, node) for node in nodes))
    body = await asyncio.to_thread(generate_latest, _Merged(texts))
    return Response(body, media_type=CONTENT_TYPE_LATEST)


async def _exported(session: aiohttp.ClientSession, node: dict[str, Any]) -> str:
    host, port = node["NodeManagerAddress"], node["MetricsExportPort"]
    with suppress(aiohttp.ClientError, TimeoutError):
        async with session.get(URL.build(scheme="http", host=host, port=port)) as response:
            return await response.text()
    return ""


class _Merged:
    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for text in self._texts:
            for family in text_string_to_metric_families(text):
                if family.name in merged:
                    merged[family.name].samples += family.samples
                elif family.name.startswith(_RELAYED):
                    merged[family.name] = family
        return merged.values()
