"""Pictures fitted into a square. Each library has its own filter, and a model is used to one."""

from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from cosmos_ray.models.policies.pi05 import lerobot_layout, openpi_layout


def fitted(image: np.ndarray, side: int, layout: ModuleType) -> np.ndarray:
    """Bytes [side, side, 3]."""
    if (shape := image.shape[:2]) == (side, side):
        return image
    centred = layout in (openpi_layout, lerobot_layout)
    # In the order in which each library divides, since rounding down can differ by a pixel.
    scaled = [n / (max(shape) / side) if centred else n * (side / max(shape)) for n in shape]
    down, across = (max(int(length), 1) for length in scaled)
    if layout is openpi_layout:
        image = np.asarray(Image.fromarray(image).resize((across, down), Image.Resampling.BILINEAR))
    else:
        planes = torch.from_numpy(image.copy()).permute(2, 0, 1)[None]
        if layout is lerobot_layout:
            planes = F.interpolate(planes.float(), (down, across), mode="bilinear").round().byte()
        else:
            planes = F.interpolate(planes, (down, across), mode="bicubic", antialias=True)
        image = planes[0].permute(1, 2, 0).numpy()
    # Transformers pads after it has normalised, so with grey.
    square = np.full((side, side, 3), 0 if centred else 128, np.uint8)
    top, left = ((side - down) // 2, (side - across) // 2) if centred else (0, 0)
    square[top : top + down, left : left + across] = image
    return square
