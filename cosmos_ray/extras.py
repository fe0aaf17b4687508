"""The optional libraries, and the command that adds one to the environment that is running."""

import importlib.metadata
import importlib.util
import shlex
import sys
from pathlib import Path

from cosmos_ray.errors import UserError

MODULES = {  # by which an extra is known to be installed
    "vllm": ("vllm",),
    "guardrail": ("cosmos_guardrail",),
    "ui": ("gradio",),
    "wandb": ("wandb",),
    "tune": ("optuna", "gepa"),
    "libero": ("libero",),
    "gym": ("gymnasium",),
    "alpagym": ("grpc",),
    "groot": ("lerobot",),
}
LEROBOT = "lerobot==0.7.1"  # it asks for older libraries than it needs, so no extra can hold it


def is_installed(extra: str) -> bool:
    return all(importlib.util.find_spec(module) for module in MODULES[extra])


def require(extra: str, feature: str, otherwise: str = "") -> None:
    if not is_installed(extra):
        raise UserError(missing(extra, feature, otherwise))


def missing(extra: str, feature: str, otherwise: str = "") -> str:
    """`otherwise` is a way to do without it."""
    advice = f"{feature} needs the extra `{extra}`. Run `{install_command(extra)}`"
    return f"{advice}, or {otherwise}." if otherwise else f"{advice}."


def install_command(extra: str) -> str:
    """It works in any folder and shell, after an install from a wheel, a git URL or a checkout."""
    try:
        # pip takes this name for the installed copy, and adds only what the extra lacks.
        target = f"cosmos-ray[{extra}]=={importlib.metadata.version('cosmos-ray')}"
    except importlib.metadata.PackageNotFoundError:  # run from its sources
        target = f"{Path(__file__).parents[1]}[{extra}]"
    command = pip("install", target)
    return f"{command} && {pip('install', '--no-deps', LEROBOT)}" if extra == "groot" else command


def pip(verb: str, *arguments: str) -> str:
    """A command for this very Python. An environment that uv made has no pip."""
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", verb, *arguments])
    return shlex.join(["uv", "pip", verb, "--python", sys.executable, *arguments])
