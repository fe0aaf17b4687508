"""Schemathesis sends what our OpenAPI document allows, and much that it does not."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.serving.server import TOKEN

pytestmark = pytest.mark.ray


@pytest.mark.parametrize("examples", [8, pytest.param(150, marks=pytest.mark.slow)])
def test_no_request_gets_a_500(server, tmp_path, examples):
    words = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    words += ["--checks", "not_a_server_error", "--header", f"Authorization: Bearer {TOKEN}"]
    words += ["--max-examples", str(examples), "--seed", "0", "--request-timeout", "120"]
    words += ["--phases", "examples,fuzzing" + ",coverage" * (examples > 10)]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout[-1500:])
    assert done.returncode == 0, done.stdout[-6000:]
    operations = sum(map(len, server.ok("/openapi.json")["paths"].values()))
    assert f"Tested: {operations}" in done.stdout
    assert server.post("/generate", json={"num_steps": 0}).status_code == 422
