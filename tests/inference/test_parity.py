"""Every mode that Diffusers has, against its pipeline from the same noise."""

import functools
import json

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition
from PIL import Image

from cosmos_ray.inference.generator import generator_in, open_studio
from cosmos_ray.inference.modes.scene import read_scene
from cosmos_ray.video import read_frames, write_video
from tests.cosmos3 import SIGMAS, footage, plan_of, write_samples

pytestmark = pytest.mark.runs

# Diffusers negates the metadata in the negative prompt.
COMMON = {"prompt": "A cart rolls.", "negative_prompt": "Blur", "negative_metadata_mode": "inverse"}
COMMON |= {"seed": 5, "num_steps": 3, "guidance": 2.5, "shift": 4, "fps": 12}
SMALL = {"width": 48, "height": 32}  # an odd count of latents across, which patches must pad
STOCK = {"prompt": "A cart rolls.", "negative_prompt": "Blur", "fps": 12.0}
STOCK |= {"num_inference_steps": 3, "guidance_scale": 2.5}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    Image.fromarray(footage(1, 70, 61)[0]).save(folder / "still.png")
    for seed, name in enumerate(("clip", "depth", "seg")):
        write_video(folder / f"{name}.mp4", footage(12, 48, 32, seed), 12, 10)
    write_video(folder / "large.mp4", footage(7, 410, 170), 12, 10)
    actions = np.random.default_rng(0).normal(size=(3, 9)).round(3)
    (folder / "actions.json").write_text(json.dumps(actions.tolist()))
    return folder


@pytest.fixture(scope="module", params=["fast", "diffusers"])
def ours(request, cosmos3, media, device):
    @functools.cache
    def generator(card_path, *flags):
        setup = plan(card_path, {}, *flags).setup
        return generator_in(open_studio(setup, torch.device(device)))

    def plan(checkpoint, fields, *flags):
        file = write_samples(media / "sample.json", fields)
        options = ("--backend", request.param, "--dtype", "float32", "--no-use-torch-compile")
        return plan_of("-i", file, "-o", "out", "--checkpoint-path", checkpoint, *options, *flags)

    def generate(variant, fields, *flags):
        sample = plan(cosmos3(variant), fields, *flags).jobs[0].sample
        return generator(cosmos3(variant), *flags).generate([read_scene(sample, sample.inputs)])[0]

    torch.backends.cudnn.allow_tf32 = False
    return generate


@pytest.fixture(scope="module")
def stock(cosmos3):
    @functools.cache
    def load(variant):
        pipeline = diffusers.Cosmos3OmniPipeline.from_pretrained(cosmos3(variant))
        pipeline.set_progress_bar_config(disable=True)
        if variant != "distilled":
            config = pipeline.scheduler.config
            pipeline.scheduler = type(pipeline.scheduler).from_config(config, flow_shift=4.0)
        return pipeline

    return load


def seeded():
    return torch.Generator().manual_seed(COMMON["seed"])


def images(path):
    return [Image.fromarray(frame) for frame in read_frames(str(path), "test").frames]


def assert_close(found, expected):
    found, expected = torch.as_tensor(found).cpu(), torch.as_tensor(expected)
    assert expected.std() > 1e-3
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def assert_same_pictures(result, video):
    assert result.frames.shape == video.shape
    assert np.abs(result.frames - 255 * video).max() < 0.53  # rounding, and 1e-4


def assert_matches(result, pipeline, **arguments):
    seen = []

    def keep(_pipeline, _step, _time, state):
        seen.append(state["latents"])
        return state

    output = pipeline(**arguments, generator=seeded(), output_type="np", callback_on_step_end=keep)
    assert_close(result.latents, seen[-1][0])
    assert_same_pictures(result, output.video)
    for found, expected in (
        (result.sound and result.sound.wave, output.sound),
        (result.action, output.action and output.action[0]),
    ):
        assert (found is None) == (expected is None)
        if expected is not None:
            assert_close(found, expected)


def modular(blocks, pipeline, **settings):
    built = blocks.init_pipeline()
    parts = {name: getattr(pipeline, name) for name in ("transformer", "vae", "text_tokenizer")}
    built.update_components(**parts, scheduler=pipeline.scheduler, **settings)
    built.disable_safety_checker()
    return built


@pytest.mark.parametrize("variant", ["nano", "edge"])
@pytest.mark.parametrize("mode", ["text2image", "text2video", "image2video", "video2video", "last"])
def test_pictures(ours, stock, media, variant, mode):
    own, theirs = {
        "text2image": ({"num_frames": 1}, {"num_frames": 1}),
        "text2video": ({}, {}),
        "image2video": ({"vision_path": "still.png"}, {"image": Image.open(media / "still.png")}),
        "video2video": ({"vision_path": "clip.mp4"}, {"video": images(media / "clip.mp4")}),
        "last": (
            {"vision_path": "clip.mp4"},
            {"video": images(media / "clip.mp4")},
        ),
    }[mode]
    both = SMALL | {"num_frames": 13}
    if mode == "last":
        both |= {"condition_video_keep": "last", "condition_frame_indexes_vision": [0, 2]}
    result = ours(variant, COMMON | both | own)
    assert_matches(result, stock(variant), **STOCK | both | theirs)


@pytest.mark.parametrize("start", [None, "still.png"])
def test_sound(ours, stock, media, start):
    both = SMALL | {"num_frames": 9, "enable_sound": True}
    result = ours("nano", COMMON | both | {"vision_path": start})
    assert_matches(result, stock("nano"), **STOCK | both, image=start and Image.open(media / start))


@pytest.mark.parametrize("variant", ["nano", "edge"])
@pytest.mark.parametrize(
    ("mode", "clip"),
    [("forward_dynamics", "clip.mp4"), ("inverse_dynamics", "large.mp4"), ("policy", "still.png")],
)
def test_actions(ours, stock, media, variant, mode, clip):
    own = {"model_mode": mode, "vision_path": clip, "action_path": "actions.json"}
    own |= {"domain_name": "av", "action_chunk_size": 8, "view_point": "wrist_view"}
    given = torch.tensor(json.loads((media / "actions.json").read_text()))
    action = CosmosActionCondition(
        mode, 8, "av", 256, given, video=images(media / clip), view_point="wrist_view"
    )
    assert_matches(ours(variant, COMMON | own), stock(variant), **STOCK, action=action)


@pytest.mark.parametrize(
    ("variant", "hints", "both"),
    [
        ("nano", ["depth"], {"num_video_frames_per_chunk": 5}),
        ("edge", ["depth"], {"num_video_frames_per_chunk": 17, "guidance_interval": [900, 1000]}),
        (
            "nano",
            ["seg", "depth"],
            {"num_video_frames_per_chunk": 9, "num_conditional_frames": 5}
            | {"num_first_chunk_conditional_frames": 2, "control_guidance_interval": [0, 900]},
        ),
    ],
)
def test_transfer(ours, stock, media, variant, hints, both):
    both = both | SMALL | {"control_guidance": 1.7}
    own = {hint: {"control_path": f"{hint}.mp4"} for hint in hints} | {"vision_path": "clip.mp4"}
    # Diffusers leaves the prompts as they are.
    own |= {
        f"{side}{name}_template": ""
        for side in ("", "inverse_")
        for name in ("duration", "resolution")
    }
    result = ours(variant, COMMON | both | own | {"emphasize_control_in_prompt": False})
    state = modular(diffusers.Cosmos3OmniBlocks(), stock(variant))(
        **STOCK | both,
        control_videos={hint: images(media / f"{hint}.mp4") for hint in hints},
        video=images(media / "clip.mp4"),
        generator=seeded(),
        output_type="np",
    )
    assert len(result.frames) == 12
    assert_close(result.latents, state.get("latents")[0])
    assert_same_pictures(result, state.get("videos"))


@pytest.mark.parametrize(("frames", "start"), [(1, None), (9, "still.png")])
def test_four_steps(ours, stock, media, frames, start):
    both = SMALL | {"prompt": "A cart rolls.", "num_frames": frames}
    result = ours("distilled", both | {"seed": COMMON["seed"], "vision_path": start})
    blocks = diffusers.Cosmos3DistilledBlocks()
    state = modular(blocks, stock("distilled"), distilled_sigmas=SIGMAS)(
        **both, image=start and Image.open(media / start), generator=seeded(), output_type="np"
    )
    assert_close(result.latents, state.get("latents")[0])
    assert_same_pictures(result, state.get("videos"))
