"""Cosmos3 checkpoints with tiny random weights, saved by Diffusers, and ways to run them."""

import json
import shutil

import diffusers
import numpy as np
import torch
from safetensors.torch import load_file

from cosmos_ray.cli import generate
from cosmos_ray.cli.main import parse
from cosmos_ray.inference.batch import driver
from cosmos_ray.inference.batch.plan import make_plan
from cosmos_ray.inference.batch.worker import Worker
from cosmos_ray.inference.samples.files import read_entries
from cosmos_ray.storage import locate
from tests import vision
from tests.support import Transcriber

SIGMAS = [1.0, 0.9375, 5 / 6, 0.625]
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 288}
SHAPE |= {"rope_axes_dim": [6, 5, 5], "rope_theta": 100.0}
SHAPE |= {"latent_channel": 4, "patch_latent_dim": 16, "action_gen": True, "action_dim": 32}
VARIANTS = {
    "nano": {"sound_gen": True, "sound_dim": 4},
    "edge": {"hidden_act": "relu2", "qk_norm_for_text": False, "use_und_k_norm_for_gen": True},
    "distilled": {},
    "causal": {},
}


def write_checkpoint(folder, variant, reasoner=None):
    """`reasoner` is the folder of a tiny one, whose text tower the checkpoint then shares."""
    torch.manual_seed(1)
    transformer = diffusers.Cosmos3OmniTransformer(**SHAPE | VARIANTS[variant])
    for name, parameter in transformer.named_parameters():
        if parameter.dim() == 1:  # ones and zeros would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
        elif name.startswith("action_proj"):
            parameter.data = 0.1 * torch.randn_like(parameter)
    if reasoner:
        shutil.copytree(reasoner, folder, dirs_exist_ok=True)
        text = load_file(reasoner / "transformer/diffusion_pytorch_model.safetensors")
        own = {name: tensor for name, tensor in text.items() if name not in vision.GENERATOR}
        assert not transformer.load_state_dict(own, strict=False).unexpected_keys
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True
    )
    if variant == "distilled":
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    diffusers.Cosmos3OmniPipeline(
        transformer,
        vision.byte_tokenizer(vision.TEMPLATE),
        _vae(),
        scheduler,
        _sound_tokenizer() if variant == "nano" else None,
        enable_safety_checker=False,
        default_use_system_prompt=variant != "edge",
        use_native_flow_schedule=variant == "edge",
    ).save_pretrained(folder)
    if variant == "distilled":
        (folder / "modular_model_index.json").write_text(json.dumps({"distilled_sigmas": SIGMAS}))
    if variant == "causal":
        regime = {"chunking": {"size": 1, "history": 1, "clip_frames": 9}, "sigmas": SIGMAS}
        (folder / "cosmos_ray_regime.json").write_text(json.dumps(regime))
    return folder


def _vae():
    return diffusers.AutoencoderKLWan(
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.1, -0.2, 0.3, 0.0],
        latents_std=[0.5, 1.5, 0.8, 1.2],
        in_channels=12,
        out_channels=12,
        patch_size=2,
        is_residual=True,
        scale_factor_spatial=16,
        scale_factor_temporal=4,
    )


def _sound_tokenizer():
    return diffusers.Cosmos3AVAEAudioTokenizer(
        vocoder_input_dim=4,
        dec_dim=2,
        dec_c_mults=(1,) * 5,
        enc_dim=4,
        enc_intermediate_dim=8,
        enc_latent_dim=8,
        enc_num_blocks=1,
    )


def footage(frames, width, height, seed=0):
    """Blocks of colour that drift to the right."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3))
    still = blocks.astype(np.uint8).repeat(8, 0).repeat(8, 1)[:height, :width]
    return np.stack([np.roll(still, 2 * frame, axis=1) for frame in range(frames)])


def write_samples(path, *samples):
    path.write_text("".join(json.dumps(sample, default=str) + "\n" for sample in samples))
    return path


def plan_of(*words, dry=False, progress=None):
    arguments = parse(["generate", *map(str, words)])
    settings, entries = generate.settings_from(arguments), read_entries(arguments.input_files)
    flags = generate.sample_flags(arguments)
    return make_plan(settings, entries, flags, progress or Transcriber(), dry)


def in_process(shift, batches, progress):
    worker = Worker(shift, torch.device("cpu"), progress)
    for batch in batches:
        yield from worker.run(batch)


def run(*words, progress=None):
    """`cosmos-ray generate` without Ray: each sample's status by its name."""
    progress = progress or Transcriber()
    outcomes = driver.run(plan_of(*words, progress=progress), progress, in_process)
    return {outcome.label: outcome.status for outcome in outcomes}


def result_in(folder):
    return json.loads((locate(str(folder)) / "sample_outputs.json").read_bytes())
