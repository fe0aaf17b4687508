"""What is asked of a model's replica, and what it says back."""

from dataclasses import dataclass, field
from typing import Any

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.protocols.batch import Example, Messages


class Refusal(Exception):
    """A failure with its HTTP status. Between actors it is a value, so that none logs it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message

    def __str__(self) -> str:
        return self.message

    @property
    def retryable(self) -> bool:
        return self.status in (429, 503)


@dataclass(frozen=True)
class Order:
    """One sample. With `prompt_upsampling`, a chat replica answers it with the caption."""

    sample: Sample
    files: dict[str, Any]  # by role: bytes, or Ray's reference to them
    upsampled: str | None = None


@dataclass(frozen=True)
class Made:
    content: dict[str, Any]
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    sampling: Sampling
    seed: int
    stops: tuple[str, ...] = ()
    streamed: bool = False
    video_fps: float | None = None


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool
    prompt_tokens: int
    tokens: int


@dataclass(frozen=True)
class Hold:
    """Keeps one version of a policy on one replica, for as long as this request is open."""

    key: str
    version: str | None = None  # unset: the newest


@dataclass(frozen=True)
class Held:
    """Also the answer to `Describe`."""

    version: str
    conventions: Conventions
    address: tuple[str, int] = ("", 0)  # of its replica's line


@dataclass(frozen=True)
class Describe:
    pass


@dataclass(frozen=True)
class Act:
    """Answered with the robot's commands. With `libero`, as that HTTP protocol has them."""

    sent: tuple[dict[str, Any], ...]
    turn: int
    hold: str | None = None  # unset: by the newest version
    libero: bool = False


@dataclass(frozen=True)
class Score:
    # A completion and its ids, or else the files of a video's frames and its rate.
    samples: tuple[tuple[Example, str, list[int]] | tuple[Example, list[bytes], float], ...]
    step: int
    max_steps: int


@dataclass(frozen=True)
class Started:
    version: str
    batch: int


@dataclass(frozen=True)
class Step:
    done: int
    steps: int


@dataclass(frozen=True)
class Words:
    text: str


@dataclass(frozen=True)
class Done:
    value: Any
    version: str
    seconds: float  # from its start, without its wait


@dataclass(frozen=True)
class HandedBack:
    """It has waited a while, and another replica may have started since."""


Event = Started | Step | Words | Held | Done | HandedBack | Refusal
