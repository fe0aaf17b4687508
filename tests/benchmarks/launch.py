"""Time whole commands, from their launch to the end of their first step.

python launch.py gpu          ours and TRL's on the GRPO workload, with empty compiler caches; and
                              ours again. Each script's own result is shown too
python launch.py quickstart   `cosmos-ray train grpo/quickstart`, three times
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")
FIRST_STEP = re.compile(r"^step +1/|^\{'loss'")  # ours, and TRL's


def launch(name, words, caches=None):
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    environment |= {each: f"{caches}/{each}" for each in CACHES if caches}
    began, first = time.monotonic(), None
    with subprocess.Popen(
        [sys.executable, *words], cwd=HERE, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout:
            print(f"{time.monotonic() - began:6.1f} {line}", end="", flush=True)
            if first is None and FIRST_STEP.match(line):
                first = round(time.monotonic() - began, 1)
    if process.returncode:
        sys.exit(f"{name} failed")
    if caches and not any(Path(caches).rglob("*.cubin")):
        sys.exit(f"{name} kept its kernels elsewhere, so its caches may not have been empty")
    print("RESULT", json.dumps({"launch": name, "first_step_s": first}), flush=True)


def gpu(scratch):
    making = "import workloads; workloads.language_model()"
    subprocess.run([sys.executable, "-c", making], cwd=HERE, check=True)
    for state in ("cold", "warm"):
        launch(f"ours, {state}", ["grpo.py", "gpu"], f"{scratch}/ours")
    launch("TRL, cold", ["peer_trl.py", "grpo"], f"{scratch}/peer")


def quickstart(scratch):
    command = ["-m", "cosmos_ray", "train", "grpo/quickstart", "rl.max_steps=2"]
    for run in range(3):
        launch("quick start", [*command, "rl.save_final=false", f"job.output_dir={scratch}/{run}"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"gpu": gpu, "quickstart": quickstart}[sys.argv[1]](folder)
