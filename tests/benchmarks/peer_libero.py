"""Time LIBERO's stock loop, as openpi's example runs it, against a served policy.

python tests/benchmarks/peer_libero.py ws://127.0.0.1:8000 --suite libero_spatial --starts 0 1 2
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.simulators import SUITES
from cosmos_ray.simulators.libero.assets import find_assets

SETTLING_STEPS, REST = 10, [0.0] * 6 + [-1.0]


class Stock:
    """`OffScreenRenderEnv` with its defaults: hard resets, and both cameras at every step."""

    def __init__(self, problem: str, side: int) -> None:
        from libero.libero.envs import OffScreenRenderEnv

        self.env = OffScreenRenderEnv(
            bddl_file_name=problem, camera_heights=side, camera_widths=side
        )
        self.samplers = len(self.env.env.object_property_initializers)

    def reset(self, start: int, state: np.ndarray) -> dict:
        # Each hard reset adds samplers, whose draws would move the next episode's fixtures.
        del self.env.env.object_property_initializers[self.samplers :]
        self.env.seed(start)
        self.env.reset()
        self.env.set_init_state(state)
        for _ in range(SETTLING_STEPS):
            seen = self.env.step(REST)[0]
        return seen


def view_of(seen: dict) -> dict:
    from robosuite.utils.transform_utils import quat2axisangle

    turn = quat2axisangle(seen["robot0_eef_quat"].copy())
    state = np.concatenate([seen["robot0_eef_pos"], turn, seen["robot0_gripper_qpos"]])
    return {
        "observation/image": np.ascontiguousarray(seen["agentview_image"][::-1, ::-1]),
        "observation/wrist_image": np.ascontiguousarray(
            seen["robot0_eye_in_hand_image"][::-1, ::-1]
        ),
        "observation/state": state.astype(np.float32),
    }


def play(stock, policy, seen, prompt, start, options) -> tuple[bool, int]:
    plan, turn = [], 0
    for step in range(options.max_steps):
        if not plan:
            seed = seed_for(0, "decision", options.task, start, turn)
            reply = policy.infer(view_of(seen) | {"prompt": prompt, "seed": seed})
            plan, turn = list(reply["actions"][: options.replan]), turn + 1
        seen, _, success, _ = stock.env.step(plan.pop(0).tolist())
        if success:
            return True, step + 1
    return False, options.max_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--suite", default="libero_spatial")
    parser.add_argument("--task", type=int, default=0)
    parser.add_argument("--starts", type=int, nargs="+", default=[0])
    parser.add_argument("--replan", type=int, default=5)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--max-steps", type=int)
    parser.add_argument("--assets")
    options = parser.parse_args()
    options.max_steps = options.max_steps or SUITES[options.suite].max_steps

    began = time.perf_counter()
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    with tempfile.TemporaryDirectory() as config, contextlib.redirect_stdout(sys.stderr):
        os.environ["LIBERO_CONFIG_PATH"] = config
        import libero.libero
        from libero.libero import benchmark

        libero.libero._assets_path_cache = str(find_assets(options.assets))
        suite = benchmark.get_benchmark_dict()[options.suite]()
        prompt = suite.get_task(options.task).language
        states = suite.get_task_init_states(options.task)
        stock = Stock(suite.get_task_bddl_file_path(options.task), options.side)
    policy = WebsocketClientPolicy(options.address)
    ready = time.perf_counter()
    for start in options.starts:
        seen = stock.reset(start, states[start])
        success, steps = play(stock, policy, seen, prompt, start, options)
        line = {"task": options.task, "start": start, "success": success, "steps": steps}
        print(json.dumps(line), flush=True)
    ended = time.perf_counter()
    stock.env.close()
    print(json.dumps({"seconds": round(ended - began, 2), "startup": round(ready - began, 2)}))


if __name__ == "__main__":
    main()
