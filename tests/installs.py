"""Install the last commit as a user would, with the newest libraries, and run the quick start.

    .venv/bin/python tests/installs.py wheel --python python3.11
    .venv/bin/python tests/installs.py git --python python3.12 --extras rl.max_steps=2

It needs a package index, about 12 GB and five minutes, so it is no part of `make test`.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from uv import find_uv_bin

from cosmos_ray.extras import MODULES

ROOT = Path(__file__).resolve().parents[1]
SHOWN = ("torch", "ray", "transformers", "diffusers", "numpy", "av", "opencv-python-headless")
EXPORT = "outputs/grpo_quickstart/export"
NEEDING = {  # the others need a GPU or a checkpoint to be missed, or come with Ray
    "tune": "tune sft/quickstart rl.optimizer.lr=1e-5,1e-4 --dry-run",
    "wandb": "train grpo/quickstart job.wandb_mode=offline",
    "ui": f"serve --checkpoint-path {EXPORT} --ui --dry-run",
    "guardrail": "generate -i sample.json -o made --checkpoint-path Cosmos3-Nano --dry-run",
    "libero": "eval --suite libero_goal --scripted -o goal",
    "gym": "eval --suite gym:CartPole-v1 --scripted -o pole",
}


class User:
    """With a new environment, in an empty folder."""

    def __init__(self, home: Path, python: str) -> None:
        self.folder, self.bin = home / "work", home / "venv/bin"
        self.folder.mkdir(parents=True)
        unset = ("PYTHONPATH", "VIRTUAL_ENV", "RAY_ADDRESS")
        self._variables = {k: v for k, v in os.environ.items() if k not in unset}
        self._variables["PATH"] = f"{self.bin}:{os.environ['PATH']}:{Path(find_uv_bin()).parent}"
        self.run("uv", "venv", "-q", "--no-python-downloads", "--python", python, self.bin.parent)

    def run(self, *command: str | Path) -> None:
        print("$", *command, flush=True)
        subprocess.run(command, cwd=self.folder, env=self._variables, check=True)

    def output(self, *command: str | Path) -> str:
        both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=self.folder, env=self._variables, **both).stdout


def checked_wheel(user: User, home: Path) -> Path:
    user.run("git", "clone", "--quiet", ROOT, clone := home / "clone")
    user.run("uv", "build", "-q", "--python", user.bin / "python", clone, "-o", home / "dist")
    (wheel,) = (home / "dist").glob("*.whl")
    tracked = user.output("git", "-C", clone, "ls-files", "cosmos_ray", "recipes").splitlines()
    expected = {re.sub("^recipes/", "cosmos_ray/recipes/", name) for name in tracked}
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == expected, f"lacking or stray in the wheel: {held ^ expected}"
    return wheel


def check_extras(user: User) -> None:
    """A missing one is named with a command. All of them resolve, and one is installed."""
    (user.folder / "sample.json").write_text('{"name": "a", "prompt": "A cat."}')
    commands = {}
    for extra, words in NEEDING.items():
        print(said := user.output("cosmos-ray", *words.split()))
        named = re.search(rf"`([^`]*cosmos-ray\[{extra}\][^`]*)`", said)
        assert named and "Traceback" not in said, f"{extra} is not named as it should be"
        commands[extra] = named[1]
    for extra in MODULES:  # beside the newest libraries, a resolver may choose very old ones
        user.run("sh", "-c", commands["tune"].replace("[tune]", f"[{extra}]") + " -q --dry-run")
    user.run("sh", "-c", commands["tune"])
    user.run("cosmos-ray", *NEEDING["tune"].split())


def check(home: Path, arguments: argparse.Namespace) -> None:
    user = User(home, arguments.python)
    source = checked_wheel(user, home) if arguments.source == "wheel" else f"git+{ROOT.as_uri()}"
    user.run("uv", "pip", "install", "-q", "--python", user.bin / "python", source)
    frozen = user.output("uv", "pip", "freeze", "--python", user.bin / "python").split()
    print(*(line for line in frozen if line.partition("==")[0] in SHOWN))
    user.run("cosmos-ray", "doctor")
    user.run("cosmos-ray", "train", "grpo/quickstart", *arguments.overrides)
    assert list((user.folder / EXPORT).glob("*.safetensors")), "the run exported no weights"
    if arguments.extras:
        check_extras(user)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", choices=["wheel", "git"])
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="of the quick start")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--extras", action="store_true", help="also ask for the missing extras")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work there, and remove nothing")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        check((arguments.keep or Path(scratch)).absolute(), arguments)
    print("passed")
