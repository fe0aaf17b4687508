"""The ranks of one replica. Its leader runs a function on all of them, and gets its own result."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from cosmos_ray.parallel.world import World

T = TypeVar("T")


class Crew:
    """A leader that is alone. `followers.py` has the crew of several ranks.

    As an argument of a later function, `world` and all that was kept stand for each rank's own.
    """

    size = 1
    world: "World | None" = None

    def call(self, function: Callable[..., T], *args: Any, **leaders: Any) -> T:
        """The ranks may wait for each other in it. Only the leader gets the keyword arguments."""
        return function(*args, **leaders)

    def keep(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `call`, but each rank keeps its result for as long as the caller keeps this one."""
        return function(*args)

    def read(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `keep`, for work that needs no other rank. It may run beside calls, and may fail."""
        return function(*args)

    def require_whole(self) -> None:
        """Raises a Fault if a call has failed, and may have left a rank waiting for ever."""


SOLO = Crew()
