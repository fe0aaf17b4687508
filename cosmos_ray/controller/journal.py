"""A run's record: step lines, metrics.jsonl, samples.jsonl, sample grids, TensorBoard and W&B."""

import contextlib
import html
import io
import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from tensorboardX import SummaryWriter

from cosmos_ray.config.sections import Recipe
from cosmos_ray.controller.link import Link
from cosmos_ray.controller.plan import Plan
from cosmos_ray.monitoring import grid
from cosmos_ray.protocols.batch import Metrics, Transcript
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.storage import Place, names_in, write_atomically

METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"
_ON_STEP_LINE = (
    "train/success_rate",
    "train/reward_mean",
    "train/loss_avg",
    "train/grad_norm",
    "train/kl_mean",
    "train/dpo_accuracy",
    "train/value_loss",
    "timer/e2e_step_s",
    "val/reward_mean",
    "val/loss_avg",
    "val/dpo_accuracy",
    "val/row_accuracy",
    "val/success_rate",
)


def step_line(step: int, max_steps: int, metrics: Metrics) -> str:
    def shown(value: float) -> str:
        return f"{value:+.3e}" if 0 < abs(value) < 1e-3 else f"{value:+.4f}"

    fields = [f"{name} {shown(metrics[name])}" for name in _ON_STEP_LINE if name in metrics]
    return "  ".join([f"step {step:4d}/{max_steps}", *fields])


def read_records(path: Place) -> Iterator[dict[str, Any]]:
    """Leaves out a line that a kill cut short."""
    if path.is_file():
        with io.TextIOWrapper(path.open("rb"), "utf-8", "replace") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    yield json.loads(line)


class Journal:
    def __init__(self, plan: Plan, link: Link) -> None:
        """Records after the plan's checkpoint are dropped: those steps are about to be redone."""
        recipe, self._folder = plan.recipe, plan.desk
        self._max_steps, self._link = recipe.rl.max_steps, link
        first_new = plan.first_step + 1 if plan.resume else 0
        for name in (METRICS, SAMPLES):
            kept = [r for r in read_records(plan.folder / name) if r["step"] < first_new]
            write_atomically(self._folder / name, "".join(map(_line, kept)))
        for name in names_in(plan.folder / grid.FOLDER):
            if (step := grid.step_of(name)) is not None and step >= first_new:
                (plan.folder / grid.FOLDER / name).unlink()
        self.last: Metrics = {}
        for record in read_records(self._folder / METRICS):
            self.last = record
        self._board = SummaryWriter(str(self._folder / "tensorboard"), purge_step=first_new)
        self._wandb = (
            _start_wandb(recipe, plan.desk) if recipe.job.wandb_mode != "disabled" else None
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._board.close()
        if self._wandb:
            self._wandb.finish()

    def log(self, step: int, metrics: Metrics) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.last = {"step": step, "time": time.time()} | finite
        self._append(METRICS, [self.last])
        self._link.progress.say(step_line(step, self._max_steps, metrics))
        self._link.logged(self.last)
        for name, value in finite.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()
        if self._wandb:
            self._wandb.log(self.last)

    def show(self, step: int, split: str, transcripts: Sequence[Transcript]) -> None:
        records: list[dict[str, Any]] = [
            {"step": step, "split": split} | vars(each) for each in transcripts
        ]
        for record in records:
            record["reward"] = record["reward"] if math.isfinite(record["reward"]) else None
            del record["frames"]
        if transcripts and transcripts[0].frames is not None:
            for record, box in zip(records, self._draw(step, split, transcripts), strict=True):
                record |= {"grid": grid.file_name(split, step), "box": box}
        elif transcripts:
            blocks = [
                f"{t.prompt}\n--- reward {t.reward:g} ---\n{t.completion}" for t in transcripts
            ]
            page = "\n\n".join(f"<pre>{html.escape(block)}</pre>" for block in blocks)
            self._board.add_text(f"{split}/samples", page, step)
        self._append(SAMPLES, records)

    def _draw(self, step: int, split: str, samples: Sequence[Transcript]) -> list[grid.Box]:
        picture, boxes = grid.draw(samples)
        path, draft = self._folder / grid.file_name(split, step), self._folder / ".grid.tmp"
        path.parent.mkdir(exist_ok=True)
        picture.save(draft, "PNG")
        draft.replace(path)  # the report and the upload read it from another thread
        self._board.add_image(f"{split}/samples", np.asarray(picture), step, dataformats="HWC")
        if self._wandb:
            import wandb

            self._wandb.log({"step": step, f"{split}/samples": wandb.Image(str(path))})
        return boxes

    def _append(self, name: str, records: Sequence[dict[str, Any]]) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.writelines(map(_line, records))


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, ensure_ascii=False).encode(errors="replace").decode() + "\n"


def _start_wandb(recipe: Recipe, folder: Path) -> Any:
    import wandb

    run = wandb.init(
        project=recipe.job.project,
        name=recipe.job.name,
        id=f"{seed_for(recipe.job.output_dir):x}",
        resume="allow",
        mode=recipe.job.wandb_mode,
        dir=folder,
        config=recipe.model_dump(mode="json"),
        settings=wandb.Settings(silent=True, console="off"),
    )
    run.define_metric("*", step_metric="step")
    return run
