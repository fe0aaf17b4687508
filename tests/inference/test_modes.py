"""What Diffusers' pipeline cannot do, and what must not change a sample."""

import json
import shutil
import wave
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import get_3d_mrope_ids_vae_tokens
from peft import LoraConfig
from PIL import Image
from safetensors.torch import save_file

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.inference.generator import generator_in, open_studio
from cosmos_ray.inference.modes import vision
from cosmos_ray.inference.modes.scene import read_scene
from cosmos_ray.inference.modes.wording import wording_of
from cosmos_ray.models.cosmos3.model import Cosmos3Flow
from cosmos_ray.protocols.flow import flat
from cosmos_ray.video import write_video
from tests.cosmos3 import footage, plan_of, write_samples

pytestmark = pytest.mark.runs

BASE = {"prompt": "A cart", "seed": 1, "num_steps": 4, "width": 48, "height": 32, "num_frames": 9}
UNSIZED = {"width": None, "height": None, "num_frames": None}
WAM = UNSIZED | {"model_mode": "wam", "vision_path": "a.png", "action_chunk_size": 4}
FP8 = ("--quantization-method", "fp8")
MIXED = [
    {"num_frames": 1, "num_steps": 6, "prompt": "A longer prompt than the others"},
    {"enable_sound": True, "guidance_interval": [800, 1000]},
    {"vision_path": "a.png", "width": 64, "guidance": 1},
    WAM | {"domain_name": "umi"},
    {"depth": {"control_path": "a.mp4"}, "num_video_frames_per_chunk": 5, "normalize_cfg": True},
    {"model_mode": "image2image", "vision_path": "a.png"} | UNSIZED,
]


class Bench:
    def __init__(self, folder, checkpoint):
        self.folder, self.checkpoint = folder, checkpoint

    def load(self, samples, *flags, device="cpu"):
        file = write_samples(self.folder / "samples.jsonl", *(BASE | each for each in samples))
        plan = plan_of("-i", file, "-o", "out", "--checkpoint-path", self.checkpoint, *flags)
        self.card = plan.setup.card
        generator = generator_in(open_studio(plan.setup, torch.device(device)))
        return generator, [read_scene(job.sample, job.sample.inputs) for job in plan.jobs]

    def make(self, samples, *flags, device="cpu"):
        generator, scenes = self.load(samples, *flags, device=device)
        return generator.generate(scenes)


@pytest.fixture
def bench(tmp_path, cosmos3):
    for seed, name in enumerate("ab"):
        Image.fromarray(footage(1, 100, 70, seed)[0]).save(tmp_path / f"{name}.png")
        write_video(tmp_path / f"{name}.mp4", footage(9, 48, 32, seed), 10, 10)
        with wave.open(str(tmp_path / f"{name}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((9000 * np.sin(np.arange(16000) / (3 + seed))).astype("<i2").tobytes())
    return Bench(tmp_path, cosmos3("nano"))


def gap(first, second):
    return float((first.latents.cpu() - second.latents.cpu()).abs().max())


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(bench):
    generator, scenes = bench.load([*MIXED, MIXED[0] | {"seed": 2}])
    together = generator.generate(scenes)
    for scene, result in zip(scenes, together, strict=True):
        (alone,) = generator.generate([scene])
        assert gap(alone, result) < 1e-4
        assert result.action is None or np.abs(alone.action - result.action).max() < 1e-4
        assert result.sound is None or np.abs(alone.sound.wave - result.sound.wave).max() < 1e-4
    assert gap(together[0], together[-1]) > 0.5


def test_the_text_tower_runs_once_and_branches_share_each_pass(bench):
    generator, scenes = bench.load([{}, {"seed": 2}])
    layer, rows = generator._studio.parts.transformer.layers[0], {"text": [], "generator": []}
    for name, mlp in (("text", layer.mlp), ("generator", layer.mlp_moe_gen)):
        mlp.register_forward_hook(lambda _, x, __, name=name: rows[name].append(len(x[0])))
    generator.generate(scenes)
    assert len(rows["text"]) == 1
    assert rows["generator"] == [2 * 2 * (3 * 1 * 2)] * 4  # samples, branches, tokens; by step
    assert "sound" not in vars(generator._studio.parts)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [(), ("--enable-cpu-offload",), ("--enable-layerwise-offload", "--no-use-torch-compile")],
)
def test_compiling_graphs_and_offload_change_nothing(bench, flags):
    torch.backends.cudnn.allow_tf32 = False
    found = bench.make(MIXED, "--dtype", "float32", *flags, device="cuda")
    for ours, plain in zip(found, bench.make(MIXED), strict=True):
        assert gap(ours, plain) < 1e-4


def error(ours, exact):
    return float((ours.latents.cpu() - exact.latents).norm() / exact.latents.norm())


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [(), FP8, (*FP8, "--enable-layerwise-offload")])
def test_bf16_kernels_and_fp8_stay_near_the_exact_sample(bench, fp8):
    pairs = zip(bench.make(MIXED, *fp8, device="cuda"), bench.make(MIXED), strict=True)
    errors = [error(*pair) for pair in pairs]
    print(errors)
    assert max(errors) < (0.25 if fp8 else 0.08)


def test_fp8_changes_a_sample_a_little_and_only_where_it_can_run(bench):
    assert 1e-3 < error(*bench.make([{}], *FP8), *bench.make([{}])) < 0.25
    for flags in (("--backend", "diffusers"), ("--dp-shard-size", 2)):
        with pytest.raises(UserError, match="fp8 needs --backend fast, and whole weights"):
            bench.load([{}], *FP8, *flags)


def stock_velocity(library, job, x, timestep):
    """One pass of Diffusers' transformer over a row's text, context and tracks."""
    row, start = job.row, len(job.row.text) + 15000
    places, inputs, at = [torch.arange(len(row.text)).expand(3, -1)], {}, len(row.text)
    latents = [track.clean for track in row.context] + row.split(x)
    for track, values in zip((*row.context, *row.tracks), latents, strict=True):
        seen = track.kind == "vision"
        shape = (len(track.noisy), *((-(-s // 2) for s in values.shape[2:]) if seen else (1, 1)))
        ids, end = get_3d_mrope_ids_vae_tokens(*shape, start, True, track.fps, 24, 4 if seen else 1)
        places.append(ids)
        start = end if track in row.context else start
        tokens = torch.arange(at, at := at + ids.shape[1]).view(shape[0], -1)
        frames = torch.tensor(track.noisy).nonzero().flatten()
        for key, value in {
            "tokens": values[None] if seen else values,
            "token_shapes": shape,
            "noisy_frame_indexes": frames,
            "sequence_indexes": tokens.flatten(),
            "mse_loss_indexes": tokens[frames].flatten(),
            "timesteps": torch.full((tokens[frames].numel(),), timestep),
        }.items():
            inputs.setdefault(f"{track.kind}_{key}", []).append(value)
    joined = ("sequence_indexes", "loss_indexes", "timesteps")
    inputs = {k: torch.cat(v) if k.endswith(joined) else v for k, v in inputs.items()}
    text = {"input_ids": torch.tensor(row.text), "text_indexes": torch.arange(len(row.text))}
    sizes = {"und_len": len(row.text), "sequence_length": at, "return_dict": False}
    positions = torch.cat([each.float() for each in places], 1)
    return library(**text, **sizes, **inputs, position_ids=positions)[0][-1][0]


@pytest.mark.parametrize(
    "fields",
    [MIXED[-1], {"model_mode": "audio_image2video", "vision_path": "a.png", "sound_path": "a.wav"}],
)
@torch.no_grad()
def test_modes_without_a_pipeline_are_the_stock_transformers_arithmetic(bench, fields):
    generator, (scene,) = bench.load([fields])
    job = next(vision.make(scene, generator._studio))
    library, row = generator._studio.parts.transformer, job.row
    free = flat([track.free() for track in row.tracks])
    x = torch.where(free, torch.randn(len(free)), flat([track.clean for track in row.tracks]))
    flow = Cosmos3Flow(library)
    found = flow.velocity(x, torch.full((row.frames,), 0.7), flow.condition([row]))
    expected = stock_velocity(library, job, x, 700.0)
    assert expected.std() > 0.1
    torch.testing.assert_close(row.split(found)[0], expected, rtol=0, atol=1e-4)


def test_gradients_through_both_towers_are_the_stock_transformers(bench):
    generator, (scene,) = bench.load([MIXED[-1]])
    with torch.no_grad():
        job = next(vision.make(scene, generator._studio))
    library, row = generator._studio.parts.transformer.requires_grad_(True), job.row
    flow, x = Cosmos3Flow(library), torch.randn(row.tracks[0].clean.numel())
    ours = flow.velocity(x, torch.full((row.frames,), 0.7), flow.condition([row]))
    names, weights = zip(*library.named_parameters(), strict=True)
    found, expected = (
        torch.autograd.grad(each.square().mean(), weights, materialize_grads=True)
        for each in (ours, stock_velocity(library, job, x, 700.0))
    )
    assert expected[names.index("layers.0.self_attn.to_q.weight")].abs().max() > 1e-4
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def test_the_system_prompt_is_left_out_if_the_model_was_trained_so(bench):
    (scene,) = bench.load([{}])[1]
    assert "videos" in wording_of(scene, bench.card).system
    bench.checkpoint = shutil.copytree(bench.checkpoint, bench.folder / "copy")
    trained = {"model": {"config": {"vlm_config": {"use_system_prompt": False}}}}
    (bench.checkpoint / "config.json").write_text(json.dumps(trained))
    (fast,), (stock,) = bench.make([{}]), bench.make([{}], "--backend", "diffusers")
    assert wording_of(scene, bench.card).system is None
    assert gap(fast, stock) < 1e-4


def test_an_edit_follows_its_picture_and_has_its_size(bench):
    first, second = bench.make([MIXED[-1], MIXED[-1] | {"vision_path": "b.png"}])
    assert first.frames.shape == (1, 64, 96, 3)
    assert gap(first, second) > 1e-3


def test_a_video_follows_its_sound_and_keeps_it(bench):
    first, second = bench.make([{"vision_path": "a.png", "sound_path": f"{n}.wav"} for n in "ab"])
    assert gap(first, second) > 1e-3
    assert first.sound.wave.shape == (2, 18000)
    tone = 9000 / 2**15 * np.sin(np.arange(18000) / 9)
    assert np.abs(first.sound.wave[0] - tone)[100:].max() < 0.01


def test_a_declared_embodiment_has_its_width_and_its_own_layers(bench):
    (file := bench.folder / "arms.yaml").write_text("Hexa: {domain_id: 30, raw_action_dim: 12}")
    inline = {"domain_name": "other", "raw_action_dim": 12}
    samples = [{"domain_name": "hexa"}, inline | {"domain_id": 30}, inline | {"domain_id": 31}]
    named, same, other = bench.make([WAM | each for each in samples], "--embodiments", file)
    assert named.action.shape == (4, 12)
    assert (
        np.abs(named.action - same.action).max() < 1e-4 < np.abs(named.action - other.action).max()
    )


def test_actions_of_another_width_are_refused(bench):
    (bench.folder / "moves.json").write_text("[[1, 2, 3]]")
    fields = {"model_mode": "forward_dynamics", "action_path": "moves.json"}
    with pytest.raises(UserError, match="have 3 numbers, but av has 9"):
        bench.load([WAM | fields | {"domain_name": "av"}])
    assert len(bench.make([WAM | fields | {"domain_name": "libero"}])[0].frames) == 5


def test_guidance_outside_its_interval_is_none(bench):
    never, plain, guided = bench.make([{"guidance_interval": [0, 1]}, {"guidance": 1}, {}])
    assert gap(never, plain) < 1e-4 < gap(guided, plain)


def test_normalized_guidance_turns_the_velocity_but_keeps_its_length(bench):
    one_step = {"num_steps": 1, "negative_prompt": "Other words"}
    results = bench.make([one_step | f for f in ({"guidance": 1}, {}, {"normalize_cfg": True})])
    noise = torch.randn(results[0].latents.shape, generator=torch.Generator().manual_seed(1))
    plain, guided, normalized = (noise - result.latents for result in results)
    assert guided.norm() > 1.001 * plain.norm()
    torch.testing.assert_close(normalized, guided * plain.norm() / guided.norm(), atol=1e-4, rtol=0)


def test_the_edm_sampler_is_the_stock_schedulers(bench):
    fields = [{"sigma_max": 20}]
    (ours,), (stock,) = (
        bench.make(fields, "--sampler", "edm", "--backend", name) for name in ("fast", "diffusers")
    )
    assert gap(ours, stock) < 1e-4 < gap(ours, bench.make([{}], "--sampler", "edm")[0])


def test_the_step_cache_skips_what_the_stock_one_skips(bench):
    fields = [{"num_steps": 12, "negative_metadata_mode": "inverse", "shift": 1}]
    (exact,), (cached,) = bench.make(fields), bench.make(fields, "--diffusion-cache")
    pipeline = diffusers.Cosmos3OmniPipeline.from_pretrained(bench.checkpoint)
    pipeline.transformer.enable_cache(diffusers.SeaCacheConfig(threshold=0.35, residual_order=1))
    sizes = {key: BASE[key] for key in ("prompt", "width", "height", "num_frames")}
    noise = torch.Generator().manual_seed(1)
    stock = pipeline(**sizes, num_inference_steps=12, generator=noise, output_type="latent")
    assert gap(cached, replace(cached, latents=stock.video[0])) < 1e-4 < gap(cached, exact)


def test_tiles_decode_as_the_stock_vae_does(bench):
    fields = [{"width": 320, "height": 32, "num_frames": 1}]
    (whole,), (tiled,) = bench.make(fields), bench.make(fields, "--vae-tiling")
    (stock,) = bench.make(fields, "--vae-tiling", "--backend", "diffusers")
    assert np.abs(tiled.frames - stock.frames.astype(int)).max() <= 1
    assert np.abs(tiled.frames - whole.frames.astype(int)).max() > 1


@pytest.mark.parametrize("saved_by", ["diffusers", "peft"])
def test_an_adapter_acts_as_in_the_stock_pipeline(bench, saved_by):
    pipeline = diffusers.Cosmos3OmniPipeline.from_pretrained(bench.checkpoint)
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["add_q_proj", "to_add_out", "to_k"])
    config.init_lora_weights = False
    pipeline.transformer.add_adapter(config)
    folder = bench.folder / "adapter"
    if saved_by == "diffusers":
        pipeline.transformer.save_lora_adapter(folder)
    else:
        config.save_pretrained(folder)
        tensors = {
            f"base_model.model.{name.replace('.default', '')}": tensor
            for name, tensor in pipeline.transformer.state_dict().items()
            if "lora_" in name
        }
        save_file(tensors, folder / "adapter_model.safetensors")
    fields = [{"negative_metadata_mode": "inverse", "shift": 1}]
    (adapted,), (plain,) = bench.make(fields, "--adapter-path", folder), bench.make(fields)
    sizes = {key: BASE[key] for key in ("prompt", "width", "height", "num_frames")}
    noise = torch.Generator().manual_seed(1)
    stock = pipeline(**sizes, num_inference_steps=4, generator=noise, output_type="latent")
    assert gap(adapted, replace(adapted, latents=stock.video[0])) < 1e-4 < gap(adapted, plain)


def test_numbers_that_are_none_are_an_error(bench):
    generator, scenes = bench.load([{}])
    generator._studio.parts.transformer.proj_out.bias.data[0] = float("nan")
    with pytest.raises(RunError, match="NaN"):
        generator.generate(scenes)


def test_prompts_gain_their_metadata(bench):
    caption = {"subjects": ["cart"], "fps": 1, "duration": "9s"}
    _, scenes = bench.load(
        [
            {"prompt": caption, "num_frames": 49, "negative_prompt": "Blur."},
            {"prompt": f"```json\n{json.dumps(caption)}\n```", "num_frames": 1},
            {"duration_template": "{duration:.2f} s", "resolution_template": "{width} wide"}
            | {"negative_prompt": "Blur", "negative_prompt_keep_metadata": False},
        ]
    )
    video, image, own = (wording_of(scene, bench.card) for scene in scenes)
    size = {"subjects": ["cart"], "resolution": {"H": 32, "W": 48}, "aspect_ratio": "4,3"}
    assert json.loads(video.prompt) == size | {"fps": 24.0, "duration": "2s"}
    assert video.negative.startswith("Blur. ") and "32x48" in video.negative
    assert "not" not in video.negative
    assert json.loads(image.prompt) == size
    assert (own.prompt, own.negative) == ("A cart. 0.38 s. 48 wide", "Blur")
