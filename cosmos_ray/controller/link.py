"""What passes between a loop and whoever launched it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from cosmos_ray.checkpoint.store import Checkpoint
from cosmos_ray.controller.restarts import Restarts
from cosmos_ray.errors import Fault
from cosmos_ray.progress import Progress
from cosmos_ray.protocols.batch import Metrics


@dataclass(frozen=True)
class Link:
    progress: Progress
    restarts: Restarts
    stop: threading.Event = field(default_factory=threading.Event)  # save after this step, and end
    save: threading.Event = field(default_factory=threading.Event)  # cleared once it is done
    logged: Callable[[Metrics], None] = lambda record: None
    saved: Callable[[Checkpoint, Metrics], None] = lambda checkpoint, metrics: None

    def recover(self, fault: Fault, how: str) -> None:
        """Count and announce a recovery, or raise if there have been too many."""
        self.restarts.admit(fault)
        self.progress.say(f"warning: {fault} {how}")
