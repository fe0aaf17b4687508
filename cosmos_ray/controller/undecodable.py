"""How many clips a run may skip because they cannot be decoded."""

import math
from collections.abc import Sequence

from cosmos_ray.errors import UserError
from cosmos_ray.progress import Progress

SPAN = 1000  # rows: a data set that is all broken fails within its first so many


class Undecodable:
    def __init__(self, share: float, rows: int, progress: Progress, count: int = 0) -> None:
        self._share, self._span, self._progress = share, min(rows, SPAN), progress
        self.count = count

    def in_training(self, reasons: Sequence[str], rows_seen: int) -> None:
        """The allowance is given a span ahead, since the bad rows may well come first."""
        rows = self._span * math.ceil(rows_seen / self._span)
        self._skip(reasons, self.count, math.floor(self._share * rows + 1e-9), rows, "training")
        self.count += len(reasons)

    def in_validation(self, reasons: Sequence[str], before: int, rows: int) -> None:
        """Rounded up, since one bad clip may be a large share of the few that are held out."""
        allowed = min(math.ceil(self._share * rows - 1e-9), rows - 1)
        self._skip(reasons, before, allowed, rows, "validation")

    def _skip(self, reasons: Sequence[str], before: int, allowed: int, rows: int, use: str) -> None:
        for count, reason in enumerate(reasons, before + 1):
            if count > allowed:
                raise UserError(
                    f"{reason.rstrip('.')}. That makes {count} {use} rows that cannot be decoded, "
                    f"and data.max_undecodable={self._share:g} allows {allowed} in {rows}. Mend or "
                    "remove them, or raise it."
                )
            self._progress.say(f"warning: skipped {reason}")
