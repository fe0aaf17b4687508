"""Which of a model's weights train and how fast, where they start, and what they add up to."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from cosmos_ray.config.training import OptimizerSettings
from cosmos_ray.errors import UserError
from cosmos_ray.models.fresh import fresh_weight
from cosmos_ray.models.patterns import matching, summarize
from cosmos_ray.models.source import adapter_folder
from cosmos_ray.protocols.model import Model
from cosmos_ray.protocols.roles import TrainerSpec

if TYPE_CHECKING:
    from cosmos_ray.models.adapter import Adapter

ADAPTER_RECORD = "adapter.json"


def plain_name(name: str) -> str:
    """As it was before an adapter wrapped its layer."""
    return name.replace(".base_layer.", ".")


class Tuning:
    """Adds the spec's adapter to a model on the meta device, and freezes what is not to train."""

    def __init__(self, model: Model, spec: TrainerSpec) -> None:
        self._model, self._seed = model, spec.seed
        library = model.library
        heads = {name for name, _ in library.named_parameters() if name.startswith("value_head.")}
        unused = {id(p) for p in library.parameters() if not p.requires_grad}
        self._adapter = _adapter(model, spec) if spec.adapters.enabled else None
        self._added = set(self._adapter.shapes if self._adapter else ())
        # A tied weight answers to each of its names.
        every = library.named_parameters(remove_duplicate=False)
        self._named = {plain_name(name): p for name, p in every if id(p) not in unused}
        self.rates: dict[str, float] = {}  # of each trained parameter, as a multiple of `lr`
        if spec.optimizer:
            key = f"{spec.section}.optimizer"
            rates = self._rates(spec.optimizer, key, always=self._added | heads)
            if spec.value_lr:
                if not spec.optimizer.lr:
                    raise UserError(
                        "rl.optimizer.lr is 0. Set rl.critic_warmup_iterations instead."
                    )
                times = spec.value_lr / spec.optimizer.lr
                rates |= {id(self._named[name]): times for name in heads}
            self.rates = {n: rates[id(p)] for n, p in library.named_parameters() if id(p) in rates}
        for name, parameter in library.named_parameters():
            parameter.requires_grad_(name in self.rates)
        self._fresh = self._reinitialized(spec.reinit)
        self.summary = self._summary()
        del self._named

    def is_added(self, name: str) -> bool:
        return name in self._added

    def initial(self, name: str, rows: slice) -> Tensor:
        if self._adapter and name in self._added:
            return self._adapter.initial(name, rows, self._seed, self._model.read_weight)
        if plain_name(name) in self._fresh:
            return fresh_weight(self._model.library, name, self._seed)[rows]
        return self._model.read_weight(plain_name(name), rows)

    def merged(self, name: str, weight: Tensor, own: Callable[[str], Tensor]) -> Tensor:
        """In the precision of `weight`."""
        return self._adapter.merged(name, weight, own, weight.dtype) if self._adapter else weight

    def save(self, folder: Path) -> None:
        if adapter := self._adapter:
            record = {"targets": adapter.targets, "options": adapter.options}
            (folder / ADAPTER_RECORD).write_text(json.dumps(record, indent=1))

    def _rates(self, settings: OptimizerSettings, key: str, always: set[str]) -> dict[int, float]:
        def ids(names: Iterable[str]) -> set[int]:
            return {id(self._named[name]) for name in names}

        def chosen(setting: str) -> set[int]:
            patterns = getattr(settings, setting)
            return ids(matching(patterns, self._named, f"{key}.{setting}", "parameter"))

        trained = chosen("train_keys") or ids(() if self._adapter else self._named)
        if not (trained := (trained | ids(always)) - chosen("freeze_keys")):
            raise UserError(f"{key}.freeze_keys leaves nothing to train.")
        names = [name for name, parameter in self._named.items() if id(parameter) in trained]
        rates = dict.fromkeys(trained, 1.0)
        for pattern in sorted(settings.lr_multipliers, key=len):  # the longest wins
            found = matching([pattern], names, f"{key}.lr_multipliers", "trained parameter")
            rates |= dict.fromkeys(ids(found), settings.lr_multipliers[pattern])
        return rates

    def _reinitialized(self, patterns: Iterable[str]) -> list[str]:
        trained = [plain_name(name) for name in self.rates if name not in self._added]
        return matching(patterns, trained, "model.reinit", "trained parameter")

    def _summary(self) -> str:
        sizes = {n: p.numel() for n, p in self._model.library.named_parameters()}
        count = sum(sizes[name] for name in self.rates)
        lines = [f"training {count:,} of {sum(sizes.values()):,} parameters"]
        trained = [plain_name(name) for name in self.rates if name not in self._added]
        frozen = [plain_name(n) for n in sizes if n not in self.rates and n not in self._added]
        if self._adapter:
            layers = self._adapter.targets
            kinds = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            rank = self._adapter.config.r
            lines.append(f"adapter: rank {rank} on {len(layers)} layers ({kinds})")
        if trained:
            lines.append(f"trained: {summarize(trained, frozen) if frozen else 'everything'}")
        lines.append(f"frozen: {summarize(frozen, trained) or 'nothing'}")
        if self._fresh:
            lines.append(f"afresh: {summarize(self._fresh, {*trained, *frozen} - {*self._fresh})}")
        for rate in sorted(set(self.rates.values()) - {1.0}):
            names = [name for name, own in self.rates.items() if own == rate]
            lines.append(f"{rate:g} times lr: {summarize(names, self.rates.keys() - names)}")
        return "\n  ".join(lines)


def _adapter(model: Model, spec: TrainerSpec) -> "Adapter":
    from cosmos_ray.models.adapter import Adapter  # PEFT takes seconds to import

    if spec.adapters.path:
        return Adapter.saved(model.library, adapter_folder(spec.adapters.path))
    frozen = spec.optimizer.freeze_keys if spec.optimizer else ()
    return Adapter.new(model.library, spec.adapters, frozen)
