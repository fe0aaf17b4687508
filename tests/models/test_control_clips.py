import random
from collections import Counter

import numpy as np
import pytest
import torch

from cosmos_ray import excerpts
from cosmos_ray.algorithms.noising import Noising
from cosmos_ray.config.controls import Control
from cosmos_ray.config.generator import NoiseSettings
from cosmos_ray.errors import UserError
from cosmos_ray.inference.modes import transfer
from cosmos_ray.inference.modes.scene import read_scene
from cosmos_ray.inference.modes.studio import Studio
from cosmos_ray.inference.samples.files import read_entries
from cosmos_ray.inference.samples.resolve import Resolver
from cosmos_ray.inference.settings import ModelOptions
from cosmos_ray.models.cosmos3.controls import drawn
from cosmos_ray.models.cosmos3.layout import positions
from cosmos_ray.models.cosmos3.parts import Parts
from cosmos_ray.models.cosmos3.recorder import Raw, Recorder
from cosmos_ray.protocols.batch import Row
from cosmos_ray.protocols.model import MicroBatch
from tests.cosmos3 import footage, write_samples
from tests.models.test_clips import SMALL, counting, example_of, film, new, numbers, one, recorder  # noqa: F401

# ruff: noqa: F811
CPU = torch.device("cpu")


def files(**paths):
    return {name: {"type": "video", "path": str(path)} for name, path in paths.items()}


def noised(fields, count=1, **chances):
    micro = MicroBatch([Row(at, at) for at in range(count)], [fields] * count, CPU)
    return Noising(NoiseSettings(), 0, **chances)(micro)


@pytest.mark.runs
@pytest.mark.parametrize(
    ("variant", "frames", "caption"), [("nano", 5, "A cat."), ("edge", 1, '{"subjects": ["cat"]}')]
)
def test_training_asks_the_model_what_generate_does(
    new, cosmos3, tmp_path, variant, frames, caption
):
    paths = {
        role: str(film(tmp_path / f"{role}.mp4", footage(frames, 80, 56, seed)))
        for seed, role in enumerate(["vision", "depth", "wsm"])
    }
    sample = {"prompt": caption, "negative_prompt": "", "width": 64, "height": 32}
    sample |= {"vision_path": paths["vision"], "num_video_frames_per_chunk": 5}
    sample |= {name: {"control_path": paths[name]} for name in ("wsm", "depth")}
    sample |= {"blur": True, "edge": {"preset_edge_threshold": "very_high"}}
    sample |= {"fps": 24} if frames == 1 else {}  # as for any picture
    controls = ["wsm", "blur", "depth", {"name": "edge", "preset": "very_high"}]
    encoder = new(cosmos3(variant), width=64, height=32, controls=controls)
    (entry,) = read_entries([str(write_samples(tmp_path / "s.jsonl", sample))])
    (resolved,), _ = Resolver(encoder.card, {}, tmp_path, {}, "unipc")(entry)
    studio = Studio(Parts(encoder.card, torch.float32, CPU), ModelOptions())
    with torch.no_grad():
        job = next(transfer.make(read_scene(resolved, paths), studio))

    parts = files(depth=paths["depth"], wsm=paths["wsm"])
    fields = Recorder(studio.parts).prepare(
        one(encoder, paths["vision"], prompt=caption, controls=parts)
    )
    dropouts = [{}, {"control_dropout": 1}, {"caption_dropout": 1}]
    config = studio.parts.transformer.config
    for chances, theirs in zip(dropouts, [job.row, *(g.row for g in job.guides)], strict=True):
        (ours,) = noised(fields, **chances).rows
        assert ours.text == theirs.text and ours.tracks[0].noisy == theirs.tracks[0].noisy
        assert torch.equal(positions(ours, config), positions(theirs, config))
        for mine, other in zip(ours.context, theirs.context, strict=True):
            assert (mine.noisy, mine.fps) == (other.noisy, other.fps)
            torch.testing.assert_close(mine.clean, other.clean, atol=1e-5, rtol=0)
    assert len(job.row.context) == 4
    assert fields["cost"] == positions(job.row, config).shape[1]


def test_a_control_file_gets_the_frames_of_its_clip(new, tmp_path):
    clip = film(tmp_path / "a.mp4", counting(30), rate=30)
    larger = film(tmp_path / "b.mkv", counting(30).repeat(2, 1).repeat(2, 2), rate=16)
    encoder, starts = new(**SMALL, num_frames=5, fps=12, controls="depth"), set()
    more = {"controls": files(depth=larger), "windows": [{"start": 4, "end": 25}]}
    for key in range(3):
        fields = one(encoder, clip, key=key, **more)
        assert numbers({"media": fields["controls"][0]}) == numbers(fields)
        starts.add(numbers(fields)[0])
    assert len(starts) > 1
    assert encoder.fits(example_of(clip, **more)) and encoder.longest == fields["cost"] == 2 * 2


@pytest.mark.parametrize(
    ("name", "frames", "rate", "message"),
    [
        ("b.mp4", counting(8), 10, "has 8 frames, but its clip needs 9"),
        ("b.mkv", counting(8), 10, "has 8 frames, but its clip needs 9"),
        ("b.mp4", counting(18), 20, "has 18 frames at 20 fps, but its clip 9 frames at 10 fps"),
        ("b.mp4", counting(9).repeat(2, 1), 10, "is 32 x 32, which is not the shape of its clip"),
    ],
    ids=["short", "uncounted", "faster", "stretched"],
)
def test_a_control_of_something_else_is_refused(new, tmp_path, name, frames, rate, message):
    clip, parts = (
        film(tmp_path / "a.mp4", counting(9)),
        files(seg=film(tmp_path / name, frames, rate=rate)),
    )
    encoder, example = new(**SMALL, controls="seg"), example_of(clip, controls=parts)
    with pytest.raises(UserError, match=f"line 1: the seg control .*{name} {message}"):
        encoder.fits(example)
    assert message in encoder.encode(example, 0).skipped[0]


def test_a_control_need_only_reach_the_last_window_and_a_damaged_one_skips_its_row(new, tmp_path):
    clip, short = film(tmp_path / "a.mp4", counting(9)), film(tmp_path / "b.mp4", counting(5))
    encoder = new(**SMALL, controls="seg")
    example = example_of(clip, controls=files(seg=short), windows=[{"start": 0, "end": 4}])
    assert encoder.fits(example) and encoder.encode(example, 0).rows
    short.write_bytes(b"no video")
    assert encoder.fits(example) and "b.mp4" in encoder.encode(example, 0).skipped[0]


def test_each_control_is_cached_apart(new, recorder, tmp_path, monkeypatch):
    clip, usual = film(tmp_path / "a.mp4", footage(5, 32, 16)), {"latent_cache": str(tmp_path)}

    def row(*controls, depth=clip):
        return one(new(**SMALL, **usual, controls=controls), clip, controls=files(depth=depth))

    recorder.prepare(row())
    fields = row("edge", "depth")
    assert "media" not in fields
    made = recorder.prepare(fields)
    other = film(tmp_path / "b.mp4", counting(5))
    missed = row({"name": "edge", "preset": "low"}, "blur", "depth", depth=other)["controls"]
    assert all(isinstance(each, Raw) for each in (*fields["controls"], *missed))
    monkeypatch.delattr(excerpts.Reel, "frames")
    kept = row("edge", "depth")
    assert kept["cost"] == made["cost"] == 3 * 2
    for ours, first in zip(kept["controls"], made["controls"], strict=True):
        np.testing.assert_equal(vars(ours), vars(first))


def test_a_row_draws_at_least_one_control():
    controls = [
        Control(name="edge", preset=["low", "high"], chance=0.2),
        Control(name="seg", chance=0.6),
    ]
    rng = random.Random(0)
    draws = [drawn(controls, rng) for _ in range(4000)]
    shares = {names: count / 4000 for names, count in Counter(map(tuple, draws)).items()}
    # The 0.8 * 0.4 that drew none are shared out one to three.
    expected = {("edge",): 0.08 + 0.08, ("seg",): 0.48 + 0.24, ("edge", "seg"): 0.12}
    assert shares == pytest.approx(expected, abs=0.02)
    assert {each.get("edge") for each in draws} == {None, "low", "high"}


def test_dropout_takes_controls_from_some_rows_and_changes_nothing_else(new, recorder, tmp_path):
    clip = film(tmp_path / "a.mp4", footage(1, 32, 16))
    fields = recorder.prepare(one(new(**SMALL, controls=["edge", "blur"]), clip))
    always, some = noised(fields, 200), noised(fields, 200, control_dropout=0.25)
    counts = Counter(len(row.context) for row in some.rows)
    assert counts.keys() == {0, 2} and 35 <= counts[0] <= 65
    assert torch.equal(always.x, some.x) and all(row.context for row in always.rows)
