"""One vLLM engine over two ranks: by NCCL on two cards, and by gloo if there is only one."""

import faulthandler
import os
import sys
import traceback

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from cosmos_ray.config.sampling import RolloutSettings, Sampling
from cosmos_ray.engines.base import Request
from cosmos_ray.engines.splitting import why_not_split
from cosmos_ray.engines.vllm import VllmEngine
from cosmos_ray.parallel.world import World
from tests import support

# Each rank holds half of the vocabulary. The long prompt fills several blocks of the prefix cache.
SHAPE = {"vocab_size": 128, "intermediate_size": 128}
PROMPTS = [[5], [100, 7, 70], list(range(3, 120, 2))]
GREEDY = [Request(ids, Sampling(max_tokens=12, temperature=0), 0) for ids in PROMPTS]
DRAWN = [Request(PROMPTS[n % 3], Sampling(max_tokens=3 + n), n) for n in range(12)]
DEADLINE_S = 240


@pytest.mark.parametrize(
    ("config", "ways", "blamed"),
    [
        ({"num_attention_heads": 9, "num_key_value_heads": 3}, 3, None),
        ({"num_attention_heads": 9, "num_key_value_heads": 3}, 2, " num_attention_heads is 9"),
        ({"num_attention_heads": 16, "num_key_value_heads": 2}, 8, None),
        ({"num_attention_heads": 12, "num_key_value_heads": 4}, 6, "num_key_value_heads is 4"),
        ({"text_config": {"intermediate_size": 90}}, 4, "text_config.intermediate_size is 90"),
        ({"text_config": None, "vision_config": {"num_heads": 2}}, 4, "vision_config.num_heads"),
    ],
)
def test_a_split_that_cannot_work_names_the_size(config, ways, blamed):
    reason = why_not_split(config, ways)
    assert blamed in reason if blamed else reason is None


def sync(engine, folder):
    dist.all_reduce(torch.zeros(1))  # vLLM checks that its sleep freed memory on the shared card
    engine.sleep()
    dist.all_reduce(torch.zeros(1))
    engine.begin_sync()
    for name, weight in AutoModelForCausalLM.from_pretrained(folder).named_parameters():
        engine.load([(name, weight.detach().to("cuda", torch.bfloat16))])
    engine.end_sync()


def stream(engine):
    """The first greedy request's tokens, while another joins it and is aborted."""
    engine.add("kept", GREEDY[0], set())
    tokens = engine.step().get("kept", [])
    engine.add("dropped", DRAWN[-1], set())
    for step in range(40):
        if step == 4:
            engine.abort("dropped")
        tokens += engine.step().get("kept", [])
        if len(tokens) == GREEDY[0].sampling.max_tokens:
            break
    return tokens


def run_rank(rank, cards, rendezvous, folders, out):
    faulthandler.enable()
    faulthandler.dump_traceback_later(DEADLINE_S, exit=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = cards[rank]  # as in an actor
    status = 1
    try:
        world = World(rank, 2, torch.device("cuda", 0))
        world.join(rendezvous)
        settings = RolloutSettings(max_tokens=16, max_model_len=128, gpu_memory_utilization=0.2)
        engine = VllmEngine(folders[0], torch.bfloat16, settings, 16, world=world)
        answers = []
        for folder in folders:
            sync(engine, folder)
            completions = engine.generate(GREEDY + DRAWN, set())
            answers.append(([(c.token_ids, list(c.logprobs)) for c in completions], stream(engine)))
            print(f"rank {rank} has sampled from {folder.name}", flush=True)
        torch.save(answers, out / f"{rank}.pt")
        dist.all_reduce(torch.zeros(1))
        status = 0
    except BaseException:
        traceback.print_exc()
        raise
    finally:  # an orderly exit could wait for the other rank
        sys.stderr.flush()
        os._exit(status)


def stock_scores(model, prompt, tokens):
    """The log-prob of each token, and of the likeliest one in its place."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    scores = logits.log_softmax(-1).numpy()
    return scores[range(len(tokens)), tokens], scores.max(-1)


def mean_gap(model, completions):
    gaps = [
        stock_scores(model, request.prompt_ids, tokens)[0] - logprobs
        for request, (tokens, logprobs) in zip(GREEDY + DRAWN, completions, strict=True)
    ]
    return np.abs(np.concatenate(gaps)).mean()


@pytest.mark.gpu
def test_two_ranks_sample_as_the_stock_model_before_and_after_a_sync(tmp_path, monkeypatch):
    every = ",".join(map(str, range(torch.cuda.device_count())))
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
    if len(cards) == 1:
        monkeypatch.setenv("COSMOS_RAY_GPU_BACKEND", "gloo")
    folders = [support.write_model(tmp_path / f"seed{n}", seed=n, **SHAPE) for n in range(2)]
    rendezvous = World(0, 2, torch.device("cpu")).host(None)
    torch.multiprocessing.spawn(run_rank, (cards * 2, rendezvous, folders, tmp_path), nprocs=2)

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first == second
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    for model, other, (completions, streamed) in zip(models, models[::-1], first, strict=True):
        print("gaps", own := mean_gap(model, completions), foreign := mean_gap(other, completions))
        assert own < 0.03 and foreign > 0.3
        greedy = [tokens for tokens, _ in completions[: len(GREEDY)]]
        for prompt, tokens in zip([*PROMPTS, PROMPTS[0]], [*greedy, streamed], strict=True):
            chosen, best = stock_scores(model, prompt, tokens)
            assert len(tokens) == 12 and (best - chosen).max() < 0.1  # bf16 may turn a near tie
