import math

import numpy as np
import pytest

from cosmos_ray.evaluation.metrics import ROTATION, action_errors, psnr, ssim

POSE = ("x", "y", "z", *ROTATION)


def test_psnr_and_ssim_are_those_of_scikit_image():
    t, y, x, c = np.indices((3, 20, 28, 3))
    one = ((x * 9 + y * y + t * 31 + c * 50) % 256).astype(np.uint8)
    other = np.clip(one * 0.8 + (x * y * 7 + c) % 41 * (t + 1), 0, 255).astype(np.uint8)
    # From scikit-image 0.26.0: PSNR of the whole clip, and the mean of each frame's SSIM.
    assert psnr(one, other) == pytest.approx(17.257970266239266, abs=1e-9)
    assert ssim(one, other) == pytest.approx(0.8465642216268282, abs=1e-9)
    assert (psnr(one, one), ssim(one, one)) == (100, pytest.approx(1))


def test_action_errors_by_hand():
    made, reference = np.array([[1.0, 2], [3, 4]]), np.array([[0.0, 2], [6, 4]])
    assert action_errors(made, reference, ()) == {"action_mse": 2.5, "action_mae": 1.0}


def test_columns_that_are_no_rotation():
    still, empty = np.array([[0.0, 0, 0, 1, 0, 0, 0, 1, 0]]), np.zeros((1, 9))
    assert action_errors(empty, still, POSE)["rotation_error_deg"] == 180
    assert "rotation_error_deg" not in action_errors(still, empty, POSE)


def turned(axis, angle):
    """Rodrigues' formula."""
    x, y, z = axis / np.linalg.norm(axis)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross


@pytest.mark.parametrize("seed", range(20))
def test_rotation_error_is_the_angle_turned_however_the_columns_are_scaled_or_sheared(seed):
    rng = np.random.default_rng(seed)
    angles, made, reference = rng.uniform(0, math.pi, 4), [], []
    for angle in angles:
        start = turned(rng.normal(size=3), rng.uniform(0, math.pi))
        first, second, _ = (start @ turned(rng.normal(size=3), angle)).T
        skewed = [first * rng.uniform(0.1, 3), second * rng.uniform(0.1, 3) + first * rng.normal()]
        made.append(np.concatenate([rng.normal(size=3), *skewed, [1]]))
        reference.append(np.concatenate([rng.normal(size=3), *start.T[:2], [0]]))
    errors = action_errors(np.array(made), np.array(reference), (*POSE, "gripper"))
    assert errors["rotation_error_deg"] == pytest.approx(np.degrees(angles).mean(), abs=1e-5)
