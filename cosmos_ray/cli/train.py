"""Run a recipe, or resume it where it stopped."""

import argparse
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cosmos_ray.errors import UserError
from cosmos_ray.progress import Console
from cosmos_ray.storage import Place, locate
from cosmos_ray.storage.workdir import in_ray_job

UNFINISHED = 75  # EX_TEMPFAIL

_LABELS = {
    "val/success_rate": "success",
    "val/reward_mean": "reward",
    "val/loss_avg": "loss",
    "val/dpo_accuracy": "share of pairs ranked rightly",
    "val/row_accuracy": "share of exact replies",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe",
        help="a shipped recipe, such as grpo/quickstart, a YAML file, or Cosmos-Framework's TOML",
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as rl.max_steps=10")
    parser.add_argument(
        "--dry-run", action="store_true", help="check the recipe and its data, and start nothing"
    )
    parser.add_argument(
        "--config-only", action="store_true", help="with --dry-run: open no data and no model"
    )
    parser.add_argument(
        "--gpu-memory-gib",
        type=float,
        metavar="N",
        help="with --dry-run: plan for cards of this size; default: this machine's, or 80",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.config_only and not arguments.dry_run:
        raise UserError("--config-only goes with --dry-run.")
    if (gib := arguments.gpu_memory_gib) is not None:
        if not arguments.dry_run or arguments.config_only:
            raise UserError("--gpu-memory-gib goes with --dry-run, and without --config-only.")
        if not 0 < gib < math.inf:
            raise UserError(f"--gpu-memory-gib must be above 0, not {gib:g}.")
    with Console() as console:
        from cosmos_ray.controller import stages
        from cosmos_ray.controller.plan import algorithm_of

        recipe = stages.load(arguments.recipe, arguments.overrides)
        if arguments.dry_run:
            stages.dry_run(recipe, console, arguments.config_only, gib)
            return 0
        result = stages.run_on_ray(recipe, console)
        if result.finished:
            for each in stages.recipes_of(recipe):
                folder = locate(each.job.output_dir)
                lines = _before_and_after(folder, algorithm_of(each).goal.metric)
                for line in [f"\nstage {folder.name}:"] * bool(
                    lines and each is not recipe
                ) + lines:
                    console.say(line)
            if advice := _advice(recipe.about.next_steps, result.output_dir, arguments):
                console.say("\n  ".join(["\nTry next:", *advice]))
    # Ray takes 0 for success, and KubeRay would not submit such a job again.
    return UNFINISHED if in_ray_job() and not result.finished else 0


def _advice(steps: Sequence[str], folder: Place, arguments: argparse.Namespace) -> list[str]:
    """A variation of the recipe as shipped would drop the user's own overrides, and is left out."""
    if isinstance(folder, Path) and folder.is_relative_to(Path.cwd()):
        folder = folder.relative_to(Path.cwd())
    return [
        step.replace("RUN", shlex.quote(str(folder)))
        for step in steps
        if not (arguments.overrides and f" train {arguments.recipe} " in step)
    ]


def _before_and_after(folder: Place, metric: str) -> list[str]:
    """The same held-out prompts, answered before training and at its end."""
    from cosmos_ray.controller.journal import METRICS, SAMPLES, read_records

    means = [r for r in read_records(folder / METRICS) if metric in r]
    if len(means) < 2 or means[0]["step"] != 0:
        return []
    first, last = means[0], means[-1]
    samples = [record for record in read_records(folder / SAMPLES) if record["split"] == "val"]
    after = {sample["prompt"]: sample for sample in samples if sample["step"] == last["step"]}
    lines = [
        f"Held-out {label}: {first[name]:.2f} before, {last[name]:.2f} after {last['step']} steps."
        for name, label in ({metric: metric} | _LABELS).items()
        if name in first and name in last
    ]
    if grids := {sample["step"]: sample["grid"] for sample in samples if "grid" in sample}:
        ends = {"before": grids.get(0), "after": grids.get(last["step"])}
        return lines + [f"  {when:<6} {folder / name}" for when, name in ends.items() if name]
    for before in samples:
        if before["step"] == 0 and before["prompt"] in after:
            lines += [f"\n  {_plain(before['prompt'])}", _answer("before", before)]
            lines.append(_answer("after", after[before["prompt"]]))
    return lines


def _answer(when: str, sample: dict[str, Any]) -> str:
    reward = "none" if sample["reward"] is None else f"{sample['reward']:.2g}"
    return f"    {when:<6} (reward {reward}): {_plain(sample['completion'])}"


def _plain(text: str) -> str:
    """One short line, without the control characters that a terminal would obey."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if len(line) <= 160 else f"{line[:75]} [...] {line[-75:]}"
