"""What a replica does with a job, whichever tower it holds."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from cosmos_ray.errors import UserError
from cosmos_ray.inference.batch.records import Record
from cosmos_ray.inference.guardrails import Guardrails, Verdict
from cosmos_ray.inference.jobs import Outcome, Setup


class Stage(Protocol):
    timings: dict[str, float]  # of parts of the last `compute`

    def prepare(self, record: Record, files: dict[str, str]) -> Any: ...

    def compute(
        self, prepared: Sequence[Any], on_step: Callable[[int, int], None]
    ) -> list[Any]: ...

    def finish(self, record: Record, prepared: Any, result: Any) -> Outcome: ...


class Guard:
    """Adds each check to `noted`, and raises if one does not pass."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self._checks = Guardrails(setup.settings.guardrails, device) if setup.guarded else None

    def text(self, noted: list[Verdict], text: str | None, stage: str) -> None:
        if self._checks and text:
            self._note(noted, self._checks.check_text(text, stage))

    def frames(self, noted: list[Verdict], frames: np.ndarray) -> np.ndarray:
        if self._checks:
            frames, verdicts = self._checks.check_frames(frames)
            self._note(noted, verdicts)
        return frames

    def _note(self, noted: list[Verdict], verdicts: list[Verdict]) -> None:
        noted += verdicts
        for verdict in (verdict for verdict in verdicts if not verdict.passed):
            why = f": {verdict.detail}" if verdict.detail else "."
            raise UserError(f"The guardrail {verdict.check} blocked the {verdict.stage}{why}")
