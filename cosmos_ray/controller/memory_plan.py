"""A dry run's account of each rank's memory, and the nearest layout that fits."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from cosmos_ray.config.base import Device
from cosmos_ray.config.training import ParallelSettings, TrainerSettings
from cosmos_ray.models import build_model
from cosmos_ray.models.source import model_folder
from cosmos_ray.models.tuning import Tuning
from cosmos_ray.parallel.divisible import objection_to
from cosmos_ray.parallel.memory import Footprint, Inventory
from cosmos_ray.protocols.roles import EngineSpec, RoleSpec, RolloutSpec, TrainerSpec

GIB = 2**30
USABLE = 0.9  # of a card; the rest is for CUDA, NCCL and the allocator's gaps
MAX_RANKS, NODE_GPUS, LEAST_TOKENS = 4096, 8, 2048


class MemoryPlan:
    def __init__(self, specs: Mapping[str, RoleSpec], device: Device, longest_row: int) -> None:
        self._device, self._longest = device, longest_row
        self._engines = [spec for spec in specs.values() if isinstance(spec, EngineSpec)]
        self._specs = {name: s for name, s in specs.items() if isinstance(s, TrainerSpec)}
        self._models, self._inventories = {}, {}
        for name, spec in self._specs.items():
            model = self._models[name] = build_model(model_folder(spec.model, weights=False), spec)
            Tuning(model, spec)
            self._inventories[name] = Inventory(model, len(spec.copies))
        self._settings = self._specs["trainer"].settings

    def describe(self, card_gib: float) -> list[str]:
        settings = self._settings
        lines = [f"memory of each rank in GiB, at {self._tokens(settings):,} tokens a pass:"]
        for name, stages in self._footprints(settings).items():
            for stage, own in enumerate(stages):
                parts = [f"{k} {v / GIB:.1f}" for k, v in vars(own).items() if v]
                parts += ["activations unknown"] * (not own.activations)
                who = f"{name}, stage {stage}" if len(stages) > 1 else name
                lines.append(f"  {who}: {own.peak / GIB:.1f} ({', '.join(parts)})")
        if self._device == "cpu":
            return lines
        need = self.peak(settings, card_gib) / GIB
        verdict = f"Each GPU needs about {need:.1f} of its {card_gib:g} GiB."
        if need <= USABLE * card_gib:
            return [*lines, verdict]
        advice = "No layout would help: shorten the rows, or train an adapter."
        if found := self.suggestion(card_gib):
            changes = " ".join(_changes(settings, found))
            advice = f"It would need {self.peak(found, card_gib) / GIB:.1f} with: {changes}"
        return [*lines, f"warning: {verdict} That may not fit. {advice}"]

    def peak(self, settings: TrainerSettings, card_gib: float) -> float:
        """Of the fullest card. Its roles take turns to compute."""
        stages = zip(*self._footprints(settings).values(), strict=True)
        return sum(self._engine_bytes(spec, settings, card_gib) for spec in self._engines) + max(
            sum(own.resident for own in roles) + max(own.peak - own.resident for own in roles)
            for roles in stages
        )

    def suggestion(self, card_gib: float) -> TrainerSettings | None:
        """With the fewest ranks, and among those the least slowed."""
        workers = self._settings.workers
        while workers <= MAX_RANKS:
            for settings in self._candidates(workers):
                if self.peak(settings, card_gib) <= USABLE * card_gib * GIB and not any(
                    objection_to(model, settings.parallel) for model in self._models.values()
                ):
                    return settings
            workers *= 2
        return None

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
        return max(settings.token_budget(self._device), self._longest)

    def _engine_bytes(self, spec: EngineSpec, settings: TrainerSettings, card_gib: float) -> float:
        """While the trainer computes on its card."""
        if isinstance(spec, RolloutSpec):
            return 0
        size = 2 if settings.precision(self._device) == "bfloat16" else 4
        return size * sum(p.numel() for p in self._models[spec.source].library.parameters())


def _changes(given: TrainerSettings, found: TrainerSettings) -> Iterator[str]:
    for prefix, old, new in (("", given, found), ("parallel.", given.parallel, found.parallel)):
        for key, value in new:
            if key != "parallel" and value != getattr(old, key):
                yield f"trainer.{prefix}{key}={str(value).lower()}"
