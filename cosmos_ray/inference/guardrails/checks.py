"""Run the checks that the settings name, and say what each one found."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from cosmos_ray.inference.guardrails import classifier, nvidia
from cosmos_ray.inference.guardrails.base import Check, Finding
from cosmos_ray.inference.guardrails.blocklist import Blocklist
from cosmos_ray.inference.guardrails.settings import GuardrailSettings
from cosmos_ray.plugins import failing_as

if TYPE_CHECKING:
    import torch

_QUOTED = re.compile(r'"((?:[^"\\\n]|\\.)*)("?)')  # an answer may be cut off inside a string
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


@dataclass(frozen=True)
class Verdict:
    check: str
    stage: str  # "prompt" or "output"
    passed: bool
    detail: str = ""


def require_available(settings: GuardrailSettings) -> None:
    """Fail now for a check that could not run. Loads no model."""
    Blocklist(settings.blocklist)
    if settings.classifier:
        classifier.require(settings.classifier)
    if settings.uses_nvidia:
        nvidia.require(settings)


def fingerprint(settings: GuardrailSettings) -> str:
    """Changes when the checks do."""
    parts = [
        sorted(Blocklist(settings.blocklist).entries),
        classifier.identity(settings.classifier) if settings.classifier else None,
        nvidia.identity(settings) if settings.uses_nvidia else None,
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


class Guardrails:
    def __init__(self, settings: GuardrailSettings, device: torch.device) -> None:
        self._device, self._offload = device, settings.offload
        self._checks: list[Check] = []
        if settings.blocklist:
            self._checks.append(Check("blocklist", on_text=Blocklist(settings.blocklist)))
        if settings.classifier:
            self._checks.append(classifier.load(settings.classifier))
        if settings.uses_nvidia:  # last, so that the classifier sees the faces
            self._checks += nvidia.load(settings)
        for check in self._checks:
            if check.model is not None:
                check.model.to("cpu" if self._offload else device)

    def check_text(self, text: str, stage: str) -> list[Verdict]:
        """No verdicts for an empty text, which NVIDIA's blocklist would call unsafe."""
        if not text.strip():
            return []
        plain = _unescaped(text)
        return [self._run(c, c.on_text, plain, stage) for c in self._checks if c.on_text]

    def check_frames(self, frames: np.ndarray) -> tuple[np.ndarray, list[Verdict]]:
        """`frames` is uint8 [T, H, W, 3], and stays as it is: faces are blurred in a copy."""
        judges = [(check, check.on_frames) for check in self._checks if check.on_frames]
        frames = frames.copy() if judges else frames
        return frames, [self._run(check, judge, frames, "output") for check, judge in judges]

    def _run(
        self, check: Check, judge: Callable[[Any], Finding], content: Any, stage: str
    ) -> Verdict:
        import torch

        visits = self._offload and check.model is not None
        try:
            with failing_as(f"The guardrail {check.name} gave no verdict on the {stage}"):
                if visits:
                    check.model.to(self._device)
                with torch.no_grad():
                    return Verdict(check.name, stage, *judge(content))
        finally:
            if visits:
                check.model.to("cpu")


def _unescaped(text: str) -> str:
    """With the escapes in JSON's strings spelled out, also in JSON that is fenced or nested."""

    def spell_out(quoted: re.Match[str]) -> str:
        inside = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), quoted[1])
        return f'"{_unescaped(inside)}{quoted[2]}'

    return _QUOTED.sub(spell_out, text).encode(errors="replace").decode()  # half an emoji
