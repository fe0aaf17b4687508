"""The statistics that LeRobot keeps of a feature, in an episode and in a whole data set."""

from typing import Any

import numpy as np
from PIL import Image

Summary = dict[str, list[Any]]
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
NAMES = ("min", "max", "mean", "std", "count", *_QUANTILES)


def of_numbers(values: np.ndarray) -> Summary:
    rows = values.reshape(len(values), -1).astype(np.float64)
    moments = rows.min(0), rows.max(0), rows.mean(0), rows.std(0)
    return _summary(len(rows), np.vstack([*moments, np.quantile(rows, [*_QUANTILES.values()], 0)]))


def of_pictures(frames: np.ndarray) -> Summary:
    """Of every pixel, in 0..1, as [3, 1, 1]. As in LeRobot, `count` is that of the frames."""
    counts = sum(np.array(Image.fromarray(frame).histogram()) for frame in frames)
    levels, channels = np.arange(256) / 255, []
    for weights in np.reshape(counts, (3, 256)):
        mean, seen = np.average(levels, weights=weights), levels[weights > 0]
        std = np.average((levels - mean) ** 2, weights=weights) ** 0.5
        cuts = np.quantile(levels, [*_QUANTILES.values()], method="inverted_cdf", weights=weights)
        channels.append([seen[0], seen[-1], mean, std, *cuts])
    return _summary(len(frames), np.transpose(channels)[..., None, None])


def merged(*parts: Summary) -> Summary:
    """Exact but for the quantiles, of which the outermost are kept, as LeRobot keeps them."""
    each = {name: np.array([part[name] for part in parts]) for name in parts[0]}
    counts = each["count"][:, 0]
    mean = np.average(each["mean"], 0, counts)
    std = np.average(each["std"] ** 2 + (each["mean"] - mean) ** 2, 0, counts) ** 0.5
    cuts = [each[name].max(0) if q > 0.5 else each[name].min(0) for name, q in _QUANTILES.items()]
    values = np.stack([each["min"].min(0), each["max"].max(0), mean, std, *cuts])
    return _summary(int(counts.sum()), values)


def _summary(count: int, values: np.ndarray) -> Summary:
    rows = values.tolist()
    return dict(zip(NAMES, [*rows[:4], [count], *rows[4:]], strict=True))
