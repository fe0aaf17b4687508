"""What a server holds and allows: the `args` of a Serve config, and the flags of `serve`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from cosmos_ray.config.base import Section, Text, listed
from cosmos_ray.config.sampling import RewardSettings, RewardTerms
from cosmos_ray.config.validate import checked, dotted
from cosmos_ray.inference.guardrails import GuardrailSettings
from cosmos_ray.inference.settings import ModelOptions, flag
from cosmos_ray.inference.upsampling import UpsamplerSettings
from cosmos_ray.storage import locate

Endpoint = Literal["generate", "chat", "policy", "reward"]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]
Folder = Annotated[Text, AfterValidator(lambda text: str(locate(text, "a folder")))]
Host = Annotated[
    str,
    BeforeValidator(lambda text: str(text).strip().lower()),
    Field(pattern=r"^((\*\.)?[a-z0-9][a-z0-9_.-]*|\[[0-9a-f:]+\])(:\d{1,5})?$"),
]


class Limits(Section):
    body_mib: PositiveFloat = flag(64, "of a request, an upload or a file that a request names")
    pixels: PositiveInt = flag(2**21, "of a generated frame")
    frames: PositiveInt = flag(401, "of a generated video")
    steps: PositiveInt = flag(100, "of sampling")
    outputs: PositiveInt = flag(16, "num_outputs of one request")
    tokens: PositiveInt = flag(32768, "of an answer")
    prompt_characters: PositiveInt = flag(60_000, "of a generator's prompts together")
    input_pixels: PositiveInt = flag(2**24, "of a picture or a frame that is sent")
    input_frames: PositiveInt = flag(20_000, "of a video that is sent")
    items: PositiveInt = flag(256, "of /reward or /predict_batch; messages or media of a chat")
    queue: PositiveInt = flag(256, "unfinished requests for one endpoint of one model")

    @property
    def body_bytes(self) -> int:
        return int(self.body_mib * 2**20)


class AppSettings(Section):
    output_dir: Folder = Field(
        default="outputs/serve", validate_default=True, description="on the head node, or s3://"
    )
    keep_hours: PositiveFloat = flag(24, "older jobs and uploads are removed")
    keep_gib: PositiveFloat = flag(50, "beyond this, the oldest are removed")
    allowed_folders: Annotated[tuple[Folder, ...], listed()] = flag((), "that requests may read")
    allowed_hosts: Annotated[tuple[Host, ...], listed()] = flag((), "that requests' URLs may name")
    ui: bool | None = flag(None, "the web page at /ui; default: if Gradio is installed")
    gateways: PositiveInt = flag(1, "replicas that speak HTTP")
    start_timeout_s: PositiveFloat = flag(1800, "how long a request waits for a replica to start")
    stuck_timeout_s: PositiveFloat = flag(900, "a replica that makes no step for so long ends")
    device: Literal["auto", "cpu", "cuda"] = "auto"
    limits: Limits = Limits()


class Checkpoint(ModelOptions):
    checkpoint_path: Text
    revision: Text | None = flag(None, "of a checkpoint on the Hub")
    embodiments: Text | None = flag(None, "a JSON or YAML file that declares your own")
    guardrails: Annotated[
        GuardrailSettings, BeforeValidator(lambda on: {"enabled": on} if type(on) is bool else on)
    ] = GuardrailSettings()
    upsampler: UpsamplerSettings = UpsamplerSettings()


class Batching(Section):
    max_batch_size: PositiveInt | None = flag(None, "default: 16, and 64 for chat")
    batch_wait_timeout_s: NonNegativeFloat = flag(0.05, "how long a sample waits for another")


class ModelEntry(Section):
    setup: Checkpoint | None = None
    endpoints: Annotated[tuple[Endpoint, ...], listed()] = flag((), "default: by the checkpoint")
    watch: bool = flag(False, "swap in the checkpoint's files whenever they change")
    watch_interval_s: PositiveFloat = flag(5, "between looks")
    gpus: Annotated[float, Field(gt=0, le=1)] = flag(1, "of each GPU, shared by its endpoints")
    cpus: NonNegativeFloat = flag(0.1, "that Ray reserves for each rank of a replica")
    autoscaling_config: dict[str, Any] = {}
    user_config: Batching = Batching()
    world_size: PositiveInt | None = flag(None, "ranks of a generator's replica; default: 1")
    policy: dict[str, Any] = {}
    reward: RewardTerms = ()
    scoring: RewardSettings = RewardSettings()


class ServeSettings(Section):
    app: AppSettings = Field(default_factory=AppSettings)
    models: dict[Name, ModelEntry] = Field(min_length=1)


def read_settings(args: Mapping[str, Any], spelled: Callable[[str], str] = str) -> ServeSettings:
    """`spelled` turns a dotted key into what the user knows it as."""
    return checked(ServeSettings, args, lambda key: spelled(dotted(key)))
