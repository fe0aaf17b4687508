"""Reserve a layout's resources on the connected cluster."""

from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from cosmos_ray.cluster.actors import ActorGroup
from cosmos_ray.cluster.group import GroupFactory
from cosmos_ray.cluster.layout import Layout
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress


@contextmanager
def reserve(
    layout: Layout, settings: ClusterSettings, progress: Progress
) -> Iterator[GroupFactory]:
    """Yields what starts each role's actors in their reserved places."""
    timeout_s = settings.placement_timeout_s
    group = placement_group(layout.bundles, strategy="PACK")
    try:
        progress.doing("waiting for other work on the cluster to free resources")
        if not group.wait(timeout_s):
            free = ray.available_resources()
            raise UserError(
                f"The cluster stayed busy for cluster.placement_timeout_s={timeout_s:g}: "
                f"{free.get('CPU', 0):g} CPU and {free.get('GPU', 0):g} GPU are free, and the "
                f"run asks for {'; '.join(layout.describe())}."
            )
        yield lambda role, worker_class: ActorGroup(
            role, worker_class, layout.slots[role], group, settings.call_timeout_s
        )
    finally:
        remove_placement_group(group)
