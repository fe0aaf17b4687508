"""Robots: `python embodied.py JOB FOLDER [POLICY...]`, with LIBERO's assets at hand.

eval    LIBERO's stock loop and `cosmos-ray eval`, against one served POLICY, on all cores
pi05    PPO steps of pi0.5 at its full shape with random weights, and its served latency
score   each POLICY's success on the held-out starts, with several seeds of noise
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import cosmos_ray
from cosmos_ray.cli.main import main
from cosmos_ray.cluster.session import ray_session
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.evaluation.suite.scoring import wilson
from cosmos_ray.progress import Console
from tests.pi05 import write_pi05
from tests.policies import outcomes
from tests.serving.server import command
from tests.support import records

TASK = ["--suite=libero_spatial", "--tasks=0"]
PAIRED_STARTS, NOISE_SEEDS, OBSERVATIONS = 8, 4, 200


def show(**result):
    print("RESULT", json.dumps(result), flush=True)


def paired(folder, policy):
    cores, peer = len(os.sched_getaffinity(0)), Path(__file__).with_name("peer_libero.py")
    with command(folder, "--checkpoint-path", policy, "--device=cpu") as server:
        address, began = f"ws://127.0.0.1:{server.port}", time.perf_counter()
        shares = [map(str, range(at, PAIRED_STARTS, cores)) for at in range(cores)]
        peers = [
            subprocess.Popen(
                [sys.executable, peer, address, "--starts", *own], stdout=subprocess.PIPE
            )
            for own in shares[:PAIRED_STARTS]
        ]
        lines = [json.loads(line) for each in peers for line in each.communicate()[0].splitlines()]
        stock_s, began = time.perf_counter() - began, time.perf_counter()
        words = [*TASK, f"--starts=0-{PAIRED_STARTS - 1}", f"--policy-address={address}"]
        words += ["--action-steps=5", "--image-height=256", "-o", folder / "eval"]
        subprocess.run([sys.executable, "-m", "cosmos_ray", "eval", *words], check=True)
        ours_s = time.perf_counter() - began
    stock = sorted(tuple(line.values()) for line in lines if "task" in line)
    show(stock_s=stock_s, ours_s=ours_s, same=stock == outcomes(folder / "eval"), outcomes=stock)
    show(stock_processes_s=[line["seconds"] for line in lines if "seconds" in line])


def pi05(folder):
    (folder / "start").mkdir()
    write_pi05(folder / "start", full=True, device="cuda")
    torch.cuda.empty_cache()
    overrides = [f"model.path={folder}/start", f"job.output_dir={folder}/run", "rl.max_steps=3"]
    overrides += ["rl.validation.enabled=false", "cluster.device=cuda"]
    for step in records(
        cosmos_ray.train("ppo/libero_pi05", overrides).output_dir / "metrics.jsonl"
    ):
        show(**step)
    with command(folder, "--checkpoint-path", folder / "run", "--num-steps=10") as server:
        robot, rng, times = (
            WebsocketClientPolicy("127.0.0.1", server.port),
            np.random.default_rng(0),
            [],
        )
        for _ in range(5 + OBSERVATIONS):
            pictures = rng.integers(0, 256, (2, 224, 224, 3), np.uint8)
            seen = dict(
                zip(("observation/image", "observation/wrist_image"), pictures, strict=True)
            )
            seen |= {"observation/state": np.zeros(8), "prompt": "pick up the black bowl"}
            began = time.perf_counter()
            inside = robot.infer(seen)["server_timing"]["infer_ms"]
            times.append((1000 * (time.perf_counter() - began), inside))
    (median, inside), (p99, _) = np.percentile(times[5:], [50, 99], axis=0).tolist()
    show(median_ms=median, p99_ms=p99, infer_ms=inside)


def score(folder, *policies):
    with ray_session(ClusterSettings(), Console()):
        for at, policy in enumerate(policies):
            found = []
            for seed in range(NOISE_SEEDS):
                words = [*TASK, "--starts=0-24", f"--seed={seed}", f"--checkpoint-path={policy}"]
                words += [
                    "--device=cpu",
                    "--batch-size=1",
                    "-o",
                    str(out := folder / f"{at}_{seed}"),
                ]
                assert main(["eval", *words]) == 0
                found.append([success for _, _, success, _ in outcomes(out)])
            count, total = int(np.sum(found)), np.size(found)
            by_start = np.sum(found, axis=0).tolist()
            show(
                policy=policy,
                successes=count,
                of=total,
                interval=wilson(count, total),
                by_start=by_start,
            )


if __name__ == "__main__":
    job, folder, *more = sys.argv[1:]
    (folder := Path(folder).absolute()).mkdir(parents=True)
    {"eval": paired, "pi05": pi05, "score": score}[job](folder, *map(os.path.abspath, more))
