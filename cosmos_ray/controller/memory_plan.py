"""A dry run's account of each rank's memory, and the nearest layout that fits."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cosmos_ray.config.base import Device
from cosmos_ray.config.generator import FlowRolloutSettings
from cosmos_ray.config.regime import Regime
from cosmos_ray.config.sampling import RolloutSettings
from cosmos_ray.config.training import ParallelSettings, TrainerSettings
from cosmos_ray.controller.engine_check import engine_of
from cosmos_ray.controller.plan import Plan, algorithm_of
from cosmos_ray.models import build_model
from cosmos_ray.models.source import model_folder
from cosmos_ray.models.tuning import Tuning
from cosmos_ray.parallel.divisible import objection_to
from cosmos_ray.parallel.memory import Footprint, Inventory
from cosmos_ray.protocols.model import token_copies
from cosmos_ray.protocols.roles import EngineSpec, RoleSpec, RolloutSpec, TrainerSpec

GIB = 2**30
USABLE = 0.9  # of a card; the rest is for CUDA, NCCL and the allocator's gaps
MAX_RANKS, NODE_GPUS, LEAST_TOKENS = 4096, 8, 2048


@dataclass(frozen=True)
class _Engine:
    weights: float
    held: float  # a token engine takes its share of the card, whatever its weights
    shares_card: bool
    asleep: float  # what it keeps while the trainers compute
    remedy: str


class MemoryPlan:
    def __init__(
        self, plan: Plan, device: Device, card_gib: float, regime: Regime | None = None
    ) -> None:
        self._device, self._card, self._longest = device, card_gib * GIB, plan.longest_row
        self._settings, specs = plan.recipe.trainer, algorithm_of(plan.recipe).roles()
        if regime and isinstance(trainer := specs["trainer"], TrainerSpec):
            specs["trainer"] = replace(trainer, regime=regime)
        self._models, self._inventories = {}, {}
        for name, spec in specs.items():
            if isinstance(spec, TrainerSpec):
                model = build_model(model_folder(spec.model, weights=False), spec)
                Tuning(model, spec)
                self._models[name] = model
                self._inventories[name] = Inventory(model, len(spec.copies))
        self._engines = {
            name: self._engine(spec, specs, overlaps=plan.recipe.staleness > 0)
            for name, spec in specs.items()
            if isinstance(spec, EngineSpec)
        }

    def describe(self) -> list[str]:
        settings = self._settings
        whole = all(each.anatomy for each in self._inventories.values())
        scope = f"at {self._tokens(settings):,} tokens a pass" if whole else "without activations"
        lines = [f"memory of each rank in GiB, {scope}:"]
        for name, stages in self._footprints(settings).items():
            for stage, own in enumerate(stages):
                parts = ", ".join(f"{k} {v / GIB:.1f}" for k, v in vars(own).items() if v)
                who = f"{name}, stage {stage}" if len(stages) > 1 else name
                lines.append(f"  {who}: {own.peak / GIB:.1f} ({parts})")
        for name, engine in self._engines.items():
            lines.append(f"  {name}: {engine.held / GIB:.1f} (weights {engine.weights / GIB:.1f})")
        return lines + self._verdict("about" if whole else "at least") * (self._device == "cuda")

    def peak(self, settings: TrainerSettings) -> float:
        """Of the fullest of the trainers' cards. Roles take turns to compute."""
        engines = [engine for engine in self._engines.values() if engine.shares_card]
        turns = [engine.held - engine.asleep for engine in engines]
        return sum(engine.asleep for engine in engines) + max(
            sum(own.resident for own in roles)
            + max([*turns, *(own.peak - own.resident for own in roles)])
            for roles in zip(*self._footprints(settings).values(), strict=True)
        )

    def suggestion(self) -> TrainerSettings | None:
        """With the fewest ranks, and among those the least slowed."""
        workers = self._settings.workers
        while workers <= MAX_RANKS:
            for settings in self._candidates(workers):
                if self.peak(settings) <= USABLE * self._card and not any(
                    objection_to(model, settings.parallel) for model in self._models.values()
                ):
                    return settings
            workers *= 2
        return None

    def _verdict(self, how: str) -> list[str]:
        for name, engine in self._engines.items():
            if engine.weights > min(engine.held, USABLE * self._card):
                return [f"warning: the {name}'s weights do not fit its memory. {engine.remedy}."]
        need = self.peak(self._settings)
        verdict = f"Each GPU needs {how} {need / GIB:.1f} of its {self._card / GIB:g} GiB."
        if need <= USABLE * self._card:
            return [verdict]
        advice = "No layout of the trainer would help: shorten the rows, or free its cards."
        if found := self.suggestion():
            changes = " ".join(_changes(self._settings, found))
            advice = f"It would need {self.peak(found) / GIB:.1f} with: {changes}"
        if any(each.shares_card and each.asleep for each in self._engines.values()):
            advice = f"rollout.placement=separate would free the engine's part. {advice}"
        return [f"warning: {verdict} That may not fit. {advice}"]

    def _candidates(self, workers: int) -> Iterator[TrainerSettings]:
        """Each later remedy here is tried only once all earlier ones together have failed."""
        given = self._settings
        own, tokens = given.parallel, given.token_budget(self._device) // given.parallel.cp
        powers = [2**n for n in range(NODE_GPUS.bit_length())]
        remedies: dict[str, list[Any]] = {
            "micro_batch_tokens": [given.micro_batch_tokens]
            + [n for n in (16384, 8192, 4096, LEAST_TOKENS) if n < tokens],
            "activation_checkpointing": [given.activation_checkpointing, True],
            "replicate": [own.replicate, 1],
            "cp": [own.cp, *powers],
            "optimizer_offload": [own.optimizer_offload, True],
            "tp": [own.tp, *powers],
        }
        choices = [dict.fromkeys(values) for values in reversed(remedies.values())]
        for values in itertools.product(*choices):
            chosen = dict(zip(reversed(remedies), values, strict=True))
            split = {
                key: chosen.pop(key) for key in remedies if key in ParallelSettings.model_fields
            }
            if workers % (parallel := own.model_copy(update=split)).least_ranks == 0:
                yield given.model_copy(update=chosen | {"workers": workers, "parallel": parallel})

    def _footprints(self, settings: TrainerSettings) -> dict[str, list[Footprint]]:
        place = settings, self._device, self._tokens(settings)
        return {name: own.footprints(*place) for name, own in self._inventories.items()}

    def _tokens(self, settings: TrainerSettings) -> int:
        packs, copies = (
            self._inventories["trainer"].packs_rows,
            token_copies(self._models["trainer"]),
        )
        return max(settings.token_budget(self._device) * packs, self._longest * copies, 1)

    def _engine(self, spec: EngineSpec, specs: Mapping[str, RoleSpec], overlaps: bool) -> _Engine:
        own, library = spec.settings, self._models[spec.source].library
        size = 2 if self._settings.precision(self._device) == "bfloat16" else 4
        weights: float = size * sum(p.numel() for p in library.parameters())
        shares, remedy = own.placement == "shared", "It holds the whole model on one GPU"
        kind = isinstance(spec, RolloutSpec) and engine_of(spec, specs, self._device)
        if isinstance(own, RolloutSettings) and kind != "transformers":
            remedy = "Raise rollout.tensor_parallel_size or rollout.gpu_memory_utilization"
            held = own.gpu_memory_utilization * self._card
            asleep = held if overlaps else weights * (kind == "native")
            return _Engine(weights / own.tensor_parallel_size, held, shares, asleep, remedy)
        if isinstance(own, FlowRolloutSettings):
            weights /= 2 if own.offload == "text" else 1
            remedy += ", or half of it with rollout.offload=text"
        return _Engine(weights, weights, shares, weights, remedy)


def _changes(given: TrainerSettings, found: TrainerSettings) -> Iterator[str]:
    for prefix, old, new in (("", given, found), ("parallel.", given.parallel, found.parallel)):
        for key, value in new:
            if key != "parallel" and value != getattr(old, key):
                yield f"trainer.{prefix}{key}={str(value).lower()}"
