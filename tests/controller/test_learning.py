"""Real weights learn the quick start's task."""

import statistics
import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

import cosmos_ray
from tests import support

pytestmark = pytest.mark.slow

ASK_VLLM = """
import json, os, sys
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")
os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", GLOO_SOCKET_IFNAME="lo")
from vllm import LLM, SamplingParams
llm = LLM(sys.argv[1], enforce_eager=True, gpu_memory_utilization=0.1, max_model_len=128,
          kv_cache_memory_bytes=2**28)
chats = [json.loads(line)["prompt"] for line in open(sys.argv[2])]
outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=12))
open(sys.argv[3], "w").write("".join(json.dumps(o.outputs[0].text) + "\\n" for o in outputs))
"""
VALIDATION = support.ROOT / "recipes" / "data" / "sums" / "validation.jsonl"


def accuracy(answers):
    from cosmos_ray.rewards.builtin import last_number

    rows = support.records(VALIDATION)
    return statistics.fmean(last_number(a, r["answer"]) for a, r in zip(answers, rows, strict=True))


def assert_learned(run):
    log = support.records(run / "metrics.jsonl")
    rewards = [step["train/reward_mean"] for step in log[1:]]
    print("rewards", rewards, "held out", log[0]["val/reward_mean"], log[-1]["val/reward_mean"])
    assert statistics.fmean(rewards[:2]) < 0.25
    assert statistics.fmean(rewards[-5:]) >= 0.45
    assert log[-1]["val/reward_mean"] > log[0]["val/reward_mean"] + 0.2
    return log


@pytest.mark.timeout(1200)
def test_quickstart_learns_on_a_cpu_and_transformers_loads_its_export(tmp_path):
    overrides = [f"model.path={support.REAL_MODEL}", f"job.output_dir={tmp_path}"]
    log = assert_learned(
        cosmos_ray.train("grpo/quickstart", [*overrides, "cluster.device=cpu"]).output_dir
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    chats = [row["prompt"] for row in support.records(VALIDATION)]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    outputs = model.generate(**inputs, max_new_tokens=12)[:, inputs["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert accuracy(answers) == pytest.approx(log[-1]["val/reward_mean"], abs=0.02)


@pytest.mark.timeout(1200)
def test_quickstart_learns_from_rows_one_step_stale(tmp_path, device):
    overrides = [f"model.path={support.REAL_MODEL}", f"job.output_dir={tmp_path}", "rl.staleness=1"]
    overrides += [f"cluster.device={device}", "rollout.gpu_memory_utilization=0.08"]
    log = assert_learned(cosmos_ray.train("grpo/quickstart", overrides).output_dir)
    print("gaps", [round(step["train/logprob_gap_mean"], 3) for step in log[1:]])
    assert [step["train/staleness_max"] for step in log[1:]] == [0] + [1] * 29


def learn_on_a_card(folder, *overrides):
    """The log, and the mean of exp |sampler gap|."""
    settings = [f"model.path={support.REAL_MODEL}", f"job.output_dir={folder}"]
    settings += ["cluster.device=cuda", "rollout.gpu_memory_utilization=0.08"]
    log = assert_learned(cosmos_ray.train("grpo/quickstart", [*settings, *overrides]).output_dir)
    gaps = [step["train/logprob_gap_exp_mean"] for step in log[1:]]
    print("mean exp|gap|", statistics.fmean(gaps), "worst step", max(gaps))
    return log, statistics.fmean(gaps)


@pytest.mark.gpu
def test_quickstart_learns_from_fp8_samples(tmp_path):
    _, gap = learn_on_a_card(tmp_path, "rollout.quantization=fp8")
    assert gap > 1.05  # beyond bf16's


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["native", "vllm"])
def test_quickstart_learns_on_a_card_and_vllm_loads_its_export(tmp_path, engine):
    log, gap = learn_on_a_card(tmp_path, f"rollout.engine={engine}")
    assert gap < 1.05  # pitfall 8
    arguments = [tmp_path / "export", VALIDATION, tmp_path / "answers.jsonl"]
    subprocess.run([sys.executable, "-c", ASK_VLLM, *arguments], check=True, timeout=300)
    answers = support.records(tmp_path / "answers.jsonl")
    assert accuracy(answers) == pytest.approx(log[-1]["val/reward_mean"], abs=0.1)


@pytest.mark.gpu
def test_gpu_roles_share_cards_keep_to_loopback_and_restore(cluster, tmp_path):
    """With a reference and minibatches, so that all three GPU roles compute."""
    cards = torch.cuda.device_count()
    recipe = support.write_recipe(tmp_path, support.REAL_MODEL, rows=2)
    overrides = ["cluster.device=cuda", f"trainer.workers={cards}", "rl.kl_beta=0.01"]
    overrides += ["rl.mini_batch_per_replica=4", "rl.optimizer.lr=1e-5", "rl.entropy_coef=0.001"]
    overrides += ["rollout.gpu_memory_utilization=0.08"]
    with support.started_team(recipe, *overrides, on_ray=True) as (team, algorithm):
        roles = (team.trainer(), team.rollout(), team.trainer("reference"))
        uuids = [
            support.in_actors(role, lambda _: str(torch.cuda.get_device_properties(0).uuid))
            for role in roles
        ]
        assert uuids[0] == uuids[1] == uuids[2] and len(set(uuids[0])) == cards  # pitfall 28
        for role in roles:
            for sockets in support.in_actors(role, lambda _: psutil.Process().net_connections()):
                assert {s.laddr.ip for s in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

        def step(number):
            batch, _ = algorithm.collect(team, support.encoded(recipe), number)
            team.rest_engines()
            metrics = algorithm.update(team, batch, number)
            team.publish(number)
            return metrics

        def state(worker):
            return [tensor.double().sum().item() for tensor in worker._state().values()]

        step(1)
        saved = support.in_actors(team.trainer(), state)
        team.trainer().on_all("save", tmp_path / "saved")
        assert step(2)["train/kl_mean"] > 0
        team.trainer().saved(wait=True)
        assert support.in_actors(team.trainer(), state) != saved
        team.trainer().on_all("restore", tmp_path / "saved")
        assert support.in_actors(team.trainer(), state) == saved


@pytest.mark.timeout(1200)
def test_gsm8k_recipe_takes_steps_on_real_rows(tmp_path):
    if not (rows := support.SHARED_DATA / "gsm8k").is_dir():
        pytest.skip(f"needs GSM8K's files in {rows}")
    overrides = [f"model.path={support.REAL_MODEL}", f"data.path={rows}", "rl.max_steps=2"]
    overrides += ["rl.batch_per_replica=16", "rollout.max_tokens=128"]
    overrides += ["rl.validation.max_samples=4", f"job.output_dir={tmp_path}"]
    result = cosmos_ray.train("grpo/gsm8k", overrides)
    assert result.finished and result.metrics["train/logprob_gap_mean"] < 0.05
    assert "####" in support.records(tmp_path / "samples.jsonl")[0]["reference"]


QWEN25_3B = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


@pytest.mark.gpu
def test_gsm8k_recipe_takes_steps_at_its_models_shape(tmp_path):
    """Random weights never stop, so every completion has the full 512 tokens."""
    if not (rows := support.SHARED_DATA / "gsm8k").is_dir():
        pytest.skip(f"needs GSM8K's files in {rows}")
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(Qwen2Config(**QWEN25_3B), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(support.REAL_MODEL).save_pretrained(tmp_path / "model")
    del model
    torch.cuda.empty_cache()
    overrides = [
        f"model.path={tmp_path}/model",
        f"data.path={rows}",
        f"job.output_dir={tmp_path}/run",
    ]
    overrides += ["rl.max_steps=3", "rl.save_final=false", "rl.keep_best=false"]
    # They never earn GSM8K's reward either, and tied groups would be skipped.
    overrides += [
        f"rl.reward=[gsm8k, '{support.REWARDS}:asynchronous']",
        "rl.validation.max_samples=16",
    ]
    metrics = cosmos_ray.train("grpo/gsm8k", overrides).metrics
    print(metrics)
    assert metrics["train/computed_token_count"] > 60_000
    assert metrics["train/grad_norm"] > 0 and metrics["train/logprob_gap_mean"] < 0.1
