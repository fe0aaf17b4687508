"""The Serve application: gateways, a desk, a web page, and a deployment for each endpoint.

`serve deploy` and a RayService name `cosmos_ray.serving.app:build`.
"""

import os
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig

from cosmos_ray import extras
from cosmos_ray.cluster.placement import choose_device
from cosmos_ray.config.base import Device
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.config.validate import checked, under
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.plugins import user_folders
from cosmos_ray.progress import Console
from cosmos_ray.serving.bench import Post
from cosmos_ray.serving.catalog import Served, describe_all
from cosmos_ray.serving.desk.desk import Desk
from cosmos_ray.serving.gate import token_digest
from cosmos_ray.serving.gateway import Gateway
from cosmos_ray.serving.host import Host
from cosmos_ray.serving.settings import AppSettings, Endpoint, read_settings

_UNBOUNDED = 100_000  # our own queues have the limits, and answer 429
_BUSY_AT = {"generate": 2, "chat": 32, "policy": 8, "reward": 2}  # requests for each replica
_WEIGHT_ON_A_GPU = {"generate": 3, "policy": 3, "chat": 2, "reward": 2}
_SCALING = {"upscale_delay_s": 5, "downscale_delay_s": 600, "look_back_period_s": 15}
_COMMON = {
    "max_ongoing_requests": _UNBOUNDED,
    "max_constructor_retry_count": 3,
    "health_check_period_s": 2,
    "logging_config": {"enable_access_log": False, "log_level": "ERROR"},
}
_ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def build(args: dict[str, Any]) -> Any:
    settings = read_settings(args)
    models, app = describe_all(settings), settings.app
    device = choose_device(ClusterSettings(device=app.device), Console(), "app.device: cuda")
    return application(app, models, posts_for(models, app, device))


def posts_for(models: list[Served], app: AppSettings, device: Device) -> list[Post]:
    pairs = [(model, endpoint) for model in models for endpoint in model.endpoints]
    sharing = max(autoscaling_of(*pair).max_replicas for pair in pairs)
    posts, limit, code = [], app.stuck_timeout_s, tuple(user_folders())
    for model, endpoint in pairs:
        layout = model.layout(endpoint, device)
        share = _share_of_a_gpu(model, endpoint, layout.ranks) if device == "cuda" else 0
        gpus = int(share * 1e4 + 1e-6) / 1e4  # Ray's precision
        posts.append(Post(model, endpoint, device, gpus, sharing, limit, code, layout))
    return posts


def _share_of_a_gpu(model: Served, endpoint: Endpoint, ranks: int) -> float:
    weights = {each: _WEIGHT_ON_A_GPU[each] for each in model.endpoints if model.computes(each)}
    share = model.entry.gpus * weights.get(endpoint, 0) / (sum(weights.values()) or 1)
    # With half a card or less, Ray might put two ranks on one, which only gloo allows.
    if ranks == 1 or share > 0.5 or os.environ.get("COSMOS_RAY_GPU_BACKEND") == "gloo":
        return share
    if model.entry.gpus <= 0.5:
        raise UserError(
            f"--gpus {model.entry.gpus:g}: the {ranks} ranks of {model.name} need a GPU each, so "
            "give more than 0.5."
        )
    return model.entry.gpus


def autoscaling_of(model: Served, endpoint: Endpoint) -> Any:
    """A model's reasoner waits for its first request, beside a generator that does not."""
    asked, key = dict(model.entry.autoscaling_config), f"models.{model.name}.autoscaling_config"
    for unknown in asked.keys() - AutoscalingConfig.model_fields.keys():
        hint = did_you_mean(unknown, AutoscalingConfig.model_fields)
        raise UserError(f"{key}.{unknown}: no such key.{hint}")
    if endpoint == "policy" and asked.get("min_replicas") == 0:
        raise UserError(f"{key}.min_replicas: a robot cannot wait for a policy to load. Keep one.")
    usual = _SCALING | {"target_ongoing_requests": _BUSY_AT[endpoint], "min_replicas": 1}
    usual["max_replicas"] = asked.get("min_replicas") or 1
    if endpoint == "chat" and "generate" in model.endpoints:
        asked |= {"min_replicas": 0, "initial_replicas": 0}
    return checked(AutoscalingConfig, usual | asked, under(key))


def application(app: AppSettings, models: list[Served], posts: list[Post]) -> Any:
    hosts = {post.served.deployment(post.endpoint): _host(post, app) for post in posts}
    alone = _COMMON | {"ray_actor_options": _ON_THE_HEAD, "graceful_shutdown_timeout_s": 2}
    desk = serve.deployment(Desk, name="desk", **alone).bind(app, models, hosts)
    handles = hosts | {"desk": desk}
    if wants_page(app, models):
        from cosmos_ray.serving.ui.host import Page

        handles["page"] = serve.deployment(Page, name="page", **alone).bind(app, models, desk)
    # On a worker's node, a gateway would keep that node from ever being idle.
    place = _ON_THE_HEAD if app.gateways == 1 else {"num_cpus": 0}
    options = _COMMON | {"num_replicas": app.gateways, "ray_actor_options": place}
    gateway = serve.deployment(serve.ingress()(Gateway), name="gateway", **options)
    return gateway.bind(app, models, handles, token_digest())


def has_page(models: list[Served]) -> bool:
    return any({"generate", "chat"} & set(model.endpoints) for model in models)


def wants_page(app: AppSettings, models: list[Served]) -> bool:
    if app.ui:
        extras.require("ui", "The web page", "give --no-ui")
    return has_page(models) and app.ui is not False and extras.is_installed("ui")


def _host(post: Post, app: AppSettings) -> Any:
    options: dict[str, Any] = _COMMON | {
        "name": post.served.deployment(post.endpoint),
        "autoscaling_config": autoscaling_of(post.served, post.endpoint),
        "ray_actor_options": {"num_cpus": post.served.entry.cpus, "num_gpus": post.gpus},
        "graceful_shutdown_timeout_s": 3600,  # a replica that scales down finishes its videos
        "graceful_shutdown_wait_loop_s": 0.5,
    }
    if post.layout.ranks > 1:
        bundle = {"CPU": max(post.served.entry.cpus, 0.001)} | (
            {"GPU": post.gpus} if post.gpus else {}
        )
        options["placement_group_bundles"] = [bundle] * post.layout.ranks
    return serve.deployment(Host, **options).bind(post)
