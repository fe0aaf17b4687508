"""The sections of a recipe that trains a robot's policy."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from cosmos_ray.config.base import Device, Section
from cosmos_ray.config.clips import ClipData
from cosmos_ray.config.data import DataSource
from cosmos_ray.config.robot import PolicyOverrides, RobotData
from cosmos_ray.config.sampling import EngineSettings
from cosmos_ray.config.sections import (
    LoopSettings,
    MediaSettings,
    ModelSettings,
    Overlap,
    Recipe,
    ValidationSettings,
)
from cosmos_ray.config.simulator import Numbers, SimulatorSettings, as_ranges
from cosmos_ray.config.training import AdapterSettings, TrainerSettings

# A class variable in place of a field stops it being a key.


class PolicySettings(ModelSettings):
    is_policy: ClassVar[bool] = True
    media: ClassVar[MediaSettings] = MediaSettings()  # type: ignore[misc]

    from_scratch: bool = False


class Cosmos3PolicySettings(PolicySettings):
    """What planning puts in its place, on finding a pipeline."""

    is_policy: ClassVar[bool] = False
    part: ClassVar[str] = "transformer"


class PolicyTrainer(TrainerSettings):
    micro_batch_tokens: ClassVar[None] = None  # type: ignore[misc]
    share_prefixes: ClassVar[bool] = False  # type: ignore[misc]
    compile: ClassVar[bool] = False  # type: ignore[misc]

    micro_batch_size: PositiveInt = 32

    def token_budget(self, device: Device) -> int:
        return self.micro_batch_size  # each decision counts as one token


class PolicyLoop(LoopSettings):
    adapters: ClassVar[AdapterSettings] = AdapterSettings()  # type: ignore[misc]


class PolicyRecipe(Recipe):
    model: PolicySettings
    trainer: PolicyTrainer = PolicyTrainer()


class Demonstrations(ClipData):
    latent_cache: ClassVar[None] = None  # type: ignore[misc]

    robot: RobotData = RobotData()


class CaseData(Section):
    """Each task with each start."""

    workers: ClassVar[int] = 0  # nothing needs loading

    tasks: Numbers | None = None  # unset: all that the simulator is known to have
    starts: Numbers = tuple(range(10, 50))
    shuffle: bool = True


class CaseValidation(ValidationSettings):
    data: ClassVar[DataSource] = DataSource()  # type: ignore[misc]

    starts: Numbers = tuple(range(10))
    batch_size: PositiveInt = 1024
    seed: int = 0
    shown: Annotated[int, Field(ge=0, le=64)] = 0  # episodes in the report


class EpisodeSettings(PolicyLoop, Overlap):
    episodes_per_iteration: PositiveInt = 64
    minibatch_size: PositiveInt = 256  # decisions
    ppo_epochs: PositiveInt = 1
    noise_level: Annotated[float, Field(gt=0, le=5)] = 0.5
    policy_clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    mean_by_episode: bool = False
    validation: CaseValidation = CaseValidation()


class PolicyRolloutSettings(EngineSettings):
    threads: PositiveInt = 1  # the simulators need the cores at the same time
    batch_size: NonNegativeInt = 0


class EpisodeRecipe(PolicyRecipe):
    data: CaseData = CaseData()  # type: ignore[assignment]
    simulator: SimulatorSettings
    policy: PolicyOverrides = PolicyOverrides()
    rollout: PolicyRolloutSettings = PolicyRolloutSettings()
    rl: EpisodeSettings = EpisodeSettings()

    @model_validator(mode="after")
    def _held_out(self) -> Self:
        validation = self.rl.validation
        if validation.enabled and (both := sorted({*validation.starts} & {*self.data.starts})):
            raise ValueError(
                f"data.starts and rl.validation.starts both have {as_ranges(tuple(both)):.80}. "
                "Give each its own"
            )
        return self
