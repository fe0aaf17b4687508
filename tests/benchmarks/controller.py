"""What the controller itself spends: `python -m tests.benchmarks.controller KIND [COUNT...]`.

`reward` runs GRPO on a tiny model, with one group of 8 completions for each reward actor.
`simulator` runs PPO on the pushing task, with 2 episodes of up to 40 steps in each simulator actor.
`pixels` clones a policy from COUNT rows a step, each with a picture of 336 by 336.
`ranks` times single calls to COUNT ranks that do nothing, which 4 actors stand for in turn.

Figures are medians over the steps but the first. `tests/traffic.py` says what the bytes are.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from cosmos_ray.cluster.session import ray_session
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.controller import stages
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.controller.roles import Role
from cosmos_ray.protocols.batch import Batch, Inline, Row
from tests import policies, support
from tests.light_workers import started
from tests.traffic import METERED, Traffic

STEPS = 8
ROWS_PER_RANK, TOKENS = 8, 256


def reward(folder, count):
    recipe = support.write_recipe(folder, support.write_model(folder / "model"), rows=1000)
    overrides = [f"reward.workers={count}", "reward.cpus=0.01"]
    return recipe, [*overrides, "rl.group_size=8", f"rl.batch_per_replica={8 * count}"]


def simulator(folder, count):
    start = policies.clone(folder, "rl.max_steps=1")
    overrides = [f"model.path={start}", f"rl.episodes_per_iteration={2 * count}"]
    overrides += [f"simulator.workers={count}", "simulator.cpus=0.01", "simulator.lanes=2"]
    return "ppo/policy_quickstart", [*overrides, "simulator.max_steps=40", "rollout.threads=1"]


def pixels(folder, count):
    words = ["--suite=push", "--scripted", "--starts=0-3", "--image-height=336"]
    policies.play("record", folder / "data", *words)
    overrides = [f"data.path={folder}/data", "data.robot.image_height=336"]
    return "sft/policy_quickstart", [*overrides, f"rl.batch_per_replica={count}"]


def whole_steps(workload, count):
    with tempfile.TemporaryDirectory() as scratch:
        recipe, overrides = workload(Path(scratch), count)
        overrides += [f"job.output_dir={scratch}/run", f"rl.max_steps={STEPS}", METERED]
        overrides += ["rl.validation.enabled=false", "rl.save_every=0", "cluster.device=cpu"]
        run = stages.run_on_ray(load_recipe(recipe, overrides), support.Transcriber()).output_dir
        names = ("cpu_s", "step_s", "values", "wire")
        result = {n: statistics.median(support.history(run, f"controller/{n}")) for n in names}
    return result | {"share_of_step": result["cpu_s"] / result["step_s"]}


def single_calls(count):
    rows = tuple(Row(key, key, cost=TOKENS) for key in range(ROWS_PER_RANK * count))
    batch = Batch(rows, tuple(Inline({r.id: {"ids": np.arange(TOKENS)}}) for r in rows))
    result = {}
    with started("Reader", 4) as group:
        group._actors, group.size = [group._actors[rank % 4] for rank in range(count)], count
        role = Role("idle", group, None)
        calls = {
            "empty": lambda: role.on_all("idle"),
            "whole": lambda: role.on_all("idle", batch),  # as a trainer's `backward`
            "dealt": lambda: group.call("idle", [(own,) for own in role._deal_groups(batch)]),
        }
        for name, call in calls.items():
            with Traffic() as traffic:
                began = time.process_time()
                call()
                result[f"{name}_cpu_s"] = time.process_time() - began
                result[f"{name}_values"] = traffic.values
    return result


def main():
    workloads = {each.__name__: each for each in (reward, simulator, pixels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=[*workloads, "ranks"])
    parser.add_argument("counts", type=int, nargs="*", default=[1, 8, 16, 64])
    kind, counts = vars(parser.parse_args()).values()
    with ray_session(ClusterSettings(), support.Transcriber()):
        for count in counts:
            result = single_calls(count) if kind == "ranks" else whole_steps(workloads[kind], count)
            rounded = {name: round(value, 4) for name, value in result.items()}
            print("RESULT", json.dumps({"kind": kind, "count": count} | rounded), flush=True)


if __name__ == "__main__":
    main()
