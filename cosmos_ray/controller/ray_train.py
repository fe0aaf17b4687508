"""The one loop inside a Ray Train `TorchTrainer`, whose workers are the trainer's ranks."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch

from cosmos_ray.checkpoint.store import Checkpoint
from cosmos_ray.cluster.actors import send_user_classes_whole
from cosmos_ray.cluster.group import Member
from cosmos_ray.cluster.ranks import RankGroup, Ranks
from cosmos_ray.config.base import Device
from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller import driver
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.loop import Loop, RunResult
from cosmos_ray.controller.plan import Plan, algorithm_of, load_recipe
from cosmos_ray.controller.reach import needs_of, require_reach
from cosmos_ray.controller.restarts import Restarts
from cosmos_ray.errors import UserError
from cosmos_ray.plugins import search_in, user_folders
from cosmos_ray.progress import Console, Progress
from cosmos_ray.protocols.batch import Metrics
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.storage.s3 import SCHEME
from cosmos_ray.storage.s3_client import PATIENCE


def train_in_worker(config: Mapping[str, Any]) -> None:
    context = ray.train.get_context()
    size, on_node = context.get_world_size(), context.get_local_world_size()
    ranks = Ranks(Member(context.get_world_rank(), size, on_node, ray.util.get_node_ip_address()))
    if ranks.member.rank:
        return ranks.follow()
    with Console() as console:
        driver.run(_recipe(config, size), console, partial(_lead, ranks))
    ranks.dismiss()


def _recipe(config: Mapping[str, Any], size: int) -> Recipe:
    if "recipe" not in config or config.keys() - {"recipe", "overrides"}:
        raise UserError('train_loop_config takes a "recipe", and a list of "overrides".')
    storage = ray.train.get_context().get_storage()
    if (kind := storage.storage_filesystem.type_name) not in ("local", "s3"):
        raise UserError(f"RunConfig.storage_path must be a path or an s3:// URL, not {kind}.")
    folder = SCHEME * (kind == "s3") + storage.experiment_fs_path
    # Ray Train decides where the run is, how many ranks it has, and which checkpoints stay.
    theirs = {"job.output_dir": folder, "trainer.workers": size, "rl.keep_model_last": 0}
    overrides = list(config.get("overrides", ()))
    if clashes := theirs.keys() & {each.partition("=")[0].lstrip("+") for each in overrides}:
        raise UserError(f"{min(clashes)}: under Ray Train, set it by RunConfig or ScalingConfig.")
    theirs["job.output_dir"] = json.dumps(folder, ensure_ascii=False)
    recipe = load_recipe(str(config["recipe"]), overrides + [f"{k}={v}" for k, v in theirs.items()])
    for role, spec in algorithm_of(recipe).roles().items():
        if not isinstance(spec, TrainerSpec):
            raise UserError(
                f"algorithm: {recipe.algorithm} needs {role} actors, which a TorchTrainer lacks. "
                "Run it with `cosmos-ray train`."
            )
    return recipe


def _lead(ranks: Ranks, plan: Plan, progress: Progress) -> RunResult:
    def on_all(function: Any, *args: Any) -> None:
        ranks.each(function, [args] * ranks.member.size)

    def saved(checkpoint: Checkpoint, metrics: Metrics) -> None:
        on_all(_report, metrics | {"step": checkpoint.manifest.step}, checkpoint.folder.name)

    device: Device = ray.train.torch.get_device().type
    if plan.recipe.cluster.device not in ("auto", device):
        raise UserError(
            f"cluster.device={plan.recipe.cluster.device} differs from ScalingConfig.use_gpu."
        )
    send_user_classes_whole()
    on_all(_prepare, user_folders(), os.environ[PATIENCE], needs_of(plan))
    link = Link(progress, Restarts(0), logged=partial(on_all, _report), saved=saved)
    return Loop(plan, device, link).run(partial(RankGroup, ranks))


def _prepare(member: Member, folders: list[str], patience: str, needs: Any) -> None:
    search_in(folders)
    os.environ[PATIENCE] = patience
    require_reach(member.address, *needs)


def _report(member: Member, metrics: Metrics, name: str | None = None) -> None:
    """Every rank must report. The checkpoint is in Ray Train's storage already."""
    storage, checkpoint = ray.train.get_context().get_storage(), None
    if name and member.rank == 0:
        path = Path(storage.experiment_fs_path, "checkpoints", name)
        checkpoint = ray.train.Checkpoint(str(path), storage.storage_filesystem)
    mode = ray.train.CheckpointUploadMode.NO_UPLOAD
    ray.train.report(metrics, checkpoint, checkpoint_upload_mode=mode)
