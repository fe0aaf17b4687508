"""A policy's conventions, from its checkpoint and from what a user asks. Needs no torch."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from cosmos_ray.config.conventions import (
    COMPLETE,
    COSMOS3,
    POLICY_FILE,
    PRESETS,
    STATISTICS,
    Conventions,
    preset_in,
    preset_values,
)
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.config.validate import checked, under
from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.inference.inputs import located
from cosmos_ray.inference.policies.statistics import document_in, method_in, with_statistics
from cosmos_ray.models.cosmos3.card import KEY, Card
from cosmos_ray.models.cosmos3.embodiments import Embodiment
from cosmos_ray.models.policies import published_conventions
from cosmos_ray.models.source import model_files, read_json
from cosmos_ray.storage import Place, locate

UPSTREAM_FILE = "checkpoint.json"
_UPSTREAM_KEYS = {
    "action_chunk_size": "action_chunk_size",
    "conditioning_fps": "fps",
    "domain_name": "domain_name",
}


def conventions_of(
    card: Card, asked: dict[str, Any], adapter: str | None = None
) -> Conventions | None:
    """A preset, the checkpoint's, its adapter's and what is `asked`. None if it is no policy.

    `asked` may name the `preset`, and a `file` of more conventions.
    """
    asked = _anchored(asked, locate("."))
    if file := asked.pop("file", None):
        asked = _over(_anchored(document_in(file, "--policy-file"), locate(file).parent), asked)
    layers = _layers(card, adapter, asked)
    given = functools.reduce(_over, [*layers, asked])
    if card.source.is_policy:
        if given.pop("preset", "none") != "none":
            raise UserError(f"The presets are Cosmos3's, and {card.source.path} is another policy.")
        if "raw_action_dim" not in given:
            raise UserError(
                f"{card.source.path} has no statistics for a robot. Train it with policy_sft first."
                if "family" in given
                else f"{card.source.path} is no robot's policy of a family that is known."
            )
        return validated(with_statistics(given))
    name = card.source.path.removesuffix("/export").rpartition("/")[2]
    named = str(given.get("domain_name", name))
    preset = given.pop("preset", None) or preset_in(named)
    if not (any([*layers, asked]) or (preset and "policy" in re.split(r"[\W_]+", named.lower()))):
        return None
    if preset is not None and (preset := str(preset).lower()) not in (*PRESETS, "none"):
        raise UserError(f"--policy: there is no preset {preset}. Choose {' or '.join(PRESETS)}.")
    values = preset_values(preset, card.is_edge, given.get("action_space"))
    return validated(with_statistics(_over(values, given)))


def stored_values(card: Card, asked: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint says, which for a base model is not all."""
    values = functools.reduce(_over, _layers(card, None, asked))
    return {key: value for key, value in values.items() if key != "preset"}


def check_fit(rules: Conventions, card: Card, embodiments: Mapping[str, Embodiment]) -> None:
    """Of a Cosmos3 policy. The other families check for themselves."""
    if rules.family != COSMOS3:
        return
    config, name = card.transformer, rules.domain_name.lower()
    if not config.get("action_gen"):
        raise UserError(f"--policy: {card.source.path} has no action layers.")
    if card.chunking:
        raise UserError(f"--policy: {card.source.path} is causal, and makes no actions.")
    if name not in embodiments:
        raise UserError(
            f"--domain-name: there is no embodiment {name}.{did_you_mean(name, embodiments)} "
            "Declare your own in --embodiments."
        )
    if embodiments[name].domain_id >= config["num_embodiment_domains"]:
        raise UserError(f"--domain-name: the model has no action layers for {name}.")
    if rules.raw_action_dim > config["action_dim"]:
        raise UserError(f"--raw-action-dim: the model has at most {config['action_dim']} channels.")


def trained_conventions(card: Card, adapter: str | None) -> Conventions | None:
    """Those that a run stored with the checkpoint or its adapter, if one did."""
    for source in reversed(_sources(card, adapter)) if card.transformer else ():
        file = model_files(source, [POLICY_FILE], KEY) / POLICY_FILE
        if file.is_file() and _is_complete(_tidy(read_json(file))):
            return conventions_of(card, {}, adapter)
    return None


def _sources(card: Card, adapter: str | None) -> list[ModelSource]:
    folders = [adapter] if adapter and locate(adapter).is_dir() else []
    return [card.source, *(ModelSource(path=folder) for folder in folders)]


def _layers(card: Card, adapter: str | None, asked: dict[str, Any]) -> list[dict[str, Any]]:
    layers = [layer for source in _sources(card, adapter) for layer in _stored(source, asked)]
    return layers[max((at for at, each in enumerate(layers) if _is_complete(each)), default=0) :]


def _is_complete(layer: dict[str, Any]) -> bool:
    return COMPLETE.items() <= layer.items()


def _stored(source: ModelSource, asked: dict[str, Any]) -> list[dict[str, Any]]:
    folder = model_files(source, [POLICY_FILE, UPSTREAM_FILE], KEY)
    ours, theirs = (
        _tidy(read_json(file)) if file.is_file() else {}
        for file in (folder / POLICY_FILE, folder / UPSTREAM_FILE)
    )
    if not str(ours.get("family", COSMOS3)).isidentifier() and "family" not in asked:
        raise UserError(
            f"{POLICY_FILE}: a checkpoint cannot name code. Give --family yourself, or in a recipe "
            f"model.family. It was {ours['family']!r:.200}."
        )
    if stats := str(ours.get("action_stats_path", "")):
        if re.search(r"^[/~\\]|\.\.|://", stats):
            raise UserError(f"{POLICY_FILE}: action_stats_path must be inside the checkpoint.")
        model_files(source, [stats], KEY)
    trained = theirs["policy"] if isinstance(theirs.get("policy"), dict) else {}
    known = {key: trained[old] for old, key in _UPSTREAM_KEYS.items() if trained.get(old)}
    if source.is_policy and not _is_complete(ours):
        known = {"deterministic_seed": False} | published_conventions(folder, ours | asked)
    return [known, _anchored(ours, folder)]


def _tidy(values: dict[str, Any]) -> dict[str, Any]:
    return {str(k).strip().lower().replace("-", "_"): v for k, v in values.items() if v is not None}


def _anchored(values: dict[str, Any], folder: Place) -> dict[str, Any]:
    if isinstance(path := (values := _tidy(values)).get("action_stats_path"), str):
        values["action_stats_path"] = located(path, folder, "action_stats_path")
    return values


def _over(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Statistics come as a file or as numbers, and the later form replaces the other."""
    gone = {"action_stats_path"} if later.keys() & STATISTICS else set()
    was, now = method_in(earlier), method_in(later)
    if "action_stats_path" in later or now not in ("auto", was):
        gone |= STATISTICS
    if was == "none" and later.keys() & {"action_stats_path", *STATISTICS}:
        gone.add("action_normalization")
    if all(isinstance(each.get("family_args"), dict) for each in (earlier, later)):
        later = later | {"family_args": earlier["family_args"] | later["family_args"]}
    return {key: value for key, value in earlier.items() if key not in gone} | later


def validated(values: dict[str, Any], section: str = "policy") -> Conventions:
    return checked(Conventions, values, under(section), "Set it, or start from --policy droid.")
