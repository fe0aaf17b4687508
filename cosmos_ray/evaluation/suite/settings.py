"""What `eval --suite` and `record` play, and who plays it. Each field is a flag."""

from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from cosmos_ray.config.base import Precision, Section, Text
from cosmos_ray.config.conventions import Client, Keys, Seed
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.config.simulator import Numbers, SimulatorSettings
from cosmos_ray.errors import UserError
from cosmos_ray.inference.settings import flag

OF_A_CLIENT = tuple(Client.model_fields)
_OF_A_CHECKPOINT = ("revision", "adapter_path", "dtype", "replicas")


class PlaySettings(Section):
    output_dir: Text
    checkpoint_path: Text | None = flag(None, "a policy: a Hub name, a folder, a run or s3://")
    policy_address: Text | None = flag(None, "or a served one, such as ws://127.0.0.1:8000")
    scripted: bool = flag(False, "or the simulator's own controller")
    tasks: Numbers | None = flag(None, "such as 0-4,7; default: all")
    starts: Numbers = flag(tuple(range(50)), "initial states, or seeds; default: 0-49")
    max_samples: PositiveInt | None = flag(
        None, "only the first so many cases, which cover the tasks evenly"
    )
    seed: Seed = flag(0, "of the policy's noise")
    revision: Text | None = flag(None, "of a checkpoint on the Hub")
    adapter_path: Text | None = flag(None, "a LoRA adapter, for a Cosmos3 policy")
    dtype: Precision | None = flag(None, "default: bfloat16 on a GPU, float32 on a CPU")
    replicas: PositiveInt = flag(1, "of the policy, each on its own GPU")
    batch_size: NonNegativeInt = flag(0, "episodes that step together; default: half a replica's")
    simulator: SimulatorSettings
    cluster: ClusterSettings = ClusterSettings()
    policy: dict[str, Any] = {}  # conventions

    @model_validator(mode="after")
    def _one_player(self) -> Self:
        if sum(map(bool, (self.checkpoint_path, self.policy_address, self.scripted))) != 1:
            raise UserError("Give one of --checkpoint-path, --policy-address and --scripted.")
        usable = OF_A_CLIENT if self.policy_address else ("image_height",)
        idle = [key for key in _OF_A_CHECKPOINT if not self.is_default(key)]
        idle += [key.replace("preset", "policy") for key in self.policy if key not in usable]
        if idle and not self.checkpoint_path:
            raise UserError(
                f"--{idle[0].replace('_', '-')} has no effect without --checkpoint-path."
            )
        return self


class EvalSettings(PlaySettings):
    videos: NonNegativeInt = flag(2, "how many of each task's starts are filmed")


class RecordSettings(PlaySettings):
    keys: Keys | None = flag(None, "those to record; default: all cameras and sensors")
    keep_failures: bool = flag(False, "record the episodes that fail too")
