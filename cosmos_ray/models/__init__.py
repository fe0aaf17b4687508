"""Model families. Importing this package loads neither torch nor Transformers."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosmos_ray.config.clips import ClipData, SceneData
from cosmos_ray.config.policy import Demonstrations
from cosmos_ray.plugins import load_object

if TYPE_CHECKING:
    from cosmos_ray.config.data import DataSettings
    from cosmos_ray.config.sections import ModelSettings
    from cosmos_ray.protocols.model import Encoder, Model
    from cosmos_ray.protocols.roles import TrainerSpec

LANGUAGE = "cosmos_ray.models.language.model:LanguageModel"
GENERATOR = "cosmos_ray.models.cosmos3.trainable:Cosmos3Generator"
POLICY = "cosmos_ray.models.policies.trainable:TrainablePolicy"


def build_model(folder: Path, spec: TrainerSpec) -> Model:
    """The family's module for the checkpoint in `folder`, without weights."""
    if spec.robot:
        return load_object(POLICY, "")(folder, spec)
    usual = GENERATOR if spec.model.part else LANGUAGE
    return load_object(spec.model.family or usual, "model.family")(folder, spec)


def build_encoder(
    model: ModelSettings,
    data: DataSettings,
    rollout: Any = None,
    seed: int = 0,
    precision: str = "float32",
) -> Encoder:
    if isinstance(data, Demonstrations):
        windows = load_object(f"{__name__}.policies.windows:WindowEncoder", "")
        return windows(data.robot.conventions(), seed)
    if not isinstance(data, SceneData):
        return load_object(f"{__name__}.language.encoder:TokenEncoder", "")(model, data, rollout)
    kind = "encoder:SceneEncoder"
    if isinstance(data, ClipData):
        kind = "episodes:EpisodeEncoder" if data.robot else "clips:ClipEncoder"
    encoder = load_object(f"{__name__}.cosmos3.{kind}", "")(model, data, seed)
    encoder.precision = precision
    return encoder
