"""Time `cosmos-ray generate` against Diffusers on a GPU: python generate.py FOLDER [PART...].

FOLDER gets a random checkpoint of Cosmos3-Nano's shape, 33 GB. Each timed sample has new prompts
and the mode's default steps, so its time holds the whole text pass. The parts are exact, fp8 and
offload; by default all.
"""

import json
import multiprocessing
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import peer_diffusers as peer
import torch
import workloads as w
from diffusers import AutoencoderKLWan
from safetensors.torch import load_file

from cosmos_ray.cli.main import main as cosmos_ray

WAN = {"base_dim": 160, "decoder_base_dim": 256, "is_residual": True}
ERROR_CASE, ERROR_STEPS, SMALL_GPU_GIB = "image-256", 10, 24


def sample_for(case, name, **more):
    height, width, frames, prompt, negative = peer.CASES[case]
    rng = random.Random(name)
    texts = {"prompt": w.text(prompt, rng), "negative_prompt": w.text(negative, rng)}
    size = {"height": height, "width": width, "num_frames": frames}
    return texts | size | {"name": name, "seed": 0, **more}


def error_sample():
    stock = {"guidance": 6, "shift": 1, "negative_metadata_mode": "inverse"}
    return sample_for(ERROR_CASE, "error", num_steps=ERROR_STEPS, **stock)


def full_vae(pipeline):
    """Wan2.2's shape, where the peer's script has a tiny one."""
    config = {key: value for key, value in pipeline.vae.config.items() if key[0] != "_"}
    with torch.device(pipeline.device):
        return AutoencoderKLWan(**config | WAN).bfloat16()


def run_the_peer(folder):
    """Also saves its weights, and its latents in both precisions."""
    pipeline, fields = peer.pipeline(), error_sample()
    seconds = {case: peer.seconds_per_step(pipeline, case) for case in peer.CASES}

    def latents():
        return pipeline(
            **{key: fields[key] for key in ("prompt", "height", "width", "num_frames")},
            num_inference_steps=ERROR_STEPS,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        ).video[0].cpu()  # fmt: skip

    stock = {"seconds": seconds, "bfloat16": latents()}
    small, pipeline.vae = pipeline.vae, full_vae(pipeline)
    pipeline.save_pretrained(folder / "model", max_shard_size="5GB")
    pipeline.vae = small
    pipeline.transformer.float()
    torch.save(stock | {"float32": latents()}, folder / "stock.pt")


def generate(folder, name, samples, *flags):
    """Each sample's seconds without the VAE and with it, and the card's peak in GiB."""
    file, used, done = folder / f"{name}.jsonl", [0.0], threading.Event()
    file.write_text("".join(json.dumps(sample) + "\n" for sample in samples))

    def watch():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        while torch.cuda.is_available() and not done.wait(0.2):
            used.append(int(subprocess.check_output(query).split()[0]) / 1024)

    if "--gpu-memory-gib" in flags:  # polling would slow the timed run
        threading.Thread(target=watch, daemon=True).start()
    words = ["-i", file, "-o", folder / name, "--checkpoint-path", folder / "model", *flags]
    assert cosmos_ray(["generate", "--benchmark", "--debug", *map(str, words)]) == 0
    done.set()
    timers = json.loads((folder / name / "benchmark.json").read_text())["all"]
    pairs = zip(timers["generator.sampling"], timers["generator.batch"], strict=True)
    return dict(zip((sample["name"] for sample in samples), pairs, strict=True)), max(used)


def show(**result):
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in result.items()}
    print("RESULT", json.dumps(rounded), flush=True)


def compare(folder, part, *flags):
    stock, samples = torch.load(folder / "stock.pt"), []
    for case in peer.CASES:
        samples += [sample_for(case, f"warm-{case}", num_steps=2), sample_for(case, case)]
    launched = time.time()
    seconds, _ = generate(folder, part, [*samples, error_sample()], *flags)
    for case, theirs in stock["seconds"].items():
        steps = json.loads((folder / part / case / "sample_args.json").read_text())["num_steps"]
        ours, first_s = seconds[case][0] / steps, seconds[f"warm-{case}"][0]
        times = {"step_s": ours, "peer_step_s": theirs, "ratio": theirs / ours}
        show(
            part=part, case=case, **times, warm_up_s=first_s - 2 * ours, with_vae_s=seconds[case][1]
        )
    first = folder / part / samples[0]["name"] / "sample_outputs.json"
    show(launch_to_first_sample_s=first.stat().st_mtime - launched)
    exact, ours = stock["float32"], load_file(folder / part / "error/latents.safetensors")["vision"]
    errors = [float((each - exact).norm() / exact.norm()) for each in (ours, stock["bfloat16"])]
    show(part=part, error=errors[0], peer_bf16_error=errors[1])


def on_a_small_gpu(folder, flag):
    samples = [sample_for("video-256", "warm", num_steps=2), sample_for("video-256", "video-256")]
    seconds, peak = generate(folder, "small", samples, flag, "--gpu-memory-gib", SMALL_GPU_GIB)
    show(case="video-256", flag=flag, peak_gib=peak, with_vae_s=seconds["video-256"][1])


if __name__ == "__main__":
    (place := Path(sys.argv[1]).absolute()).mkdir(exist_ok=True)
    process = multiprocessing.get_context("spawn").Process(target=run_the_peer, args=[place])
    process.start()
    process.join()
    parts = sys.argv[2:] or ["exact", "fp8", "offload"]
    for name, flags in {"exact": [], "fp8": ["--quantization-method", "fp8"]}.items():
        if name in parts:
            compare(place, name, *flags)
    for offload in ("--enable-cpu-offload", "--enable-layerwise-offload") * ("offload" in parts):
        on_a_small_gpu(place, offload)
