"""Between a checkpoint's tensors and its model's, which Transformers may rename or fuse."""

from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from cosmos_ray.errors import UserError
from cosmos_ray.models.source import index_weights


def require_finite_weights(weights: Iterable[tuple[str, Tensor]], origin: str) -> None:
    for name, weight in weights:
        if weight.itemsize > 1 and not weight.sum().isfinite():  # in FP8, its scale would show it
            raise UserError(f"{origin}: {name} holds NaN or infinity.")


class StoredWeights:
    """`library` must stay as its class built it: whole, without adapters, on the meta device."""

    def __init__(
        self, library: Any, folder: Path, file_of: dict[str, str] | None = None, held: bool = False
    ) -> None:
        """Tensors are mapped from their files. For those that are `held`, each is mapped once."""
        self._open = cache(_open) if held else _open
        self.folder, self._library, self._given = folder, library, file_of
        self._expected = library.state_dict()
        renames = isinstance(library, PreTrainedModel)  # Diffusers stores tensors as they are
        self._transforms = get_model_conversion_mapping(library) if renames else []
        self._converters = [t for t in self._transforms if isinstance(t, WeightConverter)]

    @cached_property
    def file_of(self) -> dict[str, str]:
        return self._given or index_weights(self.folder)

    @cached_property
    def sources(self) -> dict[str, dict[str, str | None]]:
        """By the model's names: the stored tensors, each with the pattern that converts it."""
        renamings = [t for t in self._transforms if isinstance(t, WeightRenaming)]
        prefix = getattr(self._library, "base_model_prefix", None)
        sources: dict[str, dict[str, str | None]] = defaultdict(dict)
        for key in sorted(self.file_of, key=dot_natural_key):
            name, how = rename_source_key(key, renamings, self._converters, prefix, self._expected)
            if name not in self._expected:
                name, how = rename_source_key(key, [], [], prefix, self._expected)
            if name in self._expected:
                sources[name][key] = how
        return dict(sources)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """A range of the first dimension of the model's tensor `name`."""
        if name not in self.sources:
            raise UserError(f"The weights in {self.folder} lack {name}.")
        (key, how), *_ = self.sources[name].items()
        file = self._open(self.folder / self.file_of[key])
        tensor = self._converted(name, how) if how else file.get_slice(key)
        shape = list(tensor.shape) if isinstance(tensor, Tensor) else tensor.get_shape()
        if shape != (expected := list(self._expected[name].shape)):
            raise UserError(
                f"{name} has the shape {shape} in {self.folder}, but its config.json implies "
                f"{expected}."
            )
        return tensor[rows] if shape else file.get_tensor(key)

    def read_stored(self, key: str) -> Tensor:
        return self._open(self.folder / self.file_of[key]).get_tensor(key)

    def as_stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """The model's tensor, under the names and in the pieces that the checkpoint has."""
        keys = self.sources[name]
        if len(keys) > 1 and any(keys.values()):
            return dict(revert_weight_conversion(self._library, {name: tensor}))
        if any(keys.values()):
            (tensor,) = revert_weight_conversion(self._library, {name: tensor}).values()
        return dict.fromkeys(keys, tensor)

    def _converted(self, name: str, pattern: str) -> Tensor:
        converter = deepcopy(next(c for c in self._converters if pattern in c.source_patterns))
        for key, how in self.sources[name].items():
            converter.add_tensor(name, key, how, partial(self.read_stored, key))
        tensor = converter.convert(name, model=self._library, config=self._library.config)[name]
        return tensor[0] if isinstance(tensor, list) else tensor


def _open(path: Path) -> Any:
    return safe_open(path, "pt")
