"""The model that a checkpoint stands for: its saved tensors over those of the starting model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from cosmos_ray.checkpoint.origin import Origin
from cosmos_ray.checkpoint.tensors import TensorReader, load_tensors
from cosmos_ray.errors import UserError
from cosmos_ray.models.library import empty_model
from cosmos_ray.models.source import read_json
from cosmos_ray.models.stored import StoredWeights
from cosmos_ray.models.tuning import ADAPTER_RECORD, plain_name
from cosmos_ray.protocols.roles import EMA, LIVE
from cosmos_ray.storage import Place

_PREFIX = "model."


class TrainedModel:
    """The starting model is opened only if a tensor is asked for that the checkpoint lacks."""

    def __init__(
        self, folder: Place, assets: Path, origin: Origin, base: str | None, weights: str | None
    ) -> None:
        self._folder, self._origin, self._base = folder, origin, base
        self._base_folder: Path | None = None
        entries: dict[str, Any] = TensorReader(folder).read_metadata().state_dict_metadata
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
        self._tied_to = {name: first_name[id(p)] for name, p in every}
        self.saved_parameters = self._entries.keys() - dict(library.named_buffers()).keys()
        if (self._folder / ADAPTER_RECORD).is_file():
            from cosmos_ray.models.adapter import Adapter

            self.adapter = Adapter(empty_model(assets), **read_json(self._folder / ADAPTER_RECORD))

    def base_folder(self) -> Path:
        if self._base_folder is None:
            self._base_folder = self._origin.folder(self._base)
        return self._base_folder

    def _base_weights(self) -> StoredWeights:
        self._stored.folder = self.base_folder() / self._origin.part
        return self._stored

    def saved(self, names: Iterable[str], dtype: torch.dtype) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            kind = self._kind(name, self._entries[name].properties.dtype, dtype)
            tensors[name] = torch.empty(self._entries[name].size, dtype=kind)
        if tensors:
            load_tensors({self._keys[name]: t for name, t in tensors.items()}, self._folder)
        return tensors

    def stored_in(self, file: str, dtype: torch.dtype) -> dict[str, Tensor]:
        """What the starting model's `file` held, brought up to date."""
        stored = self._stored
        keys = {key for key, place in stored.file_of.items() if place == file}
        names = {n: self._tied_to.get(n, n) for n, own in stored.sources.items() if keys & set(own)}
        wanted = [name for name in self._entries if plain_name(name) in names.values()]
        saved = {plain_name(name): tensor for name, tensor in self.saved(wanted, dtype).items()}
        added = self.saved(self.adapter.shapes, torch.float32) if self.adapter else {}
        tensors: dict[str, Tensor] = {}
        for name, first in names.items():
            if (tensor := saved.get(first)) is None:
                tensor = self._base_weights().read(name)
            kind = self._kind(name, tensor.dtype, dtype)
            if self.adapter:
                tensor = self.adapter.merged(name, tensor, added.__getitem__, kind)
            tensor = tensor.to(kind, copy=name != first)
            pieces = stored.as_stored(name, tensor)
            # Pieces of one tensor share its memory, which safetensors refuses.
            tensors |= {
                k: t.clone() if len(pieces) > 1 else t for k, t in pieces.items() if k in keys
            }
        for key in keys - tensors.keys():  # a generator's, say
            tensors[key] = self._base_weights().read_stored(key)
        return {key: tensor.contiguous() for key, tensor in tensors.items()}

    def _kind(self, name: str, own: torch.dtype, asked: torch.dtype) -> torch.dtype:
        if not own.is_floating_point:
            return own
        return torch.float32 if name.startswith(self._in_fp32) else asked


class TrainedPolicy(TrainedModel):
    """Its origin says where each tensor is stored, so no family's code is needed."""

    def _build(self, assets: Path) -> None:
        """There is no library to ask."""

    def stored_in(self, file: str, dtype: torch.dtype) -> dict[str, Tensor]:
        origin, tensors = self._origin, dict[str, Tensor]()
        wanted = {key for key, place in origin.file_of.items() if place == file}
        here = {
            name: own for name, keys in (origin.keys or {}).items() if (own := wanted & {*keys})
        }
        for name, tensor in self.saved(here.keys() & self._entries.keys(), dtype).items():
            tensors |= {key: tensor.clone() if at else tensor for at, key in enumerate(here[name])}
        if others := wanted - tensors.keys():
            with safe_open(self.base_folder() / file, "pt") as stored:
                tensors |= {key: stored.get_tensor(key) for key in others}
        return tensors
