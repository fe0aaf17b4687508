"""What every guardrail is reduced to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Finding = tuple[bool, str]  # whether it passed, and why


@dataclass(frozen=True)
class Check:
    name: str
    on_text: Callable[[str], Finding] | None = None
    on_frames: Callable[[np.ndarray], Finding] | None = None  # may retouch them in place
    model: Any = None  # what has to be on the device, by its `to`
