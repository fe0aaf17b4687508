import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.models.cosmos3.controls import BLUR_FACTORS, blurred, edges

THRESHOLDS = [
    ("very_low", 20, 50),
    ("low", 50, 100),
    ("medium", 100, 200),
    ("high", 200, 300),
    ("very_high", 300, 400),
]


def step(left, right):
    frames = np.empty((1, 64, 16, 3), np.uint8)
    frames[:, :, :8], frames[:, :, 8:] = left, right
    return frames


@pytest.mark.parametrize(("preset", "low", "high"), THRESHOLDS)
def test_an_edge_starts_above_one_threshold_and_goes_on_above_the_other(preset, low, high):
    # Sobel's filter answers a step of n with 4 n.
    assert not edges(step(0, high // 4), preset).any()
    line = np.zeros((1, 64, 16, 3), np.uint8)
    line[:, :, 7] = 255
    np.testing.assert_array_equal(edges(step(0, high // 4 + 1), preset), line)
    for end, reaches in [(low // 4 + 1, True), (low // 4, False)]:
        fading = np.maximum(high // 4 + 5 - np.arange(64), end)[:, None, None]
        assert edges(step(0, fading), preset)[0, -1].any() == reaches


def test_edges_part_colours_of_the_same_brightness():
    frames = np.concatenate([step((255, 0, 0), (0, 130, 0)), step(76, 76)])
    assert [frame.any() for frame in edges(frames, "medium")] == [True, False]


@pytest.mark.parametrize(
    ("preset", "filtered", "bilateral", "coarse"),
    [
        ("very_low", (288, 96), (13, 60, 40), (72, 24)),
        ("low", (72, 24), (3, 15, 10), (72, 24)),
        ("medium", (144, 48), (7, 30, 20), (28, 9)),
        ("high", (288, 96), (13, 60, 40), (18, 6)),
        ("very_high", (72, 24), (3, 15, 10), (18, 6)),
    ],
)
def test_blur_follows_sizes_worked_out_by_hand(preset, filtered, bilateral, coarse):
    frames = np.random.default_rng(0).integers(0, 256, (2, 96, 288, 3), np.uint8)
    expected = cv2.resize(frames[1], filtered, interpolation=cv2.INTER_AREA)
    expected = cv2.resize(cv2.bilateralFilter(expected, *bilateral), (288, 96))
    for size in (coarse, (288, 96)):
        expected = cv2.resize(expected, size, interpolation=cv2.INTER_CUBIC)
    np.testing.assert_array_equal(blurred(frames, preset)[1], expected)


def test_no_blur_leaves_out_the_filter_too():
    frames = np.random.default_rng(0).integers(0, 256, (1, 96, 288, 3), np.uint8)
    np.testing.assert_array_equal(blurred(frames, "none"), frames)


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.tuples(*[st.integers(0, 255)] * 3),
    st.sampled_from(list(BLUR_FACTORS)),
)
def test_a_flat_view_of_any_size_stays_flat(height, width, colour, preset):
    frames = np.broadcast_to(np.array(colour, np.uint8), (2, height, width, 3))
    np.testing.assert_allclose(blurred(frames, preset).astype(int), frames, atol=1)
    np.testing.assert_array_equal(edges(frames, "very_low"), frames * 0, strict=True)
