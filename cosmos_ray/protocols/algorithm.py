"""The seam between the one loop and each algorithm."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

from cosmos_ray.config.sections import Recipe
from cosmos_ray.protocols.batch import Batch, Metrics
from cosmos_ray.protocols.roles import Roles, RoleSpec


@dataclass(frozen=True)
class Goal:
    """The validation metric that picks the best checkpoint."""

    metric: str
    higher_is_better: bool
    scale: tuple[Any, ...] = ()  # the settings under which its values can be compared


class Algorithm(Protocol):
    recipe_type: ClassVar[type[Recipe]]

    def __init__(self, recipe: Any) -> None: ...

    @property
    def goal(self) -> Goal: ...

    @property
    def rows_per_step(self) -> int: ...

    def roles(self) -> dict[str, RoleSpec]: ...

    def collect(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        """Sample and score. It changes no weights, so it can be redone.

        With `rl.staleness` it runs in another thread, beside the `update` of an earlier step.
        """

    def update(self, roles: Roles, batch: Batch, step: int) -> Metrics: ...

    def validate(self, roles: Roles, rows: Batch, step: int) -> tuple[Batch, Metrics]:
        """Judge some held-out rows. Metrics are means over them, or else end in `_count`.

        Where `val/loss_avg` is over something else, such as tokens, `val/divisor_count` counts it.
        """


@runtime_checkable
class Audited(Protocol):
    """An algorithm may also check a step, once its weights are published."""

    def audit(self, roles: Roles, rows: Batch, batch: Batch, metrics: Metrics, step: int) -> None:
        """Raises if the run must not go on."""
