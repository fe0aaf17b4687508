import os

import pytest

from cosmos_ray.cli.main import main


@pytest.mark.parametrize(
    ("script", "device"),
    [("echo '[N/A]'", "cuda"), ("echo 'Failed to initialize NVML'; exit 18", "cpu")],
    ids=["unified memory", "no driver"],
)
def test_a_probe_that_tells_nothing_stops_nothing(tmp_path, monkeypatch, capsys, script, device):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert main(["train", "sft/quickstart", "--dry-run", "--config-only"]) == 0
    assert f"device: {device}" in capsys.readouterr().out
