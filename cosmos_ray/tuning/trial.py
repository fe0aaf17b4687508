"""One trial as Ray Tune runs it: the driver of an ordinary run, in places that Tune reserves."""

import contextlib
import json
import os
import queue
import threading
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.storage import locate
from cosmos_ray.storage.lease import Lease

if TYPE_CHECKING:
    from cosmos_ray.controller.loop import RunResult
    from cosmos_ray.controller.plan import Plan
    from cosmos_ray.progress import Progress

POLL_S = 0.25


class TrialDriver(tune.Trainable):
    """Each of Tune's steps returns the news since the last one, while a thread drives the run."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        # One request for all roles, so that no trial holds a part while it waits for the rest.
        return tune.PlacementGroupFactory([{}, *config["bundles"]])

    def setup(self, config: dict[str, Any]) -> None:
        self._order, self._places = config, ray.util.get_current_placement_group()
        self._news: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._drive, daemon=True)
        self._thread.start()

    def step(self) -> dict[str, Any]:
        self._thread.join(POLL_S)
        done = not self._thread.is_alive()
        news = [self._news.get() for _ in range(self._news.qsize())]
        return {"done": done, "news": news, "actor": ray.get_runtime_context().current_actor}

    def ask_to_stop(self) -> None:
        self._stopping.set()

    def say(self, text: str) -> None:
        self._news.put(("say", text))

    def doing(self, activity: str) -> None:
        self._news.put(("doing", activity))

    def _drive(self) -> None:
        with self._telling_failure():
            self.doing("checking the recipe and its data")
            # These import torch. Here that does not count as a wait for resources.
            from cosmos_ray.algorithms import algorithm_class
            from cosmos_ray.controller import driver
            from cosmos_ray.controller.reach import require_reach

            order = self._order
            held = Lease(locate(order["folder"]), order["token"])
            require_reach(ray.util.get_node_ip_address(), held, {})
            with contextlib.suppress(OSError):  # on this node, relative paths may lead nowhere
                os.chdir(locate(order["cwd"]))  # type: ignore[arg-type]
            values = json.loads(order["recipe"])
            recipe = algorithm_class(values["algorithm"]).recipe_type.model_validate(values)
            if (result := driver.run(recipe, self, self._launch)).finished:
                self._news.put(("finished", result.metrics))

    def _launch(self, plan: "Plan", progress: "Progress") -> "RunResult":
        from cosmos_ray.cluster.placement import Reservation
        from cosmos_ray.controller.plan import layout_for
        from cosmos_ray.controller.supervisor import supervise_in

        device, tell = self._order["device"], self._news.put
        places = Reservation(layout_for(plan.recipe, device), plan.recipe.cluster, self._places)
        return supervise_in(
            places, device, plan, progress, self._stopping, lambda record: tell(("record", record))
        )

    @contextlib.contextmanager
    def _telling_failure(self) -> Iterator[None]:
        """As news, since Tune would run a trial again that raised."""
        try:
            yield
        except (UserError, RunError, OSError) as error:
            self._news.put(("failed", str(error)))
        except (Exception, SystemExit):  # noqa: BLE001
            self._news.put(("failed", traceback.format_exc()))
