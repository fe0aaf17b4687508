"""The files under test, and what reads them."""

import json
import shlex
import socket
import warnings

import yaml

from cosmos_ray.cli.main import main
from cosmos_ray.controller.plan import algorithm_of, load_recipe
from cosmos_ray.controller.team import layout_of
from tests.support import ROOT

CONFIGS = ROOT / "cluster_configs"
MANIFESTS = sorted(CONFIGS.glob("kuberay/*.yaml"))
MANUAL = (ROOT / "docs" / "deployment.md").read_text()
STOP_ENVIRONMENT = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "600"}}  # and no key beside it


def read(path):
    return yaml.safe_load(path.read_text())


def cluster_of(manifest):
    key = {"RayCluster": None, "RayJob": "rayClusterSpec", "RayService": "rayClusterConfig"}
    return manifest["spec"].get(key[manifest["kind"]], manifest["spec"])


def groups_of(manifest):
    cluster = cluster_of(manifest)
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def gpus_of(manifest):
    groups = cluster_of(manifest)["workerGroupSpecs"]
    limits = [group["template"]["spec"]["containers"][0]["resources"]["limits"] for group in groups]
    return sum(
        group["maxReplicas"] * limit.get("nvidia.com/gpu", 0)
        for group, limit in zip(groups, limits, strict=True)
    )


def pinned(package):
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if "==" in line)[package]


def start_options(words):
    """As `ray start` parses them, without running it. It raises on an option that it lacks."""
    with warnings.catch_warnings(action="ignore"):  # Ray Serve's, about Pydantic
        from ray.scripts.scripts import start
    with start.make_context("start", list(words)) as context:
        return context.params


def submitted(text):
    """The entry point of the text's `ray job submit`, which must allow time to save."""
    command = text[text.index("ray job submit --") :].replace("\\\n", " ").splitlines()[0]
    words = shlex.split(command)
    assert json.loads(words[words.index("--runtime-env-json") + 1]) == STOP_ENVIRONMENT
    return words[words.index("--") + 1 :]


def gpus_needed(entry_point, monkeypatch):
    """Of an entry point that passes a dry run, with no network."""

    def refuse(*address):
        raise AssertionError(f"a dry run reached for {address}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    assert entry_point[:4] == ["python", "-m", "cosmos_ray", "train"]
    assert main([*entry_point[3:], "--dry-run", "--config-only"]) == 0
    recipe = load_recipe(entry_point[4], entry_point[5:])
    assert recipe.cluster.device == "cuda"
    layout = layout_of(algorithm_of(recipe).roles(), "cuda")
    return sum(bundle.get("GPU", 0) for bundle in layout.bundles)
