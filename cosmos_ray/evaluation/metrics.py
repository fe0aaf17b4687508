"""How far frames and actions are from their references. Both sides have the same shape."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

MAX_PSNR = 100.0  # of identical frames: JSON has no infinity, and a mean could not recover from it
ROTATION = ("r11", "r21", "r31", "r12", "r22", "r32")
_WINDOW = 7
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2


def psnr(made: np.ndarray, reference: np.ndarray) -> float:
    """Of bytes [T, H, W, 3], from the whole clip's error rather than each frame's."""
    pairs = zip(made, reference, strict=True)
    error = np.mean([np.square(one.astype(float) - other).mean() for one, other in pairs])
    return min(10 * math.log10(255**2 / error), MAX_PSNR) if error else MAX_PSNR


def ssim(made: np.ndarray, reference: np.ndarray) -> float:
    """Of bytes [T, H, W, 3], as scikit-image has it by default, averaged over the frames."""
    pairs = zip(made, reference, strict=True)
    return float(np.mean([_ssim(one.astype(float), other.astype(float)) for one, other in pairs]))


def action_errors(
    made: np.ndarray, reference: np.ndarray, channels: Sequence[str]
) -> dict[str, float]:
    """Of [T, D]. `channels` are the columns' names, where they are known."""
    gap = made.astype(float) - reference
    errors = {"action_mse": float(np.square(gap).mean()), "action_mae": float(np.abs(gap).mean())}
    if set(ROTATION) <= set(channels):
        columns = [channels.index(name) for name in ROTATION]
        one, other = (_rotations(each[:, columns].astype(float)) for each in (made, reference))
        if np.isfinite(other).all():
            cosines = ((one * other).sum(axis=(1, 2)) - 1) / 2
            angles = np.arccos(np.nan_to_num(cosines, nan=-1).clip(-1, 1))
            errors["rotation_error_deg"] = math.degrees(angles.mean())
    return errors


def _ssim(x: np.ndarray, y: np.ndarray) -> float:
    def mean(planes: np.ndarray) -> np.ndarray:
        edge = _WINDOW // 2  # only whole windows count
        return cv2.blur(planes, (_WINDOW, _WINDOW))[edge:-edge, edge:-edge]

    mean_x, mean_y, unbiased = mean(x), mean(y), _WINDOW**2 / (_WINDOW**2 - 1)
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    variances = unbiased * (mean(x * x + y * y) - squares)
    covariance = unbiased * (mean(x * y) - product)
    brightness = (2 * product + _C1) / (squares + _C1)
    return float((brightness * (2 * covariance + _C2) / (variances + _C2)).mean())


def _rotations(columns: np.ndarray) -> np.ndarray:
    """By Gram-Schmidt, as a model's columns are not orthonormal. NaN where they span no plane."""

    def unit(vectors: np.ndarray) -> np.ndarray:
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors / np.where(lengths > 1e-9, lengths, np.nan)

    first, second = unit(columns[:, :3]), columns[:, 3:]
    second = unit(second - first * (first * second).sum(axis=1, keepdims=True))
    return np.stack([first, second, np.cross(first, second)], axis=2)
