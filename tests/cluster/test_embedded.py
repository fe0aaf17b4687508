import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.services import without_a_network

pytestmark = pytest.mark.ray


def test_pitfall_30_embedded_ray_keeps_to_loopback_and_out_of_the_users_home(recipe, tmp_path):
    isolate = without_a_network()
    home = tmp_path / "home"
    home.mkdir()
    ours = ("RAY_", "GLOO_", "NCCL_", "VLLM_", "USE_HUB", "HF_HUB_DISABLE_TELEMETRY")
    bare = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    script = Path(__file__).with_name("isolated_run.py")
    overrides = ["trainer.workers=2", "rollout.workers=1", "cluster.dashboard=true"]
    done = subprocess.run(
        [*isolate, sys.executable, script, recipe, *overrides],
        env=bare | {"HOME": str(home)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["status"] == 0, done.stderr
    assert "Ray dashboard: http://127.0.0.1:8265" in done.stdout
    assert report["control"] > 0 and report["attempts"] == 0
    assert len(report["listening"]) > 8
    assert {host for host, _ in report["listening"]} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert list(home.iterdir()) == []
