"""The small files of a checkpoint in NVIDIA's layout, checked. Needs no torch."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from cosmos_ray.config.base import Section, Text
from cosmos_ray.config.validate import checked, under
from cosmos_ray.errors import UserError, blamed_on
from cosmos_ray.models.source import read_json

T = TypeVar("T", bound=BaseModel)

CONFIG, PROCESSOR = "config.json", "processor_config.json"
STATISTICS, IDS = "statistics.json", "embodiment_id.json"
LIBERO, NEW = "libero_sim", "new_embodiment"


class Arguments(Section):
    """The conventions' `family_args`."""

    backbone: Text | None = None  # its config and tokenizer, for a checkpoint that has no copy
    letterbox: bool | None = None  # pad pictures to squares; unset: as the checkpoint says


class Config(BaseModel):
    model_name: Text = "nvidia/Cosmos-Reason2-2B"
    model_revision: Text | None = None
    action_horizon: PositiveInt = 40
    max_action_dim: PositiveInt = 132
    max_state_dim: PositiveInt = 132
    state_history_length: PositiveInt = 1
    num_inference_timesteps: PositiveInt = 4
    max_num_embodiments: PositiveInt = 32
    use_alternate_vl_dit: bool = True


class Modality(BaseModel):
    modality_keys: Annotated[list[str], Field(min_length=1)]
    delta_indices: Annotated[list[int], Field(min_length=1)] = [0]
    action_configs: list[dict[str, Any]] | None = None
    sin_cos_embedding_keys: list[str] | None = None
    mean_std_embedding_keys: list[str] | None = None
    exclude_state: bool = False


class Modalities(BaseModel):
    video: Modality
    state: Modality
    action: Modality


class Processing(BaseModel):
    """With the defaults of NVIDIA's processor."""

    modality_configs: dict[str, dict[str, Any]] = {}
    use_percentiles: bool = False
    clip_outliers: bool = True
    use_relative_action: bool = False
    apply_sincos_state_encoding: bool = False
    exclude_state: bool = False
    formalize_language: bool = True
    use_albumentations: bool = False
    letter_box_transform: bool = False
    shortest_image_edge: PositiveInt | None = None
    crop_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    image_target_size: tuple[PositiveInt, PositiveInt] | None = None
    image_crop_size: tuple[PositiveInt, PositiveInt] | None = None

    @property
    def edge(self) -> int:
        return self.shortest_image_edge or (self.image_target_size or [256])[0]

    @property
    def crop(self) -> float:
        if self.crop_fraction is None and self.image_crop_size and self.image_target_size:
            return min(self.image_crop_size[0] / self.image_target_size[0], 1)
        return self.crop_fraction or 0.95


class Layout:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config = self.document(CONFIG)
        if config.get("type") == "groot":
            raise UserError(
                f"{folder} is in lerobot's own layout. GR00T-N1.7 is read in NVIDIA's, with a "
                f"{PROCESSOR} and a {STATISTICS}."
            )
        if (kind := config.get("model_type")) != "Gr00tN1d7":
            raise UserError(f"{folder} holds a {kind}. Of GR00T, only N1.7 (Gr00tN1d7) is read.")
        self.config = _checked(Config, config, self.path(CONFIG))
        settings = self.document(PROCESSOR).get("processor_kwargs")
        self.processing = _checked(Processing, settings, self.path(PROCESSOR), "processor_kwargs")
        self.statistics = self.document(STATISTICS)
        if not self.config.use_alternate_vl_dit:  # the other head attends to a batch's padding
            raise UserError(f"{self.path(CONFIG)}: use_alternate_vl_dit must be true.")
        if not self.processing.use_albumentations:  # NVIDIA and lerobot disagree on the other way
            raise UserError(f"{self.path(PROCESSOR)}: use_albumentations must be true.")

    def path(self, name: str) -> Path:
        """NVIDIA's trainer leaves the processor's files in a folder of their own."""
        inner = self.folder / "processor" / name
        return (
            inner if inner.is_file() and not (self.folder / name).exists() else self.folder / name
        )

    def document(self, name: str) -> dict[str, Any]:
        if not self.path(name).is_file():
            raise UserError(f"There is no {self.path(name)}, which a GR00T checkpoint needs.")
        return read_json(self.path(name))

    def modalities(self, tag: str) -> Modalities:
        found = self.processing.modality_configs.get(tag, {})
        return _checked(Modalities, found, self.path(PROCESSOR), "modality_configs", tag)

    def bounds(self, tag: str, kind: str) -> dict[str, np.ndarray]:
        """By group, in the model's order: [2, width], the numbers that it knows as -1 and 1."""
        names = ("q01", "q99") if self.processing.use_percentiles else ("min", "max")
        groups = {}
        for key in getattr(self.modalities(tag), kind).modality_keys:
            where = f"{self.path(STATISTICS)}: {tag}.{kind}.{key}"
            try:
                pair = np.array([self.statistics[tag][kind][key][name] for name in names], float)
            except (LookupError, TypeError, ValueError):
                pair = np.empty(0)
            if pair.ndim > 2:
                raise UserError(f"{where} has statistics for each step, which are not supported.")
            if pair.ndim < 2 or not pair.size or not np.isfinite(pair).all():
                raise UserError(
                    f"{where} needs {' and '.join(names)}: lists of finite numbers, of one length."
                )
            groups[key] = pair
        return groups


def arguments_of(values: Any) -> Arguments:
    return checked(Arguments, values, under("family_args"))


def tag_for(domain_name: str) -> str:
    name = domain_name.strip().lower()
    return LIBERO if name == "libero" else name


def _checked(kind: type[T], values: Any, origin: object, *within: str) -> T:
    with blamed_on(str(origin)):
        return checked(kind, values, under(*within))
