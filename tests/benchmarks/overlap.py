"""Time GRPO without and with `rl.staleness=1`: python overlap.py gpu|cpu [key=value ...].

On the CPU, SmolLM2-135M samples and trains for about equally long, each on one core. On the GPU it
is grpo.py's workload, with both roles on one card.
"""

import json
import statistics
import sys

from grpo import gpu_workload
from harness import report, timed_run

SKIPPED = 2  # the first steps compile, and fill the pipeline


def on_cpu():
    rows = [{"prompt": f"What is {n} + {n % 7}?", "answer": str(n + n % 7)} for n in range(64)]
    recipe = {
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "cluster": {"device": "cpu"},
        "trainer": {"threads": 1},
        "rollout": {"threads": 1, "max_tokens": 48},
        "rl": {"group_size": 4, "batch_per_replica": 8, "reward": "last_number"},
    }
    # No row is skipped and none stops early, so every step is the same work.
    overrides = ["rl.skip_zero_advantage=false", "rollout.logit_bias={2: -100}"]
    return rows, recipe, [*overrides, "rl.save_final=false"], (5, 7)


def on_gpu():
    import workloads

    # The engine stays awake, so the trainer must fit beside its share.
    overrides = ["rollout.gpu_memory_utilization=0.22", "trainer.micro_batch_tokens=8192"]
    overrides += ["rollout.engine=vllm"]  # whose Python leaves the card to the trainer
    return workloads.grpo_rows(7), gpu_workload()[1], overrides, (4, 6)


def main(device, *overrides):
    rows, recipe, own, lengths = {"gpu": on_gpu, "cpu": on_cpu}[device]()
    step_s = []
    for staleness, steps in enumerate(lengths):
        schedule = [f"rl.staleness={staleness}", f"rl.max_steps={steps}"]
        log, seconds, _ = timed_run(
            rows, recipe | {"algorithm": "grpo"}, [*own, *schedule, *overrides]
        )
        # A step's time begins with the wait for its own samples, taken beside the update before,
        # and ends with its update. In the last, nothing is sampled beside that.
        steady = slice(SKIPPED, len(log) - staleness)
        step_s.append(statistics.mean(seconds[steady]))
        result = {"job": f"overlap-{device}", "staleness": staleness}
        result |= {"step_s": round(step_s[-1], 2), "each_step_s": [round(s, 2) for s in seconds]}
        report(result, [dict.fromkeys(log[-1], 0) | step for step in log[steady]], statistics.mean)
    print("RESULT", json.dumps({"job": f"overlap-{device}", "ratio": step_s[0] / step_s[1]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
