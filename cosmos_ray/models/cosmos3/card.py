"""What a checkpoint is and can do, from its small files alone. Needs no torch."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.config.regime import FOUR_STEPS, Chunking, Regime
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.config.validate import checked
from cosmos_ray.errors import UserError, blamed_on, did_you_mean
from cosmos_ray.hub import HUB_NAME
from cosmos_ray.models.cosmos3.embodiments import EMBODIMENTS_FILE, Embodiment, declared
from cosmos_ray.models.cosmos3.published import refuse_by_layout, refuse_by_name
from cosmos_ray.models.source import (
    DIFFUSERS_WEIGHTS,
    MEDIA_RECORD,
    PIPELINE_INDEX,
    is_local,
    model_files,
    pin,
    read_json,
    shard_names,
)
from cosmos_ray.storage import Place, locate, names_in
from cosmos_ray.storage.runs import last_stage

KEY = "--checkpoint-path"
MODULAR_INDEX = "modular_model_index.json"
NEGATIVE_PROMPT = "assets/negative_prompt.json"
SAMPLE_DEFAULTS = "cosmos_ray_defaults.json"
REGIME = "cosmos_ray_regime.json"
SMALL_FILES = (
    *(PIPELINE_INDEX, MODULAR_INDEX, "config.json", "scheduler/scheduler_config.json"),
    *(f"{part}/config.json" for part in ("transformer", "vae", "sound_tokenizer")),
    *(NEGATIVE_PROMPT, EMBODIMENTS_FILE, MEDIA_RECORD, SAMPLE_DEFAULTS, REGIME),
)
NAMES = (
    *(f"Cosmos3-{size}" for size in ("Edge", "Nano", "Super")),
    *(f"Cosmos3-Super-{t}{s}" for t in ("Text2Image", "Image2Video") for s in ("", "-4Step")),
)

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_SHARED: dict[str, Any] = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "action_gen": True,
    "action_dim": 64,
}
_SHARED |= {"num_embodiment_domains": 32}
_PUBLISHED: dict[str, dict[str, Any]] = {
    "edge": dict(zip(_SIZES, (28, 2048, 9216, 16), strict=True)) | {"hidden_act": "relu2"},
    "super": dict(zip(_SIZES, (64, 5120, 25600, 64), strict=True)) | {"sound_gen": True},
    "nano": dict(zip(_SIZES, (36, 4096, 12288, 32), strict=True)) | {"sound_gen": True},
}
_DISTILLED_TIERS = {"super-text2image-4step": "768", "super-image2video-4step": "480"}


@dataclass(frozen=True)
class Card:
    source: ModelSource
    transformer: dict[str, Any]  # its config; empty if the checkpoint has no generator
    vae: dict[str, Any] = field(default_factory=dict)
    scheduler: dict[str, Any] = field(default_factory=dict)
    pipeline: dict[str, Any] = field(default_factory=dict)
    sigmas: tuple[float, ...] = ()  # the only ones that a distilled checkpoint takes
    reasons: bool = True
    negative_prompt: str | None = None
    embodiments: dict[str, Embodiment] = field(default_factory=dict)
    media: dict[str, Any] = field(default_factory=dict)  # how its reasoner was shown videos
    defaults: dict[str, Any] = field(default_factory=dict)  # of a sample's fields
    key: str = KEY  # the setting that names it, for messages
    guessed: bool = False
    policy: Conventions | None = None  # what a run here taught its action layers
    regime: Regime | None = None  # what a run here taught it of sampling

    @property
    def chunking(self) -> Chunking | None:
        return self.regime.chunking if self.regime else None

    def taught(self, regime: Regime | None) -> "Card":
        """A causal model stays causal. Its steps are the new ones, whatever its scheduler says."""
        if regime is None:
            return self
        regime = regime.model_copy(update={"chunking": regime.chunking or self.chunking})
        scheduler = {} if regime.sigmas or self.sigmas else self.scheduler
        return replace(self, regime=regime, sigmas=regime.sigmas, scheduler=scheduler)

    @property
    def is_edge(self) -> bool:
        return self.transformer.get("hidden_act") == "relu2"

    @property
    def has_pixel_codec(self) -> bool:
        return self.vae.get("_class_name") == "PixelCodec"

    def policy_for(self, domain_name: str | None) -> Conventions | None:
        own = self.policy and domain_name in (None, self.policy.domain_name.lower())
        return self.policy if own else None

    @property
    def tier(self) -> str:
        """Its usual resolution."""
        name = self.source.path.lower()
        own = (tier for ending, tier in _DISTILLED_TIERS.items() if name.endswith(ending))
        return next(own, "480" if self.is_edge else "720")

    @property
    def guardrails(self) -> bool:
        return self.pipeline.get("enable_safety_checker") is not False


def source_of(path: str, revision: str | None) -> ModelSource:
    """A published model's short name, or a run's folder for its export, or `path` as it is."""
    source = ModelSource(path=path, revision=revision)
    if "://" in path or is_local(source):
        export = last_stage(locate(path, KEY)) / "export"
        return ModelSource(path=str(export), revision=revision) if export.is_dir() else source
    refuse_by_name(path, KEY)
    if name := {name.lower(): name for name in NAMES}.get(path.lower()):
        return ModelSource(path=f"nvidia/{name}", revision=revision)
    if "/" not in path or not all(map(HUB_NAME.fullmatch, path.split("/"))):
        raise UserError(f"{KEY}: there is no folder {path}.{did_you_mean(path, NAMES)}")
    return source


def guess_card(source: ModelSource) -> Card:
    """For when nothing may be fetched: the published model that the name suggests, else Nano."""
    name = source.path.rstrip("/").rpartition("/")[2].lower()
    shape = next((shape for size, shape in _PUBLISHED.items() if size in name), _PUBLISHED["nano"])
    sigmas = FOUR_STEPS if "4step" in name else ()
    return Card(source, _SHARED | shape, sigmas=sigmas, guessed=True)


def read_card(source: ModelSource, key: str = KEY) -> Card:
    folder = model_files(source, SMALL_FILES, key)
    if source.is_policy:
        return Card(pin(source, folder), {}, reasons=False, key=key)

    def config(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).is_file() else {}

    transformer, scheduler = config("transformer/config.json"), config(SMALL_FILES[3])
    refuse_by_layout(source.path, key, transformer, config(PIPELINE_INDEX), config("config.json"))
    if not transformer and not config("config.json"):
        raise _no_checkpoint(source, folder, key)
    if config("config.json").get("_class_name") == "Cosmos3OmniTransformer":
        raise UserError(f"{key}: {source.path} is only the transformer. Name the folder above it.")
    if transformer.get("_class_name", "Cosmos3OmniTransformer") != "Cosmos3OmniTransformer":
        raise UserError(f"{key}: {source.path} is a {transformer['_class_name']}, not Cosmos3.")
    if transformer:
        transformer = _SHARED | _PUBLISHED["nano"] | {"action_gen": False} | transformer
        transformer["sound_gen"] &= bool(config("sound_tokenizer/config.json"))
    pipeline = config(MODULAR_INDEX) | config(PIPELINE_INDEX)
    trained: Any = config("config.json")
    for name in ("model", "config", "vlm_config", "use_system_prompt"):
        trained = trained.get(name) if isinstance(trained, dict) else None
    if isinstance(trained, bool):  # Cosmos-Framework follows this, where the two disagree
        pipeline["default_use_system_prompt"] = trained
    fixed = (scheduler.get("fixed_step_sampler_config") or {}).get("t_list")
    negative = config(NEGATIVE_PROMPT)
    return Card(
        pin(source, folder),
        transformer,
        config("vae/config.json"),
        scheduler,
        pipeline,
        tuple(sigma for sigma in pipeline.get("distilled_sigmas") or fixed or () if sigma),
        bool(config("config.json")),
        json.dumps(negative) if negative else None,
        declared(config(EMBODIMENTS_FILE), str(folder / EMBODIMENTS_FILE)),
        config(MEDIA_RECORD),
        config(SAMPLE_DEFAULTS),
        key,
    ).taught(regime_in(folder))


def card_of(model: ModelSource, adapter: str | None) -> Card:
    """Of a model that is to be trained further, with any saved adapter."""
    return read_card(model, "model.path").taught(regime_in(locate(adapter)) if adapter else None)


def regime_in(folder: Place) -> Regime | None:
    """Of an export, which may be an adapter's, or named by its file of weights."""
    if not (file := (folder.parent if folder.is_file() else folder) / REGIME).is_file():
        return None
    values = read_json(file)
    with blamed_on(str(file)):
        return checked(Regime, values)


def part_weights(card: Card, part: str) -> tuple[Path, list[str]]:
    """The checkpoint's local folder, and the names of this part's weights. Some may be missing."""
    index, source = f"{part}/{DIFFUSERS_WEIGHTS}.index.json", card.source
    folder = model_files(source, [index, f"{part}/config.json"], card.key)
    names = shard_names(folder / index) if (folder / index).is_file() else [DIFFUSERS_WEIGHTS]
    model_files(source, [f"{part}/{name}" for name in names], card.key)
    return folder, names


def fetch_part(card: Card, part: str) -> Path:
    """The checkpoint's local folder, once it has this part's weights."""
    folder, names = part_weights(card, part)
    if missing := [name for name in names if not (folder / part / name).is_file()]:
        raise UserError(
            f"{card.key}: {card.source.path} has no {part}/{missing[0]}. Weights are read only "
            "from safetensors of that name, without a variant such as .fp16."
        )
    return folder


def _no_checkpoint(source: ModelSource, folder: Path, key: str) -> UserError:
    place = locate(source.path, key) if "://" in source.path else folder
    inside, hint = names_in(place) + names_in(place / "model"), ""
    if ".metadata" in inside:
        hint = " It is a training checkpoint (DCP): export it to Diffusers' layout first."
    elif any("adapter" in name or "lora" in name for name in inside):
        hint = " It is an adapter: name it as --adapter-path, and its base model here."
    return UserError(
        f"{key}: {source.path} has neither transformer/config.json nor config.json.{hint}"
    )
