"""Where a trainer's weights started, which an export needs for what the checkpoint leaves out."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cosmos_ray.config.generator import GeneratorSettings
from cosmos_ray.config.policy import PolicySettings
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.errors import UserError
from cosmos_ray.models.source import (
    PIPELINE_INDEX,
    fingerprint,
    index_weights,
    model_folder,
    whole_folder,
)
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.storage import Place

ORIGIN = "origin.json"
START_PREFIX = "start_"  # of a starting model that was made in the run's folder


@dataclass(frozen=True)
class Origin:
    path: str
    revision: str | None
    fingerprint: str
    file_of: dict[str, str]  # each stored tensor's file
    is_pipeline: bool  # whether the folder has other parts, such as a generator's
    export: str  # "merged" or "adapter", unless the user asks otherwise
    part: str = ""  # the model's own folder in the pipeline's, if it has one
    keys: dict[str, list[str]] | None = None  # a policy's stored keys, by its model's names

    @classmethod
    def read(cls, folder: Place) -> "Origin":
        origin = cls(**json.loads((folder / ORIGIN).read_bytes()))
        for name in map(Path, origin.file_of.values()):
            if name.is_absolute() or ".." in name.parts:
                raise UserError(f"{folder / ORIGIN} names {name}, outside the export.")
        return origin

    def folder(self, moved_to: str | None) -> Path:
        """With all the pipeline's parts."""
        kind = GeneratorSettings if self.part else PolicySettings if self.keys else ModelSource
        source = kind(path=moved_to or self.path, revision=None if moved_to else self.revision)
        try:
            folder = whole_folder(source)
            if fingerprint(folder / self.part) == self.fingerprint:
                return folder
            reason = f"{source.path} has other weights."
        except UserError as error:
            reason = str(error).removeprefix("model.path: ")
        raise UserError(
            f"The export needs the weights that the run did not train, from {self.path}: {reason} "
            "Name that model's place with `cosmos-ray export --base`."
        )


def record_origin(folder: Path, spec: TrainerSpec, module: Any) -> None:
    model, source = spec.model, model_folder(spec.model)
    file_of, keys = module.layout() if model.is_policy else (index_weights(source), None)
    origin = Origin(
        model.path,
        model.revision,
        "" if getattr(model, "from_scratch", False) else fingerprint(source),
        file_of,
        bool(model.part) or (source / PIPELINE_INDEX).is_file(),
        spec.adapters.export,
        model.part,
        keys,
    )
    (folder / ORIGIN).write_text(json.dumps(asdict(origin)))
