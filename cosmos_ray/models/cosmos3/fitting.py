"""Bring a user's pictures to the size that is generated."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.video_processor import VideoProcessor
from PIL import Image
from torch import Tensor

EDIT_SIDE, EDIT_STEP = 512, 32


def covering(frames: np.ndarray, width: int, height: int) -> np.ndarray:
    """Scaled until they cover that size, and cut to it around the centre."""
    if frames.shape[1:3] == (height, width):
        return frames
    scale = max(width / frames.shape[2], height / frames.shape[1])
    size = [math.ceil(scale * side) for side in frames.shape[1:3]]
    top, left = round((size[0] - height) / 2), round((size[1] - width) / 2)

    def fitted(frame: np.ndarray) -> np.ndarray:
        planes = torch.tensor(frame, dtype=torch.float32).permute(2, 0, 1)[None]
        scaled = F.interpolate(planes, size, mode="bilinear", antialias=True)[0]
        cut = scaled[:, top : top + height, left : left + width]
        return cut.round().clamp(0, 255).byte().permute(1, 2, 0).numpy()

    return np.stack([fitted(frame) for frame in frames])


def for_editing(frame: np.ndarray) -> np.ndarray:
    scale = min(EDIT_SIDE / max(frame.shape[:2]), 1)
    height, width = (
        max(round(side * scale) // EDIT_STEP, 1) * EDIT_STEP for side in frame.shape[:2]
    )
    return np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.LANCZOS))


def shrunk_into(across: int, down: int, width: int, height: int) -> tuple[int, int]:
    scale = min(width / across, height / down, 1)
    return max(int(scale * across + 0.5), 1), max(int(scale * down + 0.5), 1)


def on_canvas(
    frames: np.ndarray, width: int, height: int, exact: bool = False
) -> tuple[Tensor, int, int]:
    """Pixels, shrunk if need be and mirrored to the right and below; and the picture's size.
    Unless it is `exact`, a picture first shrinks to whole latents, as in Diffusers."""
    processor = VideoProcessor(vae_scale_factor=1 if exact else 16, resample="bilinear")

    def placed(frame: np.ndarray) -> tuple[Tensor, int, int]:
        pixels = processor.preprocess(Image.fromarray(frame))
        across, down = shrunk_into(pixels.shape[3], pixels.shape[2], width, height)
        if (down, across) != pixels.shape[2:]:
            pixels = F.interpolate(pixels, (down, across), mode="bicubic", antialias=True)
        mode = "reflect" if width < 2 * across and height < 2 * down else "replicate"
        return F.pad(pixels, (0, width - across, 0, height - down), mode)[0], across, down

    each = [placed(frame) for frame in frames]
    return torch.stack([pixels for pixels, _, _ in each], dim=1), *each[0][1:]


def mirrored_to(frames: np.ndarray, count: int) -> np.ndarray:
    """Lengthened by playing them backwards."""
    order = np.arange(len(frames))
    while len(order) < count:
        order = np.concatenate([order, order[:0:-1] if len(order) > 1 else order.repeat(count)])
    return frames[order[:count]]
