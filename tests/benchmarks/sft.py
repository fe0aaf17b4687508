"""Time SFT on a GPU: python sft.py [key=value ...]. The statistic is that of peer_trl.py."""

import statistics
import sys

import workloads as w
from harness import report, timed_run

STEPS, WARMUP = 12, 2


def main(*overrides):
    recipe = {
        "algorithm": "sft",
        "model": {"path": w.language_model()},
        "cluster": {"device": "cuda"},
        "trainer": {"micro_batch_tokens": 16384},
        "data": {"chat_template": False, "max_length": 2048},
        "rl": {"max_steps": STEPS, "batch_per_replica": w.SFT_ROWS_PER_STEP, "save_final": False},
    }
    log, seconds, first = timed_run(w.sft_rows(STEPS), recipe, overrides)
    tokens = sum(step["train/token_count"] for step in log[WARMUP:])
    result = {
        "job": "sft",
        "first_step_s": round(first, 1),
        "each_step_s": [round(value, 2) for value in seconds],
        "tokens_per_s": round(tokens / sum(seconds[WARMUP:])),
    }
    report(result, log[WARMUP:], statistics.mean)


if __name__ == "__main__":
    main(*sys.argv[1:])
