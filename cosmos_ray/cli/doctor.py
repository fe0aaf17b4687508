"""Check this machine: libraries, GPUs, memory and disk."""

import argparse
import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata

import psutil

from cosmos_ray import extras

Finding = tuple[str, str]  # "ok", "note" or "FAIL", and what was found

_REQUIRED = ("torch", "ray", "transformers", "hydra-core")
_QUICKSTART_MEMORY_GIB, _QUICKSTART_DISK_GIB = 10, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    failed = False
    for check in (_libraries, _accelerators, _machine):
        for verdict, text in check():
            print(f"{verdict:<5} {text}", flush=True)
            failed |= verdict == "FAIL"
    return int(failed)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _libraries() -> Iterator[Finding]:
    yield "ok", f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    for name in _REQUIRED:
        found = _version(name)
        yield ("ok", f"{name} {found}") if found else ("FAIL", f"no {name}: reinstall cosmos_ray")
    if present := list(filter(extras.is_installed, extras.MODULES)):
        yield "ok", f"extras: {', '.join(present)}"
    if absent := [name for name in extras.MODULES if name not in present]:
        yield "note", f"extras not installed: {', '.join(absent)}"
        yield "note", f"to add one: {extras.install_command('NAME')}"


def _accelerators() -> Iterator[Finding]:
    try:
        import torch
    except (ImportError, OSError) as error:
        yield "FAIL", f"torch does not import: {error}"
        return
    if not torch.distributed.is_available() or not torch.distributed.is_gloo_available():
        yield "FAIL", "this torch was built without gloo, which the trainer needs"
    if not torch.cuda.is_available():
        if shutil.which("nvidia-smi"):
            yield "FAIL", f"torch (CUDA {torch.version.cuda}) sees no GPU: check the NVIDIA driver"
        else:
            yield "note", "no GPU: runs use the CPU, and sample with Transformers"
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        text = f"GPU {index}: {card.name}, {card.total_memory / 2**30:.0f} GiB"
        yield ("ok", text) if card.major >= 8 else ("FAIL", f"{text}: needs Ampere or newer")
    if vllm := _version("vllm"):
        yield "ok", f"vllm {vllm}"
    else:
        yield "note", extras.missing("vllm", "Fast chat, or sampling from a large model,")


def _machine() -> Iterator[Finding]:
    yield "ok", f"{os.cpu_count()} CPUs"
    for what, size, wanted in (
        ("memory available", psutil.virtual_memory().available, _QUICKSTART_MEMORY_GIB),
        ("disk free here", shutil.disk_usage(".").free, _QUICKSTART_DISK_GIB),
    ):
        text = f"{size / 2**30:.0f} GiB of {what}"
        enough = size >= wanted * 2**30
        yield ("ok", text) if enough else ("note", f"{text}; the quick start wants {wanted}")
    if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").total < 2**31:
        yield "note", "/dev/shm is under 2 GiB, which slows Ray; in Docker, set --shm-size"
    if address := os.environ.get("RAY_ADDRESS"):
        yield "note", f"RAY_ADDRESS is set: runs go to the cluster at {address}"
