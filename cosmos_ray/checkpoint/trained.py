"""The model that a checkpoint stands for: its saved tensors over those of the starting model."""

from collections import defaultdict
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from cosmos_ray.budget import runs_within
from cosmos_ray.checkpoint.origin import Origin
from cosmos_ray.checkpoint.tensors import TensorReader
from cosmos_ray.checkpoint.weight_file import Named
from cosmos_ray.errors import UserError
from cosmos_ray.models.library import empty_model
from cosmos_ray.models.source import read_json
from cosmos_ray.models.stored import StoredWeights
from cosmos_ray.models.tuning import ADAPTER_RECORD, plain_name
from cosmos_ray.protocols.roles import EMA, LIVE
from cosmos_ray.storage import Place

BUCKET_BYTES = 2**28  # of the checkpoint, read at a time; or one tensor that is larger
_PREFIX = "model."


class TrainedModel:
    """The starting model is opened only if a tensor is asked for that the checkpoint lacks."""

    def __init__(
        self, folder: Place, assets: Path, origin: Origin, base: str | None, weights: str | None
    ) -> None:
        self._folder, self._origin, self._base = folder, origin, base
        self._base_folder: Path | None = None
        self._reader = TensorReader(folder)
        entries: dict[str, Any] = self._reader.read_metadata().state_dict_metadata
        self._entries = {
            key.removeprefix(_PREFIX): entry
            for key, entry in entries.items()
            if key.startswith(_PREFIX)
        }
        has_ema = any(key.startswith(f"{EMA}.") for key in entries)
        if weights == EMA and not has_ema:
            raise UserError("--weights ema: the run kept no EMA. That needs rl.ema.enabled=true.")
        self.weights = weights or (EMA if has_ema else LIVE)
        averaged = {name: f"{EMA}.{name}" for name in self._entries if self.weights == EMA}
        self._keys = {name: _PREFIX + name for name in self._entries}
        self._keys |= {name: key for name, key in averaged.items() if key in entries}
        self._in_fp32: tuple[str, ...] = ()
        self.adapter: Any = None
        self._build(assets)

    def _build(self, assets: Path) -> None:
        library = empty_model(assets)
        self._in_fp32 = tuple(library._keep_in_fp32_modules) if self._origin.part else ()
        self._stored = StoredWeights(library, assets, self._origin.file_of)
        first_name = {id(p): name for name, p in library.named_parameters()}
        every = library.named_parameters(remove_duplicate=False)
        entries = {plain_name(name): name for name in self._entries}
        tied_to = {name: first_name[id(p)] for name, p in every}
        # By the model's names. A frozen weight has none, and a tied one has that of its first name.
        self._entry_of = entries | {n: entries[to] for n, to in tied_to.items() if to in entries}
        self._adapting: dict[str, list[str]] = defaultdict(list)  # by the weight that they change
        self.saved_parameters = self._entries.keys() - dict(library.named_buffers()).keys()
        if (self._folder / ADAPTER_RECORD).is_file():
            from cosmos_ray.models.adapter import Adapter

            self.adapter = Adapter(empty_model(assets), **read_json(self._folder / ADAPTER_RECORD))
            for name in self.adapter.shapes:
                self._adapting[f"{name.partition('.lora_')[0]}.weight"].append(name)

    def base_folder(self) -> Path:
        if self._base_folder is None:
            self._base_folder = self._origin.folder(self._base)
        return self._base_folder

    def _base_weights(self) -> StoredWeights:
        self._stored.folder = self.base_folder() / self._origin.part
        return self._stored

    def saved(self, names: Iterable[str], dtype: torch.dtype) -> Named:
        """The checkpoint's own tensors."""
        for bucket in runs_within(BUCKET_BYTES, names, self._bytes):
            yield from self._read(bucket, dtype).items()

    def stored(self, keys: Set[str], dtype: torch.dtype) -> Named:
        """What the starting model held under `keys`, brought up to date."""
        sources = self._stored.sources
        names = [name for name, own in sources.items() if own.keys() & keys]

        def cost(name: str) -> int:
            return sum(map(self._bytes, self._entries_of([name]) + self._adapting[name]))

        for bucket in runs_within(BUCKET_BYTES, names, cost):
            yield from (pair for pair in self._updated(bucket, dtype) if pair[0] in keys)
        for key in sorted(keys - {key for name in names for key in sources[name]}):
            yield key, self._base_weights().read_stored(key)  # a generator's, say

    def _updated(self, names: list[str], dtype: torch.dtype) -> Named:
        saved = self._read(self._entries_of(names), dtype)
        added = self._read([part for name in names for part in self._adapting[name]], torch.float32)
        for name in names:
            entry = self._entry_of.get(name)
            tensor = saved[entry] if entry else self._base_weights().read(name)
            kind = self._kind(name, tensor.dtype, dtype)
            if self.adapter:
                tensor = self.adapter.merged(name, tensor, added.__getitem__, kind)
            yield from self._stored.as_stored(name, tensor.to(kind)).items()

    def _entries_of(self, names: list[str]) -> list[str]:
        return [self._entry_of[name] for name in names if name in self._entry_of]

    def _read(self, names: Iterable[str], dtype: torch.dtype) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            kind = self._kind(name, self._entries[name].properties.dtype, dtype)
            tensors[name] = torch.empty(self._entries[name].size, dtype=kind)
        if tensors:
            self._reader.load({self._keys[name]: tensor for name, tensor in tensors.items()})
        return tensors

    def _bytes(self, name: str) -> int:
        """At most, whatever the export's precision."""
        return int(self._entries[name].size.numel()) * torch.float32.itemsize

    def _kind(self, name: str, own: torch.dtype, asked: torch.dtype) -> torch.dtype:
        if not own.is_floating_point:
            return own
        return torch.float32 if name.startswith(self._in_fp32) else asked


class TrainedPolicy(TrainedModel):
    """Its origin says where each tensor is stored, so no family's code is needed."""

    def _build(self, assets: Path) -> None:
        """There is no library to ask."""

    def stored(self, keys: Set[str], dtype: torch.dtype) -> Named:
        places = {
            name: here
            for name, own in (self._origin.keys or {}).items()
            if name in self._entries and (here := sorted(keys & {*own}))
        }
        for name, tensor in self.saved(places, dtype):
            yield from ((key, tensor) for key in places[name])
        for key in sorted(keys - {key for here in places.values() for key in here}):
            # Opened anew, since an open file keeps all that was read from it in memory.
            with safe_open(self.base_folder() / self._origin.file_of[key], "pt") as stored:
                yield key, stored.get_tensor(key)
