"""No test builds the image. These keep its recipe in step with the repository."""

import re
import subprocess
import tomllib

import pytest

from tests.support import ROOT

TEXT = (ROOT / "deployments" / "Dockerfile").read_text().replace("\\\n", "")
ARGUMENTS = dict(re.findall(r'(?m)^ARG (\w+)="?([^"\n]*)', TEXT))
COMMANDS = re.findall(r"(?m)^RUN (.*)", TEXT)


def install(**environment):
    """The step that chooses the wheels, with a `uv` that prints its arguments."""
    (step,) = [command for command in COMMANDS if "--torch-backend" in command]
    words = ["bash", "-euo", "pipefail", "-c", f'uv() {{ echo "$@"; }}; {step}']
    options = {"cwd": ROOT, "capture_output": True, "text": True}
    return subprocess.run(words, env=ARGUMENTS | environment, **options)


def test_every_command_parses():
    for command in COMMANDS:
        subprocess.run(["bash", "-n", "-c", command], check=True)


def test_it_copies_and_installs_what_exists():
    copied = {name for line in re.findall(r"(?m)^COPY (.*) \S+$", TEXT) for name in line.split()}
    assert copied == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert all((ROOT / name).exists() for name in copied)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(ARGUMENTS["EXTRAS"].split(",")) <= set(project["optional-dependencies"])


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"CUDA_VERSION": "13.0.2"}, "--torch-backend cu130"),
        ({"CUDA_VERSION": "12.8.1", "EXTRAS": "ui,wandb"}, "--torch-backend cu128"),
        ({"CUDA_VERSION": "12.8.1", "VLLM_WHEEL": "file:///v.whl"}, "vllm @ file:///v.whl"),
    ],
)
def test_the_wheels_follow_the_bases_cuda(environment, expected):
    result = install(**environment)
    assert result.returncode == 0 and expected in result.stdout


@pytest.mark.parametrize(("cuda", "remedy"), [("12.8.1", "VLLM_WHEEL"), ("12.4.1", "use 12.8")])
def test_a_base_that_the_wheels_do_not_suit_is_refused(cuda, remedy):
    result = install(CUDA_VERSION=cuda)
    assert (result.returncode, result.stdout) == (1, "") and remedy in result.stderr
