"""All that a sample's result depends on, as hashes: a rerun skips it only if they are the same."""

import json
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import xxhash

from cosmos_ray.config.controls import HINTS
from cosmos_ray.inference import guardrails, inputs
from cosmos_ray.inference.jobs import OF_THE_GENERATOR, Job, Setup
from cosmos_ray.models.adapter_files import CONFIG
from cosmos_ray.models.source import is_local, sampled_digest
from cosmos_ray.storage import Place, locate, names_in

_PARTS = ("transformer", "vae", "sound_tokenizer", "text_tokenizer", "vision_encoder", "scheduler")
_OF_A_MODEL = (".safetensors", ".json", ".jinja")
# What a file holds counts, not where it lies: each Ray job unpacks its files somewhere else.
_PLACES: dict[str, Any] = {hint: {"control_path"} for hint in HINTS} | dict.fromkeys(
    (
        *("extra", "model", "output_dir", "defaults_file", "prompt_path", "negative_prompt_file"),
        *("vision_path", "sound_path", "action_path"),
    ),
    True,
)


class Fingerprints:
    def __init__(self, setup: Setup) -> None:
        self._setup, self.identity = setup, cache(inputs.identity)

    def __call__(self, job: Job) -> dict[str, str]:
        """One for each input file, and one for all else."""
        files = {role: self.identity(source) for role, source in job.sample.inputs.items()}
        hashed = {role: v if v == inputs.MISSING else _hash(v) for role, v in files.items()}
        return hashed | {"settings": _hash(self._settings(job))}

    def _settings(self, job: Job) -> list[Any]:
        sample, settings = job.sample, self._setup.settings
        fields = sample.model_dump(mode="json", exclude=_PLACES, exclude_defaults=True)
        parts = [self._shared, fields]
        if job.tower == "generator":
            parts.append(settings.model_dump(include=OF_THE_GENERATOR))
        else:
            parts.append(settings.max_model_len)
        if sample.prompt_upsampling:
            template = settings.upsampler.template
            parts.append(settings.upsampler.model_dump(exclude={"template"}))
            parts.append(template and self.identity(template))
        if self._setup.adapted == job.tower:
            parts.append(self._adapter)
        return parts

    @cached_property
    def _shared(self) -> Any:
        source, settings = self._setup.card.source, self._setup.settings
        model: Any = [source.path, source.revision]
        if "://" in source.path or is_local(source):
            folder = locate(source.path)
            model = [_files_of(each) for each in (folder, *(folder / part for part in _PARTS))]
        checks = self._setup.guarded and guardrails.fingerprint(settings.guardrails)
        return [model, settings.dtype, settings.quantization_method, checks]

    @cached_property
    def _adapter(self) -> Any:
        place = locate(str(self._setup.settings.adapter_path))
        if place.is_file():
            return [_file(place), self.identity(str(place.parent / CONFIG))]
        return _files_of(place)


def _hash(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _files_of(folder: Place) -> dict[str, str]:
    return {name: _file(folder / name) for name in names_in(folder) if name.endswith(_OF_A_MODEL)}


def _file(file: Place) -> str:
    return sampled_digest([file]) if isinstance(file, Path) else inputs.identity(str(file))
