"""Time and memory at ten times the batch, the length and the data: python growth.py [CASE...].

On a GPU, with the workloads' model. All rows of a case are equally long, so the sizes are exact.
"""

import json
import random
import sys
from pathlib import Path

import workloads as w
from harness import timed_run

STEPS = 2  # the second is timed
SFT = {"rows": 32, "tokens": 1024, "data": 1000}
GRPO = {"rows": 8, "tokens": 448, "data": 200}
CASES = {
    f"{algorithm}-{name}": (algorithm, base | ({key: 10 * base[key]} if key else {}))
    for algorithm, base in (("sft", SFT), ("grpo", GRPO))
    for name, key in (("base", None), ("batch", "rows"), ("length", "tokens"), ("data", "data"))
}


def sft(rows, tokens, data):
    rng, prompt = random.Random(0), tokens // 8
    examples = [
        {"prompt": w.text(prompt, rng) + " ", "completion": w.text(tokens - prompt - 1, rng)}
        for _ in range(data)
    ]
    settings = {"chat_template": False, "max_length": tokens}
    return examples, {"data": settings, "rl": {"batch_per_replica": rows}}


def grpo(rows, tokens, data):
    rng, prompt = random.Random(0), tokens * 4 // 7
    rollout = {"max_tokens": tokens - prompt, "max_model_len": tokens, "logit_bias": {w.EOS: -100}}
    reward = f"{Path(w.__file__)}:reward"
    rl = {"group_size": w.GROUP, "batch_per_replica": rows * w.GROUP, "reward": reward}
    return [{"prompt": w.text(prompt, rng)} for _ in range(data)], {"rollout": rollout, "rl": rl}


def measure(name, *overrides):
    algorithm, sizes = CASES[name]
    rows, recipe = {"sft": sft, "grpo": grpo}[algorithm](**sizes)
    recipe |= {"algorithm": algorithm, "model": {"path": w.language_model()}}
    recipe["rl"] |= {"max_steps": STEPS, "save_final": False}
    log, seconds, first = timed_run(rows, recipe, overrides)
    result = {"step_s": seconds[-1], "before_the_first_step_s": first - seconds[0]}
    result |= {key: value for key, value in log[-1].items() if key.startswith(("timer", "memory"))}
    print("RESULT", name, json.dumps(sizes | {k: round(v, 2) for k, v in result.items()}))


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        measure(case)
