"""The rewards for pictures and videos that need no weights."""

import io
import statistics
from collections.abc import Callable

import numpy as np
from PIL import Image

MAX_FRAMES = 8  # that stand for a video
_FLOW_SIDE = 96  # pixels of the shorter side, so that a score does not depend on the resolution
_GREY = np.array([0.299, 0.587, 0.114], np.float32)


def some_frames(video: np.ndarray, count: int = MAX_FRAMES) -> np.ndarray:
    """The middle frames of `count` equal stretches."""
    count = min(count, len(video))
    return video[(2 * np.arange(count) + 1) * len(video) // (2 * count)]


def sharpness(video: np.ndarray) -> float:
    """The root mean square of the Laplacian of brightness, which runs from 0 to 1."""
    grey = some_frames(video) @ _GREY / 255
    around = grey[:, :-2, 1:-1] + grey[:, 2:, 1:-1] + grey[:, 1:-1, :-2] + grey[:, 1:-1, 2:]
    return float(np.sqrt(np.mean((around - 4 * grey[:, 1:-1, 1:-1]) ** 2)))


def jpeg_compressibility(video: np.ndarray) -> float:
    """Minus the bits for each pixel of a JPEG of quality 95."""
    sizes = []
    for frame in some_frames(video):
        Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=95)
        sizes.append(file.tell())
    return -8 * statistics.fmean(sizes) / (video.shape[1] * video.shape[2])


def motion(video: np.ndarray, fps: float) -> float:
    """How fast edges move steadily, in shorter sides a second."""
    import cv2

    if len(video) < 3:
        raise ValueError(f"it needs at least 3 frames, and got {len(video)}. Set data.num_frames")
    scale = _FLOW_SIDE / min(video.shape[1:3])
    how = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    frames = [cv2.resize(frame, None, fx=scale, fy=scale, interpolation=how) for frame in video]
    speeds = []
    for before, now, after in zip(frames, frames[1:], frames[2:], strict=False):
        (back, fit_back), (ahead, fit_ahead) = _flow(now, before), _flow(now, after)
        # What came from one side and leaves to the other. Jitter returns, and noise wanders.
        steady = np.sqrt(np.maximum(-(back * ahead).sum(-1), 0))
        edges = np.square(np.gradient(now.astype(np.float32), axis=(0, 1))).sum((0, -1))
        speeds.append((steady * edges).sum() / max(edges.sum(), 1) * fit_back * fit_ahead)
    return statistics.fmean(speeds) * fps / _FLOW_SIDE


def _flow(start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, float]:
    """Where each pixel goes, and the share of the change that this explains."""
    import cv2

    greys = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in (start, end)]
    flow = cv2.calcOpticalFlowFarneback(*greys, None, 0.5, 3, 31, 3, 7, 1.5, 0)  # type: ignore[call-overload]
    y, x = np.indices(start.shape[:2], np.float32)
    moved = cv2.remap(
        end, x + flow[..., 0], y + flow[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    left, change = (np.square(start.astype(np.float32) - each).sum() for each in (moved, end))
    return flow, max(1 - left / max(change, 1), 0)


PIXELS: dict[str, Callable[..., float]] = {
    "motion": motion,
    "sharpness": sharpness,
    "jpeg_compressibility": jpeg_compressibility,
}
