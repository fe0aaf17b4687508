"""LoRA by PEFT, on a model that has no weights yet and may then be sharded."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, inject_adapter_in_model
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from cosmos_ray.config.training import AdapterSettings
from cosmos_ray.errors import UserError
from cosmos_ray.models.adapter_files import CONFIG, WEIGHTS, honoured_options
from cosmos_ray.models.library import linear_layers
from cosmos_ray.models.patterns import matches, matching
from cosmos_ray.models.source import read_json
from cosmos_ray.protocols.seeds import seed_for

_SAVED_PREFIX = "base_model.model."

Reader = Callable[[str, slice], Tensor]


def saved_name(name: str) -> str:
    """What PEFT's files call one of the adapter's parameters."""
    name = name.replace(".lora_magnitude_vector.default.weight", ".lora_magnitude_vector")
    return _SAVED_PREFIX + name.replace(".default.", ".")


class Adapter:
    def __init__(self, library: Any, targets: Sequence[str], options: dict[str, Any]) -> None:
        transposed = any(isinstance(library.get_submodule(name), Conv1D) for name in targets)
        self.config = LoraConfig(target_modules=list(targets), fan_in_fan_out=transposed, **options)
        self.targets, self.options = list(targets), options
        self._library = library
        self._file: Path | None = None
        before = set(map(id, library.parameters()))
        with init_empty_weights(include_buffers=False):
            inject_adapter_in_model(self.config, library, low_cpu_mem_usage=True)
        library.eval()
        self.shapes = {n: p.shape for n, p in library.named_parameters() if id(p) not in before}

    @classmethod
    def new(cls, library: Any, settings: AdapterSettings, frozen: Sequence[str]) -> Self:
        linear = linear_layers(library, usual=not settings.targets)
        if settings.targets:
            linear = matching(settings.targets, linear, "rl.adapters.targets", "linear layer")
        if not (linear := [name for name in linear if not matches(frozen, f"{name}.weight")]):
            raise UserError("rl.optimizer.freeze_keys leaves no layer for the adapter.")
        options = {"r": settings.rank, "lora_alpha": settings.alpha or 2 * settings.rank}
        options |= {"use_dora": settings.dora, "use_rslora": settings.rslora}
        return cls(library, linear, options)

    @classmethod
    def saved(cls, library: Any, folder: Path, setting: str = "rl.adapters.path") -> Self:
        options, shapes = _read_saved(folder, setting)
        layer_of = {key: key.removeprefix(_SAVED_PREFIX).partition(".lora_")[0] for key in shapes}
        linear = set(linear_layers(library))
        strays = [key for key, layer in layer_of.items() if layer not in linear]
        if strays or not shapes:
            raise UserError(
                f"{setting}: {strays[0] if shapes else 'the empty file'} in {folder} "
                "matches no linear layer of the model, other than its head. If the adapter is "
                "for this model, merge it with PEFT and use the result as the model."
            )
        adapter = cls(library, sorted(set(layer_of.values())), options)
        expected = {saved_name(name): list(shape) for name, shape in adapter.shapes.items()}
        for key in sorted(expected | shapes):
            if expected.get(key) != shapes.get(key):
                raise UserError(
                    f"{setting}: {key} has the shape {shapes.get(key)} in {folder}, but "
                    f"the model and {CONFIG} imply {expected.get(key)}."
                )
        adapter._file = folder / WEIGHTS
        return adapter

    def initial(self, name: str, rows: slice, seed: int, read_base: Reader) -> Tensor:
        """As PEFT starts an adapter, but the same on any number of ranks."""
        if self._file:
            with safe_open(self._file, "pt") as file:
                return file.get_slice(saved_name(name))[rows]
        layer, _, part = name.partition(".lora_")
        if part.startswith("magnitude"):
            return self._by_output(read_base(f"{layer}.weight", slice(None)))[rows].norm(dim=1)
        values = torch.zeros(self.shapes[name])
        if part.startswith("A"):
            bound = values.shape[1] ** -0.5
            generator = torch.Generator().manual_seed(seed_for(seed, "adapter", name))
            values.uniform_(-bound, bound, generator=generator)
        return values[rows]

    def merged(
        self, name: str, weight: Tensor, own: Callable[[str], Tensor], dtype: torch.dtype
    ) -> Tensor:
        """The base model's tensor `name` with the adapter, whose tensors `own` gives, folded in."""
        layer = name.removesuffix(".weight")
        if f"{layer}.lora_A.default.weight" not in self.shapes:
            return weight
        down, up = (own(f"{layer}.lora_{part}.default.weight").float() for part in "AB")
        scaling = self._library.get_submodule(layer).scaling["default"]
        total = torch.addmm(self._by_output(weight), up, down, alpha=scaling)
        if self.config.use_dora:
            magnitude = own(f"{layer}.lora_magnitude_vector.default.weight")
            total *= (magnitude / total.norm(dim=1))[:, None]
        return _rounded_fairly(self._by_output(total), dtype, seed_for("rounding", name))

    def _by_output(self, weight: Tensor) -> Tensor:
        return weight.float().T if self.config.fan_in_fan_out else weight.float()


def _rounded_fairly(weight: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """An adapter moves most weights by less than half a step of bf16, so rounding to the nearest
    value would undo much of it. Rounding up or down by chance keeps it, on average."""
    if dtype != torch.bfloat16:
        return weight.to(dtype)
    chance = torch.Generator(weight.device).manual_seed(seed)
    bits = torch.empty_like(weight, dtype=torch.int32).random_(2**16, generator=chance)
    return ((weight.view(torch.int32) + bits) & -(2**16)).view(torch.float32).to(dtype)


def _read_saved(folder: Path, setting: str) -> tuple[dict[str, Any], dict[str, list[int]]]:
    try:
        config = read_json(folder / CONFIG)
        with safe_open(folder / WEIGHTS, "pt") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in list(file.keys())}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{setting}: {folder} is not a PEFT adapter: {error}") from None
    return honoured_options(config, folder / CONFIG, setting), shapes
