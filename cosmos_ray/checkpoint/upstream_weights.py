"""Cosmos-Framework's tensors, from DCP or safetensors, into the files of Diffusers' transformer."""

import json
import math
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
import yaml
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cosmos_ray.budget import runs_within
from cosmos_ray.checkpoint.tensors import TensorReader, load_tensors
from cosmos_ray.config.upstream_names import diffusers_name
from cosmos_ray.errors import UserError
from cosmos_ray.models.patterns import matches
from cosmos_ray.models.source import WEIGHT_INDEX, shard_names
from cosmos_ray.progress import Progress, first_and_more
from cosmos_ray.storage import Place
from cosmos_ray.storage.copies import mirror

SHARD_VALUES = 2**30
MAX_HEADER_BYTES = MAX_CONFIG_BYTES = 2**24
_WEIGHTS = "diffusion_pytorch_model"
_OPTIONAL = {"action": "action_", "sound": "audio_"}  # upstream builds only those that it trains

Shape = tuple[int, ...]


class _Dcp:
    def __init__(self, folder: Place) -> None:
        self._folder = folder
        metadata = TensorReader(folder, foreign=True).read_metadata()
        self._entries: dict[str, Any] = dict(metadata.state_dict_metadata)
        self.shapes = {key: tuple(entry.size) for key, entry in self._entries.items()}
        for key, entry in self._entries.items():  # DCP would leave the gaps unset
            if sum(math.prod(chunk.sizes) for chunk in entry.chunks) < math.prod(entry.size):
                raise UserError(f"model.path: {folder} has only some ranks' parts of {key}.")

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        state = {
            key: torch.empty(self.shapes[key], dtype=self._entries[key].properties.dtype)
            for key in keys
        }
        load_tensors(state, self._folder, foreign=True)
        return state


class _Export:
    def __init__(self, folder: Place) -> None:
        index = mirror(folder, [WEIGHT_INDEX]) / WEIGHT_INDEX
        self._folder = folder
        self._file_of: dict[str, str] = {}
        self.shapes: dict[str, Shape] = {}
        for name in shard_names(index) if index.is_file() else ["model.safetensors"]:
            try:
                with (folder / name).open("rb") as file:  # only its header, since it may be on S3
                    size = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
                    header = json.loads(file.read(size))
                shapes = {k: tuple(v["shape"]) for k, v in header.items() if k != "__metadata__"}
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise UserError(f"model.path: cannot read {folder / name}: {error}") from None
            self.shapes |= shapes
            self._file_of |= dict.fromkeys(shapes, name)

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name in {self._file_of[key] for key in keys}:
            try:
                with safe_open(mirror(self._folder, [name]) / name, "pt") as file:
                    tensors |= {k: file.get_tensor(k) for k in keys if self._file_of[k] == name}
            except SafetensorError as error:
                raise UserError(f"model.path: cannot read {self._folder / name}: {error}") from None
        return tensors


class Network:
    """One of a checkpoint's networks, under Diffusers' names."""

    def __init__(self, folder: Place, ema: bool) -> None:
        self.folder = folder
        self._store = _Dcp(folder) if (folder / ".metadata").is_file() else _Export(folder)
        found: dict[str, dict[str, str]] = {"net": {}, "net_ema": {}, "": {}}
        for key in self._store.shapes:
            match = re.fullmatch(r"(?:model\.)?(net|net_ema)\.(.+)", key)
            found[match[1] if match else ""][diffusers_name(match[2]) if match else key] = key
        live, averaged, other = found.values()
        self.unused = [f"other tensors ({first_and_more(sorted(other))})"] if other else []
        if ema and averaged:
            self._keys, self.choice = live | averaged, "its EMA weights, net_ema.*"
            if lacking := sorted(live.keys() - averaged.keys()):
                self.choice += f", and net.* where it has no EMA ({first_and_more(lacking)})"
            self.unused += ["the weights in training, net.*"] * bool(live)
        else:
            self._keys = live
            self.choice = "net.*" if averaged else "its only weights, net.*"
            self.unused += ["the EMA weights, net_ema.*"] * bool(averaged)
        self.shapes = {name: self._store.shapes[key] for name, key in self._keys.items()}
        if not self.shapes.get("norm_moe_gen.weight"):
            raise UserError(
                f"model.path: {folder} is not a generator's weights: it has no "
                "net.language_model.model.norm_moe_gen.weight."
            )
        layers = {name.split(".")[1] for name in self.shapes if name.startswith("layers.")}
        self.size = (len(layers), self.shapes["norm_moe_gen.weight"][0])

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        tensors = self._store.read([self._keys[name] for name in names])
        return {name: tensors[self._keys[name]] for name in names}

    def lora_alpha(self) -> float:
        """The tensors do not say. An export's config does, and a run's, three folders up."""
        run = self.folder.parent.parent.parent
        for path in (self.folder / "config.json", run / "config.yaml"):
            try:
                with path.open(
                    "rb"
                ) as file:  # this loader builds nothing but text, whatever the tags
                    settings = yaml.load(file.read(MAX_CONFIG_BYTES), yaml.BaseLoader)
                return float(settings["model"]["config"]["lora_alpha"])
            except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
                continue
        raise UserError(
            f"model.path: {self.folder} has an adapter, and no config says its alpha. Write "
            '{"model": {"config": {"lora_alpha": ALPHA}}} to config.json there.'
        )


class Conversion:
    """Checks a network against the base's config when made, and reads it only to `write`."""

    def __init__(self, network: Network, config: dict[str, Any], reinit: Sequence[str]) -> None:
        self._network, self.config = network, config
        self.remarks: list[str] = []
        has, wanted = network.shapes, _shapes_of(config)
        differing = [name for name, shape in wanted.items() if has.get(name) != shape]
        self._fresh = [name for name in differing if matches(reinit, name)]
        if self._fresh:
            self.remarks.append(f"not read, but in model.reinit: {first_and_more(self._fresh)}")
        for kind, start in _OPTIONAL.items():
            held = any(name.startswith(start) for name in (*has, *self._fresh))
            if config.get(f"{kind}_gen") and not held:
                self.config = self.config | {f"{kind}_gen": False}
                self.remarks.append(f"it has no {kind} layers, so neither has this model")
        self._shapes = _shapes_of(self.config)
        if "lm_head.weight" not in has:  # the generator never uses it
            self._shapes.pop("lm_head.weight", None)
        self._adapted = self._adapted_layers()
        self._require(self._shapes | self._adapter_shapes())
        self.strays = sorted(has.keys() - self._shapes.keys() - self._adapter_shapes().keys())
        if extra := [name for name in self.strays if name.startswith("layers.")]:
            raise UserError(
                f"model.base has no place for {first_and_more(extra)} of {network.folder}. Name "
                "the model that it was trained from."
            )
        if self._adapted:
            self._alpha, count = network.lora_alpha(), len(self._adapted)
            self.remarks.append(f"folded in: its LoRA on {count} layers, alpha {self._alpha:g}")

    def write(self, folder: Path, progress: Progress) -> dict[str, str]:
        """Returns each tensor's file."""
        shards = list(runs_within(SHARD_VALUES, self._shapes, lambda n: math.prod(self._shapes[n])))
        file_of: dict[str, str] = {}
        for number, names in enumerate(shards, 1):
            progress.doing(f"converting {self._network.folder}: file {number} of {len(shards)}")
            part = f"-{number:05}-of-{len(shards):05}" * (len(shards) > 1)
            file_of |= dict.fromkeys(names, file := f"{_WEIGHTS}{part}.safetensors")
            save_file(self._tensors(names), folder / file, {"format": "pt"})
            shutil.copymode(folder / "config.json", folder / file)  # else only its owner may read
        if len(shards) > 1:
            index = json.dumps({"metadata": {}, "weight_map": file_of}, indent=2)
            (folder / f"{_WEIGHTS}.safetensors.index.json").write_text(index)
        return file_of

    def _adapted_layers(self) -> dict[str, tuple[str, str]]:
        """The adapter's two tensors, by the weight that they change."""
        layers = {name.partition(".lora_")[0] for name in self._network.shapes if ".lora_" in name}
        return {
            f"{layer}.weight": (f"{layer}.lora_A.weight", f"{layer}.lora_B.weight")
            for layer in sorted(layers)
            if len(self._shapes.get(f"{layer}.weight", ())) == 2
        }

    def _adapter_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, (down, up) in self._adapted.items():
            rank, (rows, columns) = (self._network.shapes.get(down) or (0,))[0], self._shapes[name]
            shapes |= {down: (rank, columns), up: (rows, rank)}
        return shapes

    def _require(self, shapes: dict[str, Shape]) -> None:
        has, folder = self._network.shapes, self._network.folder
        if missing := [name for name in shapes if name not in has and name not in self._fresh]:
            raise UserError(f"model.path: {folder} lacks {first_and_more(missing)}.")
        for name, shape in shapes.items():
            if name not in self._fresh and has[name] != shape:
                raise UserError(
                    f"model.path: {name} has the shape {has[name]} in {folder}, but {shape} in "
                    "model.base. Name the model that it was trained from."
                )

    def _tensors(self, names: list[str]) -> dict[str, Tensor]:
        stored = [name for name in names if name not in self._fresh]
        adapted = {name: self._adapted[name] for name in stored if name in self._adapted}
        tensors = self._network.read(stored + [part for pair in adapted.values() for part in pair])
        for name, pair in adapted.items():  # bf16 would round most of the change away
            down, up = (tensors.pop(part).float() for part in pair)
            tensors[name] = tensors[name].float().addmm(up, down, alpha=self._alpha / len(down))
        return tensors | {n: torch.zeros(self._shapes[n]) for n in names if n in self._fresh}


def _shapes_of(config: dict[str, Any]) -> dict[str, Shape]:
    with torch.device("meta"):
        library = diffusers.Cosmos3OmniTransformer.from_config(config)
    return {name: tuple(tensor.shape) for name, tensor in library.state_dict().items()}
