"""What a replica asks of the model that it holds, whichever endpoint that is."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from cosmos_ray.errors import Fault, UserError
from cosmos_ray.inference.inputs import suffix_of
from cosmos_ray.inference.jobs import Failure
from cosmos_ray.inference.layout import Layout
from cosmos_ray.progress import Progress
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.messages import Done, Event, Order, Refusal, Started

if TYPE_CHECKING:
    import torch

log = logging.getLogger("cosmos_ray.serving")


@dataclass(eq=False)
class Ticket:
    request: Any
    since: float  # when it was first sent, to whichever replica
    tell: Callable[[Event], None]
    dropped: bool = False  # nobody listens any more
    version: str = ""
    began: float = 0.0

    def start(self, version: str, batch: int) -> None:
        self.version, self.began = version, time.monotonic()
        self.tell(Started(version, batch))

    def finish(self, value: Any) -> None:
        self.tell(Done(value, self.version, time.monotonic() - self.began))

    def fail(self, failure: Failure) -> None:
        if not failure.by_user:
            log.error(failure.stack_trace or failure.message)
        self.tell(Refusal(422 if failure.by_user else 500, failure.message))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A failure inside is this ticket's, and no other's."""
        try:
            yield
        except Fault:
            raise
        except Exception as error:  # noqa: BLE001
            self.fail(Failure.of(error))


@dataclass(frozen=True)
class Seat:
    """Where a model works."""

    device: "torch.device"
    gpus: float  # its share of the card
    batch: int
    progress: Progress
    layout: Layout


class Model:
    """Built with a `Served` and a `Seat`. All but `read` runs in one thread."""

    served: Served
    lingers = False  # whether a batch is worth waiting for
    keeps_its_version = False  # whether it is whole after a swap has failed

    @property
    def busy(self) -> bool:
        """Whether `work` has more to do, even without new tickets."""
        return False

    def choose(self, waiting: Sequence[Ticket]) -> list[Ticket]:
        """Those to start now. The oldest comes first."""
        raise NotImplementedError

    def work(self, tickets: Sequence[Ticket]) -> None:
        raise NotImplementedError

    def read(self, served: Served) -> Callable[[], None] | None:
        """Reads a new version, and returns what puts it in use. None if there is no room yet."""
        raise NotImplementedError


@contextmanager
def unpacked(order: Order) -> Iterator[tuple[Path, dict[str, str]]]:
    """A scratch folder, and the order's files in it by role."""
    with TemporaryDirectory(prefix="cosmos-ray-") as scratch:
        (inputs := Path(scratch, "inputs")).mkdir()
        files = {}
        for role, content in order.files.items():
            if not isinstance(content, bytes):
                import ray

                content = ray.get(content)
            (file := inputs / f"{role}{suffix_of(order.sample.inputs[role])[:8]}").write_bytes(
                content
            )
            files[role] = str(file)
        try:
            yield Path(scratch), files
        except UserError as error:
            raise UserError(str(error).replace(f"{inputs}/", "")) from None
