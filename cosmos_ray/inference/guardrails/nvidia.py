"""The parts of NVIDIA's `cosmos-guardrail`, called one by one.

Its own `CosmosSafetyChecker` does not say which checks ran, and reads a crash as a pass.
"""

import importlib
import importlib.metadata
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np

from cosmos_ray import extras
from cosmos_ray.errors import UserError
from cosmos_ray.inference.guardrails.base import Check, Finding
from cosmos_ray.inference.guardrails.nvidia_weights import (
    ALTERNATIVES,
    GATED_REPOSITORY,
    weights_of,
)
from cosmos_ray.inference.guardrails.settings import GuardrailSettings
from cosmos_ray.plugins import describe_failure

_INSTALL = f"Run `{extras.install_command('guardrail')}`"
_HEADLESS = (
    "It brings the OpenCV for desktops: run "
    f"`{extras.pip('install', '--force-reinstall', '--no-deps', 'opencv-python-headless')}`"
)
_FRAMES_AT_ONCE = 16  # the face detector puts all that it is given on the device, in float32


def require(settings: GuardrailSettings) -> None:
    _version()
    for weights in weights_of(settings):
        weights.require()
    _package()  # last, since it takes seconds


def identity(settings: GuardrailSettings) -> list[str]:
    return [_version(), *(line for each in weights_of(settings) for line in each.identity())]


def load(settings: GuardrailSettings) -> list[Check]:
    import torch

    package = _package()
    folder, text_model = (str(weights.fetch()) for weights in weights_of(settings))
    try:
        # The package takes no folder, and loads tensors onto the device that they were saved from.
        with (
            patch.object(package, "snapshot_download", lambda *_, **__: folder),
            patch.object(torch, "load", partial(torch.load, map_location="cpu")),
        ):
            blocklist, detector = package.Blocklist(), package.RetinaFaceFilter()
        guard = package.Qwen3Guard(text_model)
    except Exception as error:
        raise UserError(
            f"Loading NVIDIA's guardrail from {folder} and {text_model} failed: "
            f"{describe_failure(error)}. Download them again. {ALTERNATIVES}"
        ) from error
    guard.model.generation_config.do_sample = False  # or verdicts would follow the global seed
    return [
        Check("nvidia/blocklist", on_text=partial(_look_up, package, blocklist)),
        Check("nvidia/qwen3guard", on_text=partial(_rate, guard), model=guard),
        Check("nvidia/face_blur", on_frames=partial(_blur_faces, detector), model=detector),
    ]


def _version() -> str:
    try:
        return importlib.metadata.version("cosmos-guardrail")
    except importlib.metadata.PackageNotFoundError:
        raise UserError(
            f"Guardrails are on, but the package cosmos-guardrail is not installed. {_INSTALL}, "
            f"accept the terms of the gated https://huggingface.co/{GATED_REPOSITORY} and set "
            f"HF_TOKEN. {ALTERNATIVES}"
        ) from None


def _package() -> ModuleType:
    found = f"cosmos-guardrail {_version()}"
    try:
        package = importlib.import_module("cosmos_guardrail.cosmos_guardrail")
    except Exception as error:
        lacks_desktop = ".so" in str(error) and "cv2" in describe_failure(error)
        raise UserError(
            f"Importing {found} failed: {describe_failure(error)}. "
            f"{_HEADLESS if lacks_desktop else _INSTALL}. {ALTERNATIVES}"
        ) from error
    for part in ("Blocklist", "CENSOR", "Qwen3Guard", "RetinaFaceFilter", "snapshot_download"):
        if not hasattr(package, part):
            raise UserError(f"{found} has no {part}. {_INSTALL}. {ALTERNATIVES}")
    return package


def _look_up(package: ModuleType, blocklist: Any, text: str) -> Finding:
    # It censors with `*`, then blocks any text with a `*`. This mark it drops from its input.
    with patch.object(package, "CENSOR", "\N{FULL BLOCK}"):
        try:
            passed, _ = blocklist.is_safe(text)  # the message repeats the text that it blocks
        except IndexError:  # it has censored a phrase, and lost count of the words
            passed = False
    return passed, "" if passed else "contains a listed word or phrase"


def _rate(guard: Any, text: str) -> Finding:
    passed, _ = guard.extract_label_and_categories(text)  # `is_safe` is True after any error
    return passed, "" if passed else "rated unsafe"


def _blur_faces(detector: Any, frames: np.ndarray) -> Finding:
    changed = 0
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        part = frames[start : start + _FRAMES_AT_ONCE]
        blurred = detector.postprocess(part.copy())
        changed += int((blurred != part).any(axis=(1, 2, 3)).sum())
        part[:] = blurred
    return True, f"blurred faces in {changed} of {len(frames)} frames"
