"""Checks of prompts and results. Importing this imports no torch, Ray or Transformers."""

from cosmos_ray.inference.guardrails.checks import (
    Guardrails,
    Verdict,
    fingerprint,
    require_available,
)
from cosmos_ray.inference.guardrails.settings import GuardrailSettings

__all__ = ["GuardrailSettings", "Guardrails", "Verdict", "fingerprint", "require_available"]
