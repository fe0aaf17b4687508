"""Time `cosmos-ray serve` and stock Diffusers on a GPU: python serve.py FOLDER [PART...].

FOLDER gets a random checkpoint of Cosmos3-Nano's shape, 33 GB. With `--tiny`, this is a rehearsal
on a CPU.
"""

import multiprocessing
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import openai
import peer_diffusers as peer
import workloads as w
from generate import full_vae, sample_for, show
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from tests.cosmos3 import SHAPE
from tests.serving.server import Client, command

TINY = "--tiny" in sys.argv
CASE, CLIENTS, GUIDANCE, STEPS = "image-256", 16, 4.0, 1 if TINY else 50
ROUNDS, PEER_IMAGES, OBSERVATIONS = (1, 1, 50) if TINY else (4, 3, 200)


def run_the_peer(folder):
    """From a prompt to a picture, one after another: it takes no batch. Also saves its weights."""
    small = {k: v for k, v in SHAPE.items() if TINY and "latent" not in k and k != "vocab_size"}
    shape = small | {"action_gen": True, "action_dim": 64}
    pipeline = peer.pipeline("cpu" if TINY else "cuda", **shape)
    pipeline.vae = pipeline.vae if TINY else full_vae(pipeline)
    seconds = []
    for number in range(1 + PEER_IMAGES):
        sample, began = sample_for(CASE, f"peer-{number}"), time.perf_counter()
        fields = {key: sample[key] for key in ("prompt", "height", "width", "num_frames")}
        pipeline(**fields, num_inference_steps=STEPS if number else 2, guidance_scale=GUIDANCE)
        seconds.append(time.perf_counter() - began)
    pipeline.save_pretrained(folder / "model", max_shard_size="5GB")
    (folder / "peer.txt").write_text(str(1 / np.mean(seconds[1:])))


def pictures(server, peer_rate):
    """Each client asks again once it has downloaded its picture. Every prompt is new."""

    def ask(names, steps=STEPS):
        client, seconds = Client(server.port), []
        for name in names:
            sample = sample_for(CASE, name, num_steps=steps, guidance=GUIDANCE)
            began = time.perf_counter()
            assert client.output(client.ok("/generate", sample))[:2] == b"\xff\xd8"
            seconds.append(time.perf_counter() - began)
        return seconds

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda n: ask([f"warm-{n}"], 2), range(CLIENTS)))
        names = [[f"{n}-{turn}" for turn in range(ROUNDS)] for n in range(CLIENTS)]
        began = time.perf_counter()
        seconds = np.ravel(list(pool.map(ask, names)))
    rate = len(seconds) / (time.perf_counter() - began)
    alone = ask(["alone-0", "alone-1"])[1]
    waits = {"median_s": float(np.median(seconds)), "alone_s": alone}
    show(case=CASE, images_per_s=rate, peer_images_per_s=peer_rate, ratio=rate / peer_rate, **waits)


def policy(server, name, observe):
    robot, times = WebsocketClientPolicy("127.0.0.1", server.port), []
    for _ in range(5 + OBSERVATIONS):
        seen, began = observe() | {"prompt": w.text(12, random.Random(0))}, time.perf_counter()
        inside = robot.infer(seen)["server_timing"]["infer_ms"]
        times.append((whole := 1000 * (time.perf_counter() - began), whole - inside))
    (median, overhead), (p99, overhead_p99) = np.percentile(times[5:], [50, 99], axis=0).tolist()
    show(
        policy=name,
        median_ms=median,
        p99_ms=p99,
        overhead_ms=overhead,
        overhead_p99_ms=overhead_p99,
    )


def camera(height, width):
    return np.random.default_rng().integers(0, 256, (height, width, 3), np.uint8)


def droid():
    state = {"observation/joint_position": np.zeros(7), "observation/gripper_position": np.ones(1)}
    return state | {"observation/image": camera(540, 640)}


def libero():
    return {f"observation/{key}": camera(256, 256) for key in ("image", "wrist_image")}


def chat(server, clients, tokens=16 if TINY else 256):
    api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

    def ask(number):
        turn = {"role": "user", "content": w.text(256, random.Random(number))}
        options = {"max_tokens": tokens, "logit_bias": {w.EOS: -100}, "stream": True}
        began = time.perf_counter()
        chunks = api.chat.completions.create(model="", messages=[turn], **options)
        first = next(chunks) and time.perf_counter() - began
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        return first

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, range(clients)))
        began = time.perf_counter()
        firsts = list(pool.map(ask, range(clients, 3 * clients)))
    rate = len(firsts) * tokens / (time.perf_counter() - began)
    show(chat_clients=clients, tokens_per_s=rate, first_token_ms=1000 * float(np.median(firsts)))


def with_images(place):
    if not (place / "peer.txt").exists():
        process = multiprocessing.get_context("spawn").Process(target=run_the_peer, args=[place])
        process.start()
        process.join()
    words = ["--checkpoint-path", "model", "--no-ui", "--endpoints", "generate"]
    with command(place, *words) as server:
        pictures(server, float((place / "peer.txt").read_text()))


def with_policy(place, observe):
    words = ["--checkpoint-path", "model", "--policy", observe.__name__, *["--num-steps", 1] * TINY]
    with command(place, *words, "--action-normalization", "none") as server:
        policy(server, observe.__name__, observe)


def with_chat(place):
    if TINY:
        w.QWEN3_1_7B.update(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    with command(
        place, "--checkpoint-path", w.language_model(f"{place}/chat"), "--no-ui"
    ) as server:
        for clients in (1, CLIENTS):
            chat(server, clients)


PARTS = {"images": with_images, "chat": with_chat}
PARTS |= {each.__name__: partial(with_policy, observe=each) for each in (droid, libero)}

if __name__ == "__main__":
    (folder := Path(sys.argv[1]).absolute()).mkdir(exist_ok=True)
    for part in [word for word in sys.argv[2:] if word in PARTS] or PARTS:
        PARTS[part](folder)
