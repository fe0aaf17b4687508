"""Time the generator's training on a GPU: python world.py FOLDER sft|peer|nft [key=value ...].

FOLDER gets random checkpoints: 8 GB for `sft` and `peer`, and 35 GB for `nft`. `peer` reads the
latents that `sft` has cached. With `--tiny`, this is a rehearsal on a CPU.
"""

import json
import multiprocessing
import random
import statistics
import sys
import time
from pathlib import Path

import peer_diffusers as peer
import torch
import torch.nn.functional as F
import workloads as w
from diffusers import Cosmos3OmniPipeline
from generate import full_vae, show
from harness import report, timed_run
from safetensors.torch import load_file

from cosmos_ray.protocols.flow import FlowRow, Track
from cosmos_ray.video import write_video
from tests.cosmos3 import SHAPE, footage
from tests.world import stock_velocities

TINY = "--tiny" in sys.argv
DEVICE = "cpu" if TINY else "cuda"
HEIGHT, WIDTH, FRAMES, TEXT, _ = (32, 64, 9, 40, 0) if TINY else peer.CASES["video-256"]
CLIPS, COLD_STEPS, STEPS = (2, 2, 5) if TINY else (16, 2, 12)  # a cold step runs the VAE
EDGE = {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 9216}
EDGE |= {"num_attention_heads": 16, "hidden_act": "relu2", "rope_theta": 1e8}
EDGE |= {"qk_norm_for_text": False, "use_und_k_norm_for_gen": True}
SMALL = {k: v for k, v in SHAPE.items() if TINY and "latent" not in k and k != "vocab_size"}
OPTIMIZER = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-6}


def aside(function, *args):
    """So that this process holds none of the card."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def write_checkpoint(folder, shape):
    pipeline = peer.pipeline(DEVICE, **shape | SMALL)
    pipeline.vae = pipeline.vae if TINY else full_vae(pipeline)
    pipeline.save_pretrained(folder, max_shard_size="5GB")


def card_rate(seconds=3):
    """FLOP/s of large bf16 products, sustained."""
    side = 256 if TINY else 8192
    first, second = torch.randn(2, side, side, device=DEVICE, dtype=torch.bfloat16)
    for span in (0.5, seconds):
        began, count = time.perf_counter(), 0
        while time.perf_counter() < began + span:
            for _ in range(50):
                product = first @ second
            count += 50 * bool(product[0, 0].isfinite())
    return 2 * side**3 * count / (time.perf_counter() - began)


def useful_flop(folder, tokens, text):
    """Of one clip: the generator forward and backward, and the text tower forward, without its
    last layer's queries and MLP. Nothing is counted twice, and only the layers are."""
    config = json.loads((folder / "edge/transformer/config.json").read_text())
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    queries, keys = (
        config[f"num_{k}_heads"] * config["head_dim"] for k in ("attention", "key_value")
    )
    weights = 2 * width * (queries + keys + config["intermediate_size"])
    generator = 3 * layers * tokens * (2 * weights + 4 * (tokens + text) * queries)
    return generator + (layers - 1) * text * (2 * weights + 2 * text * queries)


def captions():
    rng = random.Random(0)
    return [w.text(round(TEXT * rng.uniform(0.8, 1.2)), rng) for _ in range(COLD_STEPS * CLIPS)]


def sft(folder, *overrides):
    if not (folder / "edge").exists():
        aside(write_checkpoint, folder / "edge", EDGE)
    rows = [{"caption": c, "video": f"{folder}/{at}.mp4"} for at, c in enumerate(captions())]
    for at, row in enumerate(rows):
        if not Path(row["video"]).exists():
            write_video(row["video"], footage(FRAMES, WIDTH, HEIGHT, at), 24, 6)
    size = {"width": WIDTH, "height": HEIGHT, "num_frames": FRAMES}
    recipe = {
        "defaults": ["/sft/world_edge"],
        "model": {"path": str(folder / "edge")},
        "cluster": {"device": DEVICE},
        "data": size | {"latent_cache": str(folder / "latents"), "workers": 1 if TINY else 4},
        "trainer": {"workers": 1},
        "rl": {"max_steps": STEPS, "batch_per_replica": CLIPS, "save_final": False},
    }
    plain = ["rl.caption_dropout=0", "rl.validation.enabled=false", "rl.save_every=0"]
    rate = aside(card_rate)
    log, seconds, first = timed_run(rows, recipe, [*plain, *overrides])
    warm, times = log[-STEPS // 2 :], seconds[-STEPS // 2 :]
    tokens = warm[0]["train/valid_token_count"] / CLIPS
    text = statistics.mean(step["train/token_count"] for step in warm) / CLIPS - tokens
    achieved = useful_flop(folder, tokens, text) * CLIPS / statistics.mean(times)
    result = {"job": "sft", "first_step_s": round(first, 1), "tokens": tokens, "text": text}
    result |= {"each_step_s": [round(value, 2) for value in seconds]}
    result |= {"clips_per_s": CLIPS / statistics.mean(times), "useful_tflops": achieved / 1e12}
    report(result | {"card_tflops": rate / 1e12, "share": achieved / rate}, warm, statistics.mean)


def plain_loop(folder):
    """Stock Diffusers, a clip at a time, under autocast with fp32 masters and an EMA."""
    pipeline = Cosmos3OmniPipeline.from_pretrained(folder / "edge", dtype=torch.bfloat16).to(DEVICE)
    own = ("moe_gen", "add_", "added_", "proj_in", "proj_out", "time_embedder")
    for name, weight in pipeline.transformer.named_parameters():
        if weight.requires_grad_(any(part in name for part in own)).requires_grad:
            weight.data = weight.data.float()
    trained = [weight for weight in pipeline.transformer.parameters() if weight.requires_grad]
    ema = [weight.detach().clone() for weight in trained]
    optimizer = torch.optim.AdamW(trained, **OPTIMIZER, weight_decay=0, fused=True)
    files = sorted((folder / "latents").rglob("*.safetensors"))
    latents = [load_file(file, DEVICE)["vision"].float() for file in files]
    texts = [pipeline.tokenize_prompt(c, "", FRAMES, HEIGHT, WIDTH)[0] for c in captions()]
    clips, seconds = list(zip(latents, texts, strict=True)), []
    for step in range(3 * COLD_STEPS):
        began = time.perf_counter()
        for clean, text in clips[step % COLD_STEPS :: COLD_STEPS]:
            t, noise = torch.rand((), device=DEVICE), torch.randn_like(clean)
            row = FlowRow(text, (Track("vision", clean, (True,) * clean.shape[1], 24),))
            with torch.autocast(DEVICE, torch.bfloat16):
                (velocity,) = stock_velocities(pipeline, row, [clean.lerp(noise, t)], t)
            (F.mse_loss(velocity.float(), noise - clean) / CLIPS).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.1)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(ema, trained, 0.01)
        assert (norm + ema[-1].sum()).isfinite()
        seconds.append(time.perf_counter() - began)
    peak = 0 if TINY else torch.cuda.max_memory_allocated() / 2**30
    rate, text = CLIPS / statistics.mean(seconds[COLD_STEPS:]), statistics.mean(map(len, texts))
    show(peer="diffusers", clips_per_s=rate, text=text, peak_gib=peak, each_step_s=seconds)


def write_judge(folder):
    """PickScore's shape, CLIP ViT-H/14."""
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

    def tower(width, layers):
        width, layers = (32, 1) if TINY else (width, layers)
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 16}
        return sizes | {"num_hidden_layers": layers}

    towers = {"text_config": tower(1024, 24), "vision_config": tower(1280, 32) | {"patch_size": 14}}
    with torch.device(DEVICE):
        CLIPModel(CLIPConfig(**towers, projection_dim=1024)).save_pretrained(folder)
    letters = [letter + end for letter in "t0123456789" for end in ("", "</w>")]
    vocab = dict(zip(["<|startoftext|>", "<|endoftext|>", *letters], range(99), strict=False))
    CLIPProcessor(CLIPImageProcessor(), CLIPTokenizer(vocab, [])).save_pretrained(folder)


def nft(folder, *overrides):
    if not (folder / "judge").exists():
        aside(write_checkpoint, folder / "nano", {})
        aside(write_judge, folder / "judge")
    rng = random.Random(0)
    rows = [{"prompt": w.text(60, rng)} for _ in range(20)]
    recipe = {
        "defaults": ["/nft/pickscore"],
        "model": {"path": str(folder / "nano")},
        "cluster": {"device": DEVICE},
        "trainer": {"workers": 1},
        "reward": {"workers": 1, "gpu": not TINY},
        "rl": {"max_steps": 4, "batch_per_replica": 16, "save_final": False},
    }
    judge = f"rl.reward={{function: model, args: {{path: {folder}/judge}}}}"
    small = ["data.width=32", "data.height=32", "rollout.num_steps=2"] * TINY
    plain = [judge, "rl.validation.enabled=false", "rl.old.update_every=2", *small]
    log, seconds, first = timed_run(rows, recipe, [*plain, *overrides])
    result = {"job": "nft", "first_step_s": round(first, 1), "each_step_s": seconds}
    result |= {
        name: [step[name] for step in log] for name in ("train/grad_norm", "train/reward_std")
    }
    report(result, log[1:], statistics.mean)


if __name__ == "__main__":
    place, job, *rest = (word for word in sys.argv[1:] if word != "--tiny")
    (place := Path(place).absolute()).mkdir(exist_ok=True)
    {"sft": sft, "peer": plain_loop, "nft": nft}[job](place, *rest)
