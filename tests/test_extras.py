"""tests/installs.py runs these commands for real, in new environments."""

import importlib.metadata
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from cosmos_ray import __version__, extras
from cosmos_ray.cli.main import main
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.controller.reach import require_extras
from cosmos_ray.errors import UserError

ROOT = Path(__file__).parents[1]


def test_every_extra_for_users_is_known():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(extras.MODULES) == set(declared["optional-dependencies"]) - {"dev", "bench"}
    assert declared["version"] == __version__
    assert extras.LEROBOT in (ROOT / "constraints.txt").read_text().split()


def test_the_command_names_this_python_and_the_installed_copy(monkeypatch):
    monkeypatch.setattr(sys, "executable", python := "/my envs/bin/python")
    target = f"cosmos-ray[ui]=={__version__}"
    assert shlex.split(extras.install_command("ui")) == [python, "-m", "pip", "install", target]
    monkeypatch.setitem(sys.modules, "pip", None)
    uv = ["uv", "pip", "install", "--python", python]
    assert shlex.split(extras.install_command("ui")) == [*uv, target]
    # Without an installed copy, that name would be looked up in a registry.
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter(()))
    assert shlex.split(extras.install_command("ui")) == [*uv, f"{ROOT}[ui]"]


def test_a_run_names_what_its_actors_would_lack(tiny_model, monkeypatch):
    def check(recipe, *overrides, on_gpus=True):
        require_extras(load_recipe(recipe, [f"model.path={tiny_model}", *overrides]), on_gpus)

    for module in ("vllm", "libero"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r"cosmos-ray\[vllm\]"):
        check("grpo/quickstart", "rollout.engine=vllm")
    check("grpo/quickstart", "rollout.engine=transformers")
    check("grpo/quickstart", on_gpus=False)
    with pytest.raises(UserError, match=r"cosmos-ray\[libero\]"):
        check("ppo/libero_small")
    check("ppo/libero_small", "simulator.runtime_env={py_executable: /opt/bin/python}")


def test_a_dry_run_warns_of_each_missing_extra(tiny_model, tmp_path, monkeypatch, capsys):
    for extra in ("wandb", "vllm"):
        monkeypatch.setitem(sys.modules, extra, None)
    keys = ["job.wandb_mode=offline", "cluster.device=cuda", "rollout.engine=vllm"]
    keys += [f"model.path={tiny_model}", f"job.output_dir={tmp_path}"]
    assert main(["train", "grpo/quickstart", *keys, "--dry-run"]) == 0
    said = "".join(capsys.readouterr())
    assert "cosmos-ray[wandb]" in said and "cosmos-ray[vllm]" in said


def test_a_server_says_why_it_has_no_page(tiny_model, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gradio", None)
    serve = ["serve", "--checkpoint-path", str(tiny_model), "--dry-run"]
    assert main(serve) == 0 and "cosmos-ray[ui]" in capsys.readouterr().out
    assert main([*serve, "--no-ui"]) == 0 and "page" not in capsys.readouterr().out
    assert main([*serve, "--ui"]) == 2 and "cosmos-ray[ui]" in capsys.readouterr().err
