"""How often a run may recover before it has to get somewhere."""

from collections import Counter
from dataclasses import dataclass, field

from cosmos_ray.errors import Fault, RunError


@dataclass
class Restarts:
    limit: int
    by_role: Counter[str] = field(default_factory=Counter)
    furthest: int = 0  # redone steps are no progress: the same fault may wait at their end
    stalled: int = 0

    def reach(self, step: int) -> None:
        if step > self.furthest:
            self.furthest, self.stalled = step, 0

    def admit(self, fault: Fault) -> None:
        if self.stalled >= self.limit:
            raise RunError(
                f"{fault} Giving up: cluster.max_restarts={self.limit} restarts have not taken "
                f"the run past step {self.furthest}. The same command resumes it."
            ) from None
        self.stalled += 1
        self.by_role[fault.role] += 1
