"""One picture of all of a robot's cameras."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from cosmos_ray.config.conventions import Conventions


def joined(images: Sequence[np.ndarray], rules: Conventions) -> np.ndarray:
    first, *others = images
    down, across = first.shape[:2]
    if others and rules.layout == "first_above":
        below = [_resized(each, down // len(others), across // len(others)) for each in others]
        whole = np.vstack([first, _resized(np.hstack(below), len(below[0]), across)])
    else:
        whole = np.hstack([first, *(_resized(each, down, across) for each in others)])
    width = rules.image_width or round(whole.shape[1] * rules.image_height / len(whole))
    return _resized(whole, rules.image_height, width)


def _resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    if image.shape[:2] == (height, width):
        return image
    planes = torch.tensor(image).permute(2, 0, 1)[None]
    scaled = F.interpolate(planes, (max(height, 1), max(width, 1)), mode="bilinear")
    return scaled[0].permute(1, 2, 0).numpy()
