"""What each served model is and offers, from its small files. Needs neither torch nor Ray."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from cosmos_ray.checkpoint.store import EXPORT_RECORD
from cosmos_ray.config.conventions import COSMOS3, Conventions
from cosmos_ray.config.sampling import RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.inference.batch.plan import setup_for
from cosmos_ray.inference.guardrails import require_available
from cosmos_ray.inference.jobs import Setup
from cosmos_ray.inference.layout import ONE_RANK, Layout, filling, reasoner_layout
from cosmos_ray.inference.policies.conventions import check_fit, conventions_of
from cosmos_ray.inference.settings import GenerateSettings
from cosmos_ray.models import adapter_files
from cosmos_ray.models.cosmos3.card import KEY, source_of
from cosmos_ray.models.source import is_local, model_files, read_json
from cosmos_ray.rewards.function import BATCHED, RewardFunction
from cosmos_ray.serving.messages import Refusal
from cosmos_ray.serving.settings import Checkpoint, Endpoint, ModelEntry, ServeSettings
from cosmos_ray.storage import Place, locate
from cosmos_ray.storage.runs import last_stage
from cosmos_ray.storage.s3 import S3Path

_READ = (".safetensors", ".json", ".jinja")
_NEEDS = {
    "generate": "a Cosmos3 generator",
    "chat": "a language model's config.json",
    "policy": "a policy's conventions. Give --policy droid or libero, or --policy-file",
    "reward": "a sequence classifier, or --reward",
}


@dataclass(frozen=True)
class Served:
    name: str
    entry: ModelEntry  # with paths that hold from any working directory
    endpoints: tuple[Endpoint, ...]
    checkpoint: Setup | None = None
    conventions: Conventions | None = None
    rewards: tuple[RewardTerm, ...] = ()
    folders: tuple[str, ...] = ()  # whose files may change
    exports: tuple[str, ...] = ()  # those of them that are whole only with their record
    version: str = ""

    @property
    def setup(self) -> Setup:
        assert self.checkpoint
        return self.checkpoint

    def deployment(self, endpoint: Endpoint) -> str:
        return f"{endpoint}-{self.name}"

    def computes(self, endpoint: Endpoint) -> bool:
        """Whether it would use a GPU there."""
        modelled = any(term.function == "model" for term in self.rewards)
        return endpoint != "reward" or modelled or self.entry.scoring.gpu

    def layout(self, endpoint: Endpoint, device: str) -> Layout:
        if endpoint == "generate":
            return filling(self.setup.settings, self.setup.card, self.entry.world_size)
        return reasoner_layout(self.setup.settings, device) if endpoint == "chat" else ONE_RANK

    def version_now(self) -> str | None:
        """None while an export is being written."""
        listed = {folder: _stamps(locate(folder)) for folder in self.folders}
        if any(EXPORT_RECORD not in listed[folder] for folder in self.exports):
            return None
        source = self.checkpoint and self.checkpoint.card.source
        return xxhash.xxh32_hexdigest(repr((listed, source and source.revision)).encode())


def describe_all(settings: ServeSettings) -> list[Served]:
    if len({name.lower() for name in settings.models}) < len(settings.models):
        raise UserError("models: two names differ only in their letters' case.")
    return [describe(name, entry) for name, entry in settings.models.items()]


def describe(name: str, entry: ModelEntry) -> Served:
    for term in (term for term in entry.reward if term.function not in BATCHED):
        RewardFunction(term)
    served = Served(name, entry, ("reward",), rewards=entry.reward)
    if entry.setup:
        served = _with_checkpoint(served, entry.setup)
    elif not entry.reward:
        raise UserError(f"models.{name}: give setup.checkpoint_path, or a reward.")
    if entry.watch and not served.folders:
        raise UserError(f"--watch: {name} has no folder or s3:// path that could change.")
    if (version := served.version_now()) is None:
        raise UserError(f"{name}: its export is being written. Try again in a moment.")
    return replace(served, version=version)


def named(models: Sequence[Served], endpoints: Sequence[Endpoint], name: Any) -> Served:
    """The model of that name or checkpoint among those with one of `endpoints`, or their first."""
    able = [model for model in models if set(endpoints) & set(model.endpoints)]
    for model in able:
        path = model.checkpoint.card.source.path if model.checkpoint else model.name
        if name in (None, "") or str(name).lower() in (model.name.lower(), path.lower()):
            return model
    if not able:
        raise Refusal(404, f"No model here has the endpoint {endpoints[0]}.")
    names = ", ".join(model.name for model in able)
    raise Refusal(404, f"model: there is no {name!r:.100} for {endpoints[0]}. Choose from {names}.")


def _with_checkpoint(served: Served, asked: Checkpoint) -> Served:
    entry, source = served.entry, source_of(asked.checkpoint_path, asked.revision)
    values = asked.model_dump() | {"output_dir": "-"}
    if adapter := asked.adapter_path:
        export = last_stage(locate(adapter, "--adapter-path")) / "export"
        values["adapter_path"] = adapter = str(export if export.is_dir() else export.parent)
    stored = "://" in source.path or is_local(source)
    if stored and (locate(source.path) / adapter_files.CONFIG).is_file() and not adapter:
        values |= _base_and_adapter(locate(source.path))
    setup = setup_for(GenerateSettings.model_validate(values))
    setup, card, policy = replace(setup, watched=entry.watch), setup.card, None
    if "policy" in (entry.endpoints or ["policy"]):
        policy = conventions_of(card, entry.policy, setup.adapter_of("generator"))
    rewards = entry.reward or _as_reward(setup)
    able = {"generate": card.transformer, "chat": card.reasons, "policy": policy, "reward": rewards}
    for endpoint in (endpoint for endpoint in entry.endpoints if not able[endpoint]):
        raise UserError(f"--endpoints {endpoint}: {served.name} lacks {_NEEDS[endpoint]}.")
    usual: list[Any] = ["policy"] * bool(policy) + ["reward"] * bool(rewards)
    if not usual:
        towers = {"generate": "generator", "chat": "reasoner"}
        usual = [e for e, tower in towers.items() if able[e] and setup.adapted in (None, tower)]
    endpoints = tuple(dict.fromkeys(entry.endpoints or usual))
    _require_divisible(served.name, entry, asked, endpoints)
    if policy:
        check_fit(policy, card, setup.embodiments)
        if setup.settings.in_fp8 and policy.family != COSMOS3:
            raise UserError(
                "--quantization-method fp8 is only for Cosmos3 among policies. Leave it out."
            )
    if not (card.transformer and {"generate", "chat"} & set(endpoints)):
        setup = replace(setup, guarded=setup.settings.guardrails.is_on(False))
    if setup.guarded:
        require_available(setup.settings.guardrails)

    folders = [card.source.path] * (card.source.revision is None)
    folders += filter(None, [setup.settings.adapter_path])
    pinned = {"checkpoint_path": str(locate(asked.checkpoint_path)) if stored else source.path}
    pinned |= {"revision": card.source.revision} if not stored and card.source.revision else {}
    pinned |= {"adapter_path": adapter} if adapter else {}
    entry = entry.model_copy(update={"setup": asked.model_copy(update=pinned)})
    exports = tuple(each for each in folders if (locate(each) / EXPORT_RECORD).is_file())
    return Served(served.name, entry, endpoints, setup, policy, rewards, tuple(folders), exports)


def _require_divisible(
    name: str, entry: ModelEntry, asked: Checkpoint, endpoints: Sequence[Endpoint]
) -> None:
    ranks, ways = entry.world_size or 1, asked.tensor_parallel_size
    dividing = {
        "generate": asked.spread_by + [f"--world-size {ranks}"] * (ranks > 1),
        "chat": [f"--tensor-parallel-size {ways}"] * (ways > 1),
    }
    for endpoint, flags in dividing.items():
        if flags and endpoint not in endpoints:
            raise UserError(
                f"{flags[0]} divides only the endpoint {endpoint}, and {name} has "
                f"{' and '.join(endpoints)}. Leave it out."
            )


def _base_and_adapter(adapter: Place) -> dict[str, Any]:
    config = read_json(adapter / adapter_files.CONFIG)
    if not (base := config.get("base_model_name_or_path")):
        raise UserError(
            f"{KEY}: {adapter} is an adapter that names no base model. Give that here, and the "
            "adapter as --adapter-path."
        )
    return {
        "checkpoint_path": base,
        "revision": config.get("revision"),
        "adapter_path": str(adapter),
    }


def _as_reward(setup: Setup) -> tuple[RewardTerm, ...]:
    source = setup.card.source
    config = model_files(source, ["config.json"], KEY) / "config.json"
    classes = read_json(config).get("architectures") if config.is_file() else None
    if not any(str(name).endswith("ForSequenceClassification") for name in classes or ()):
        return ()
    return (RewardTerm(function="model", args=source.model_dump(exclude_none=True)),)


def _stamps(place: Place) -> dict[str, Any]:
    """Of the files that a model is read from: what changes when they do."""
    stamps: dict[str, Any] = {}
    if isinstance(place, S3Path):
        stamps |= {place.name: place.stat()} if place.is_file() else place.files()
    else:
        for file in [place] if place.is_file() else place.rglob("*"):
            with suppress(FileNotFoundError):
                stamps[os.path.relpath(file, place)] = file.stat().st_size, file.stat().st_mtime_ns
    read = [name for name in stamps if name.endswith(_READ) and not re.search(r"(^|/)\.", name)]
    return {name: stamps[name] for name in sorted(read or stamps)}
