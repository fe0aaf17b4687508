"""Sequences of token ids."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
