"""Relatives of Cosmos3 that share its tensors' names, and compute something else with them."""

from collections.abc import Mapping
from typing import Any

from cosmos_ray.errors import UserError

Config = Mapping[str, Any]

_TRANSFER, _SIM = "Cosmos3-Nano-Transfer-Auto", "Cosmos3-Nano-Sim-Auto"
_PIPELINES = {"Cosmos3MultiviewPipeline": _TRANSFER, "Cosmos3NanoSimAutoPipeline": _SIM}
_OF_A_RIG = (
    "the camera's embedding (rig_view_embed), which even one view needs",
    "captions in its format for each camera",
    "attention between views",
    "LiDAR",
)
_MISSING = {
    _TRANSFER: _OF_A_RIG,
    _SIM: (*_OF_A_RIG, "its rolling cache of the first chunk and the last, with their controls"),
}


def refuse_by_name(path: str, key: str) -> None:
    """Of the Hub, for when nothing is fetched."""
    for name in _MISSING:
        if path.lower().rstrip("/") in (name.lower(), f"nvidia/{name.lower()}"):
            raise _unsupported(path, key, name)


def refuse_by_layout(
    path: str, key: str, transformer: Config, pipeline: Config, top: Config
) -> None:
    """From transformer/config.json, model_index.json, and the config.json of Cosmos-Framework."""
    trained: Any = top
    for name in ("model", "config"):
        trained = trained.get(name) if isinstance(trained, dict) else None
    configs = [transformer, trained if isinstance(trained, dict) else {}]
    causal = any(config.get("video_temporal_causal") for config in configs)
    kinds = [
        config.get(k) for config in configs for k in ("backbone_type", "joint_attn_implementation")
    ]
    named = _PIPELINES.get(str(pipeline.get("_class_name")))
    if named or "multiview" in str(kinds):
        streams = causal or "cosmos3_nano_sim_auto" in transformer
        raise _unsupported(path, key, _SIM if streams else named or _TRANSFER)
    if causal:
        raise UserError(
            f"{key}: {path} was trained with Cosmos-Framework's video_temporal_causal, whose "
            "attention and cache are missing here. Use Cosmos-Framework for it."
        )


def _unsupported(path: str, key: str, name: str) -> UserError:
    return UserError(
        f"{key}: {path} is a multi-view model, as {name} is, and cannot run as a plain Cosmos3. "
        f"Missing here: {'; '.join(_MISSING[name])}. Use Cosmos-Framework or vLLM-Omni for it, "
        "or train a model for one camera from Cosmos3-Nano."
    )
