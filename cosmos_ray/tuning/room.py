"""What a trial asks of the cluster, and how many fit side by side."""

from dataclasses import replace

from cosmos_ray.cluster.layout import Layout, shortfall
from cosmos_ray.cluster.placement import can_grow, choose_device, live_nodes
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.plan import layout_for
from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress
from cosmos_ray.tuning.search import Search

ON_CPUS = 2  # roles reserve far less of a CPU than they use


class Room:
    def __init__(self, search: Search, progress: Progress) -> None:
        self.device = choose_device(search.base.cluster, progress, "cluster.device=cuda")
        layout, trials = self.layout(search.base), search.settings.trials
        most = search.settings.parallel or (trials if self.device == "cuda" else ON_CPUS)
        self.parallel = min(most, trials)
        # If asked, trials wait in line for nodes that an autoscaler may add.
        while self.parallel > 1 and not (search.settings.parallel and can_grow()):
            if not self.lack(replace(layout, bundles=layout.bundles * self.parallel)):
                break
            self.parallel -= 1
        progress.say(f"device: {self.device}; trials at once: {self.parallel}, each with")
        progress.say("\n".join(f"  {line}" for line in layout.describe()))

    def layout(self, recipe: Recipe) -> Layout:
        layout = layout_for(recipe, self.device)
        if (short := self.lack(layout)) and not can_grow():
            raise UserError(short)
        return layout

    def lack(self, layout: Layout) -> str | None:
        return shortfall(layout, [node["Resources"] for node in live_nodes().values()])

    def cores(self) -> int | None:
        """Of each trial, where several on one node would each count on all of its cores."""
        cpus = [count for node in live_nodes().values() if (count := node["Resources"].get("CPU"))]
        if self.device == "cuda" or self.parallel == 1 or not cpus:
            return None
        return max(int(min(cpus) / self.parallel), 1)


def on_cores(recipe: Recipe, cores: int | None) -> Recipe:
    """Sets `threads` for the roles where the user has not."""
    sections = {
        name: section.model_copy(update={"threads": max(cores // (section.workers or 1), 1)})
        for name, section in recipe
        if cores and getattr(section, "threads", 0) is None
    }
    return recipe.model_copy(update=sections)
