"""Whether a node sees what the run needs, asked before any role starts there."""

import time

from cosmos_ray import extras
from cosmos_ray.config.policy import EpisodeRecipe
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.engine_check import engine_of
from cosmos_ray.controller.plan import Plan, algorithm_of
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.roles import RolloutSpec
from cosmos_ray.simulators.cases import require_installed
from cosmos_ray.storage import locate
from cosmos_ray.storage.lease import Lease

SETTLE_S = 10.0  # a network file system may show a new file late


def require_extras(recipe: Recipe, on_gpus: bool) -> None:
    """Of this process, where the actors will have its libraries."""
    if isinstance(recipe, EpisodeRecipe):
        require_installed(recipe.simulator)
    specs = algorithm_of(recipe).roles()
    for name, spec in specs.items() if on_gpus else ():
        if isinstance(spec, RolloutSpec) and engine_of(spec, specs, "cuda") == "vllm":
            extras.require("vllm", "The engine vllm", f"set {name}.engine=transformers")


def needs_of(plan: Plan) -> tuple[Lease, dict[str, str]]:
    assert plan.lease is not None
    resumed = {"rl.resume": str(plan.resume.folder)} if plan.resume else {}
    return plan.lease, plan.local_files | resumed


def require_reach(node: str, lease: Lease, files: dict[str, str]) -> None:
    """Runs on that node."""
    deadline = time.monotonic() + SETTLE_S
    while not lease.is_held():
        if time.monotonic() > deadline:
            raise UserError(
                f"job.output_dir: the node {node} does not see the run's folder {lease.folder}. "
                "Use an s3:// URL, or a file system that all nodes share."
            )
        time.sleep(0.5)
    for what, path in files.items():
        if not locate(path).exists():
            remedy = "" if path.endswith(".py") else "on S3, "
            raise UserError(
                f"{what}: the node {node} has no {path}. Put it {remedy}in the --working-dir of "
                "`ray job submit`, or on a file system that all nodes share."
            )
