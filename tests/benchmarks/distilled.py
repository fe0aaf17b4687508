"""Judge a run of distill/quickstart: python -m tests.benchmarks.distilled RUN [PICTURE]."""

import itertools
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from cosmos_ray.inference.generator import generator_in, open_studio
from cosmos_ray.inference.modes.scene import read_scene
from tests.cosmos3 import plan_of, write_samples
from tests.support import ROOT

WORLD = runpy.run_path(ROOT / "recipes/data/sliding_shapes.py")
WORDS = itertools.product(WORLD["COLOURS"], WORLD["SHAPES"], WORLD["WAYS"])
PROMPTS = [f"a {colour} {shape} moving {way}" for colour, shape, way in WORDS]
CASES = {
    "teacher, 24 guided steps": ("teacher", {}),
    "teacher, 4 guided steps": ("teacher", {"num_steps": 4}),
    "teacher, 4 steps": ("teacher", {"num_steps": 4, "guidance": 1}),
    "teacher, 24 steps at guidance 3": ("teacher", {"guidance": 3}),
    "teacher, 4 steps at guidance 3": ("teacher", {"num_steps": 4, "guidance": 3}),
    "teacher, 24 guided steps, 33 frames": ("teacher", {"num_frames": 33}),
    "consistent, 4 steps": ("consistent", {}),
    "distilled, 4 steps": ("matched", {}),
    "distilled, 4 steps, 33 frames": ("matched", {"num_frames": 33}),
}


def videos(checkpoint, fields, seeds):
    """As `generate` makes them, before it compresses them."""
    asked = [{"prompt": prompt, "seed": at} | fields for at, prompt in enumerate(PROMPTS * seeds)]
    with tempfile.TemporaryDirectory() as folder:
        file = write_samples(Path(folder, "samples.jsonl"), *asked)
        flags = ["--checkpoint-path", checkpoint, "--no-use-torch-compile"]
        plan = plan_of("-i", file, "-o", folder, *flags)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    scenes = [read_scene(job.sample, {}) for job in plan.jobs]
    return [each.frames for each in generator_in(open_studio(plan.setup, device)).generate(scenes)]


def measure(run, picture=None, seeds=8):
    """By case, the mean score and its standard error."""
    scores, made = {}, {}
    for name, (stage, fields) in CASES.items():
        made[name] = videos(Path(run, "stages", stage), fields, seeds)
        each = list(map(WORLD["fidelity"], made[name], PROMPTS * seeds))
        scores[name] = statistics.fmean(each), statistics.stdev(each) / len(each) ** 0.5
        print(f"{name:<36} {scores[name][0]:.3f} ± {scores[name][1]:.3f}", flush=True)
    if picture:
        names = [*list(CASES)[:3], list(CASES)[-1]]
        side_by_side({name: made[name][: len(PROMPTS) : 5] for name in names}).save(picture)
    return scores


def side_by_side(columns):
    """A line for each video, of its every fourth frame."""
    panels = []
    for name, own in columns.items():
        framed = [np.pad(v[::4], [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=80) for v in own]
        grid = np.concatenate([np.concatenate(list(frames), axis=1) for frames in framed])
        panel = Image.fromarray(np.pad(grid, [(26, 0), (0, 12), (0, 0)], constant_values=255))
        ImageDraw.Draw(panel).text((2, 4), name, "black", ImageFont.load_default(15))
        panels.append(np.asarray(panel))
    return Image.fromarray(np.concatenate(panels, axis=1))


if __name__ == "__main__":
    measure(*sys.argv[1:])
