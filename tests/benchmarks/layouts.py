"""A rank's peak memory on a GPU against the dry run's estimate: python layouts.py CASE...

A case of several ranks runs one of them, over torch's fake process group: its kernels and its
memory are real, but nothing is sent, so its values mean nothing. `--tiny` rehearses on a CPU.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import workloads as w

from cosmos_ray.algorithms.sft import CrossEntropy
from cosmos_ray.cluster.group import Member
from cosmos_ray.config.training import AdapterSettings, OptimizerSettings, TrainerSettings
from cosmos_ray.parallel import sharding
from cosmos_ray.parallel.memory import Inventory
from cosmos_ray.parallel.pipeline import PASSES_PER_STAGE
from cosmos_ray.protocols.batch import Batch, Inline, Row
from cosmos_ray.protocols.flow import Recording
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.workers.trainer import TrainerWorker
from tests import world
from tests.parallel import shapes

TINY = "--tiny" in sys.argv
DEVICE = "cpu" if TINY else "cuda"
if TINY:
    shapes.SUPER |= {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64}
    shapes.SUPER |= {"num_attention_heads": 8, "vocab_size": 1000}
SMALL = w.QWEN3_1_7B | {"vocab_size": w.VOCAB, "tie_word_embeddings": True}
MODELS = {
    "small": lambda folder: shapes.language_model(folder, **shapes.SUPER if TINY else SMALL),
    "reasoner": shapes.reasoner,
    "generator": shapes.generator,
}
AGAIN, OFFLOAD = {"activation_checkpointing": True}, {"optimizer_offload": True}
CASES = {  # a model, the trainer's settings, and an adapter's rank
    "1.7b": ("small", {}, 0),
    "1.7b-offload": ("small", AGAIN | {"parallel": OFFLOAD}, 0),
    "1.7b-lora": ("small", {}, 16),
    "1.7b-eager": ("small", {"compile": False, "micro_batch_tokens": 4096}, 0),
    "32b-fsdp64": ("reasoner", AGAIN | {"workers": 64}, 0),
    "32b-tp4-cp2": ("reasoner", AGAIN | {"workers": 64, "parallel": {"tp": 4, "cp": 2}}, 0),
    "32b-pp4": ("reasoner", AGAIN | {"workers": 64, "parallel": {"pp": 4}}, 0),
    "super-cp8": ("generator", AGAIN | {"workers": 64, "parallel": {"cp": 8}}, 0),
    "super-tp4-cp2": ("generator", AGAIN | {"workers": 64, "parallel": {"tp": 4, "cp": 2}}, 0),
    "super-lora8": ("generator", AGAIN | {"workers": 8}, 16),
}
VIDEO_720, VIDEO_480 = (48, 48, 45, 80), (48, 48, 30, 52)  # the latents of 189 frames


def texts(count, length):
    rng = np.random.default_rng(0)
    rows = tuple(Row(at, at, shared=length // 8, cost=length - length // 8) for at in range(count))
    ids = rng.integers(0, 1000, (count, length))
    fields = {
        r.id: {"prompt_ids": ids[r.id, : r.shared], "token_ids": ids[r.id, r.shared :]}
        for r in rows
    }
    return Batch(rows, (Inline(fields),))


def clips(count, shape):
    shape = (48, 2, 4, 6) if TINY else shape
    tokens = shape[1] * -(-shape[2] // 2) * (shape[3] // 2)
    clip = Recording("vision", np.zeros(shape, np.float32), 24.0)
    fields = {"text": (1,) * 300, "no_text": (1,) * 299, "shift": 10, "recordings": [clip]}
    rows = tuple(Row(at, at, shared=300, cost=tokens) for at in range(count))
    return Batch(rows, (Inline({row.id: fields for row in rows}),)), tokens


def measure(name):
    kind, settings, rank = CASES[name]
    settings = TrainerSettings(**settings | ({"micro_batch_tokens": 32} if TINY else {}))
    model = MODELS[kind](Path(tempfile.mkdtemp()))
    spec = TrainerSpec(model, settings, OptimizerSettings(), AdapterSettings(rank=rank))
    inventory = Inventory(TrainerWorker(Member(), spec, DEVICE, 1).model, copies=0)
    worker, device = shapes.lone_rank(spec, 0, DEVICE), torch.device(DEVICE)
    sharding.allocate(worker.model.library, device, worker.division.absent)
    for parameter in worker.model.parameters():
        sharding.local(parameter).detach().normal_(std=0.01)
    worker.equip()
    worker.optimizer._complete = lambda gradients: 1.0  # so that no update is skipped

    passes = 1 if kind == "generator" else 2
    if settings.parallel.pp > 1:
        passes = PASSES_PER_STAGE * settings.parallel.pp
    lanes, tokens = worker.division.mesh.lanes, settings.token_budget(DEVICE)
    if kind == "generator":
        batch, tokens = clips(passes * lanes, VIDEO_480 if rank else VIDEO_720)
        objective = world.MATCHING
    else:
        batch, objective = texts(4 * passes * lanes, tokens // 4), CrossEntropy()
    for step in (1, 2):
        if not TINY:
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        if step == 2 and kind == "generator":  # as on a second pass, the gradients are there
            for parameter in worker.optimizer._parameters.values():
                parameter.grad = torch.zeros_like(parameter)
        worker.backward(batch, objective)
        TINY or torch.cuda.synchronize()
        between = time.perf_counter()
        peak = worker.step(step).get("memory/trainer_peak_gib", 0)
        TINY or torch.cuda.synchronize()
    estimate = inventory.footprints(settings, DEVICE, tokens)[0]
    result = {"peak": peak, "estimate": estimate.peak / 2**30}
    result |= {part: size / 2**30 for part, size in vars(estimate).items()}
    result |= {
        "tokens": tokens,
        "passes_s": between - began,
        "passes": len(worker._micro_batches(batch, batch.rows, False)),
    }
    result |= {"update_s": time.perf_counter() - between}
    print(
        "RESULT",
        name,
        json.dumps({key: round(value, 2) for key, value in result.items()}),
        flush=True,
    )


if __name__ == "__main__":
    for case in [word for word in sys.argv[1:] if word != "--tiny"] or CASES:
        process = multiprocessing.get_context("fork" if TINY else "spawn").Process(
            target=measure, args=(case,)
        )
        process.start()
        process.join()
