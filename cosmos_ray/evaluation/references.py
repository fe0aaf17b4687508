"""Pair what a sample made with its reference, in the same shape."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from cosmos_ray.errors import UserError
from cosmos_ray.inference import inputs
from cosmos_ray.inference.batch.records import name_of_copy
from cosmos_ray.inference.jobs import Job
from cosmos_ray.inference.samples.layers import GOLDEN_PATHS, named_file
from cosmos_ray.inference.samples.schema import ACTION_MODES, Sample
from cosmos_ray.progress import first_and_more
from cosmos_ray.storage import Place, locate, names_in
from cosmos_ray.video import read_frames

Pair = tuple[np.ndarray, np.ndarray]  # what was made, and its reference


def cautions(jobs: Sequence[Job]) -> Iterator[str]:
    """What can be told before the time goes into generating. Nothing is fetched."""
    lacking, missing = [], []
    for job in jobs:
        sample, extra = job.sample, job.sample.extra
        paths = [str(extra[key]) for key in GOLDEN_PATHS if extra.get(key)]
        paths += [sample.action_path] if sample.action_path and not paths else []
        missing += [p for p in paths if "://" not in p and not locate(p).is_file()]
        if not paths and extra.get("answer") is None and sample.model_mode != "wam":
            lacking.append(job.label)
    for names, text in ((lacking, "no reference or label for"), (missing, "no reference file")):
        if names:
            yield f"there is {text} {first_and_more(names)}"


def paired_frames(sample: Sample, folder: Place) -> Pair | None:
    key, acts = "extra.golden_vision_path", sample.model_mode in ACTION_MODES
    if not (source := (golden := sample.extra.get("golden_vision_path"))):
        if sample.model_mode not in ("forward_dynamics", "wam"):
            return None
        key, source = "vision_path", str(folder / name_of_copy("vision", str(sample.vision_path)))
    name = "vision.jpg" if "vision.jpg" in names_in(folder) else "vision.mp4"
    made = read_frames(str(folder / name), "the result", sample.num_frames if acts else None).frames
    with _readable(source, key) as path:
        reference = read_frames(path, key, len(made)).frames
        if len(reference) == 1 and not golden:
            return None  # only the first frame was given
        if len(reference) < (len(made) if acts else min(len(made), 2)):
            raise UserError(f"{key}: it ends after {len(reference)} of {len(made)} frames.")
        # Controls and the input may be shown to the left of the result.
        beside = sample.show_control_condition * len(sample.hints) + sample.show_input
        width = made.shape[2] // (1 + beside * bool(sample.hints))
        made = made[: len(reference), :, -width:]
        reference = _fitted(reference, sample, path, width, made.shape[1])
    if reference.shape != made.shape:
        sizes = [f"{each.shape[2]} x {each.shape[1]}" for each in (reference, made)]
        raise UserError(f"{key}: it comes to {sizes[0]}, not {sizes[1]}. Give it the input's size.")
    return made, reference


def paired_actions(sample: Sample, rows: list[list[float]] | None) -> Pair | None:
    golden = sample.extra.get("golden_action_path")
    key = "extra.golden_action_path" if golden else "action_path"
    if rows is None or not (source := golden or sample.action_path):
        return None
    with _readable(source, key) as path:
        made, reference = np.array(rows), inputs.read_actions(path, key)
    if reference[: len(made)].shape != made.shape:
        raise UserError(
            f"{key}: it has {len(reference)} rows of {reference.shape[1]} numbers, but the result "
            f"has {len(made)} of {made.shape[1]}."
        )
    return made, reference[: len(made)]


def _fitted(frames: np.ndarray, sample: Sample, path: str, width: int, height: int) -> np.ndarray:
    from cosmos_ray.inference.modes import scene  # these import torch and Diffusers
    from cosmos_ray.models.cosmos3 import fitting
    from cosmos_ray.models.cosmos3.codecs import as_frames

    if frames.shape[1:3] == (height, width):
        return frames
    if sample.model_mode in ACTION_MODES:
        canvas = scene.read_scene(sample, {"vision": path})
        pixels, *sides = fitting.on_canvas(frames, canvas.width, canvas.height)
        across, down = (max(side // 16, 1) * 16 for side in sides)
        return as_frames(pixels[:, :, :down, :across])
    stretches = sample.model_mode == "image2image" and not (sample.width or sample.hints)
    if stretches and (picture := fitting.for_editing(frames[0])).shape[:2] == (height, width):
        return picture[None]
    return fitting.covering(frames, width, height)


@contextmanager
def _readable(source: object, key: str) -> Iterator[str]:
    if not isinstance(source, str):
        raise UserError(f"{key}: {source!r:.80} is not a path.")
    if not inputs.is_url(source):
        yield str(named_file(source, key))
        return
    with TemporaryDirectory(prefix="cosmos-ray-") as scratch:
        yield str(inputs.fetch(source, Path(scratch) / "download", key))
