"""A checkpoint's `cosmos_ray_defaults.json`, in `generate` and in `serve`."""

import json
import shutil

import pytest
from PIL import Image

from cosmos_ray.errors import UserError
from cosmos_ray.serving.desk.admission import admit
from cosmos_ray.serving.messages import Order
from cosmos_ray.serving.settings import Limits
from cosmos_ray.serving.ui import form
from cosmos_ray.video import read_frames
from tests.cosmos3 import plan_of, result_in, run, write_samples
from tests.serving.server import Asked, bench, command, served
from tests.support import ROOT, Transcriber, train

OWN = {"width": 48, "height": 48, "num_frames": 9, "fps": 8}
OWN |= {"num_steps": 12, "guidance": 2, "shift": 3}


@pytest.fixture
def resolved(tmp_path):
    model = shutil.copytree(ROOT / "recipes/models/shapes", tmp_path / "model")

    def resolve(*flags, stored=None, **fields):
        if stored is not None:
            text = json.dumps(stored, indent=1)
            (model / "cosmos_ray_defaults.json").write_text(text, "utf-8-sig", newline="\r\n")
        file = write_samples(tmp_path / "a.jsonl", {"prompt": "a red circle"} | fields)
        words = "-i", file, "-o", tmp_path / "out", "--checkpoint-path", model, *flags
        return plan_of(*words).jobs[0].sample.model_dump()

    return resolve


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, OWN | {"model_mode": "text2video"}),
        ({"model_mode": "text2image"}, OWN | {"num_frames": 1}),
        (
            {"width": 64, "height": 32, "guidance": 1},
            OWN | {"width": 64, "height": 32, "guidance": 1},
        ),
        ({"seg": {"control_path": "a.jsonl"}}, {"num_video_frames_per_chunk": 9, "guidance": 3}),
        ({"resolution": 480}, OWN | {"width": 832, "height": 480}),
        ({"aspect_ratio": "1:1"}, OWN | {"width": 256, "height": 256}),
        ({"stored": {"Num-Frames": "1", "fps": None}}, {"model_mode": "text2image", "fps": 24}),
        ({"stored": {"resolution_template": ""}}, {"resolution_template": "", "width": 1280}),
    ],
)
def test_a_sample_wins_over_the_checkpoint_and_that_over_the_rest(resolved, asked, expected):
    sample = resolved(**asked)
    assert {key: sample[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"num_step": 3}, "Did you mean num_steps?"),
        ({"negative_prompt_file": "a.jsonl"}, "a checkpoint cannot set it"),
        ({"width": 50, "height": 48}, "width: .*multiple of 16"),
        ({"width": 48}, "both or neither"),
    ],
)
def test_a_mistake_names_the_file(resolved, stored, cause):
    with pytest.raises(UserError, match=rf"cosmos_ray_defaults\.json: .*{cause}"):
        resolved(stored=stored)


def test_diffusers_cannot_load_the_pixel_codec(resolved):
    with pytest.raises(UserError, match=r"pixel codec.*Use --backend fast"):
        resolved("--backend", "diffusers")


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quickstart")
    (folder / "train.json").write_text('{"count": 8, "seed": 0}')
    short = "rl.max_steps=2", "rl.batch_per_replica=2", "rl.validation.enabled=false"
    places = f"job.output_dir={folder}/run", f"data.path={folder}/train.json"
    return train("sft/world_quickstart", "cluster.device=cpu", *short, *places).output_dir


@pytest.mark.runs
def test_the_quick_starts_run_needs_only_a_prompt(quickstart, tmp_path):
    progress, out = Transcriber(), tmp_path / "out"
    prompt = {"prompt": "a red circle", "seed": 1}
    still = prompt | {"name": "still", "model_mode": "text2image"}
    file = write_samples(tmp_path / "a.jsonl", prompt | {"name": "moving"}, still)
    statuses = run("-i", file, "-o", out, "--checkpoint-path", quickstart, progress=progress)
    assert statuses == {"moving": "success", "still": "success"} and "warn" not in progress.text
    assert OWN.items() <= result_in(out / "moving")["args"].items()
    video = read_frames(str(out / "moving/vision.mp4"), "the video", 100)
    assert (video.frames.shape, video.fps) == ((9, 48, 48, 3), 8)
    assert Image.open(out / "still/vision.jpg").size == (48, 48)

    model = served(quickstart)
    body = form.request_of("m", form.modes_of(model)[0], prompt | {"resolution": ""}, "")
    admitted = admit(body, tmp_path / "job", [model], Limits(), None)
    with bench(model, "generate") as replica:
        made = Asked(replica, Order(admitted.samples[0], {})).value()
    assert made.files["vision.jpg"] == (out / "still/vision.jpg").read_bytes()
    assert (model.endpoints, admitted.warnings) == (("generate",), [])


@pytest.mark.slow
@pytest.mark.ray
def test_a_server_takes_the_quick_starts_run(quickstart, tmp_path):
    with command(tmp_path, "--checkpoint-path", quickstart) as client:
        result = client.ok("/generate", {"prompt": "a red circle moving left"})
        (tmp_path / "made.mp4").write_bytes(client.output(result))
        assert client.get("/ui/").ok
    assert read_frames(str(tmp_path / "made.mp4"), "the video", 100).frames.shape == (9, 48, 48, 3)
