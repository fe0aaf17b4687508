import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cosmos_ray.monitoring.chart import draw, step_axis, value_axis
from cosmos_ray.monitoring.curves import read_curves


def curve(values, steps=None):
    pairs = zip(steps or range(len(values)), values, strict=True)
    return read_curves({"step": step, "x": value} for step, value in pairs)["x"]


def test_two_curves_share_their_axes():
    curves = {"train": curve([1.0, 7.5, 4.0], [1, 2, 4]), "val": curve([2.0, 6.0], [0, 4])}
    chart = draw("x", curves, step_axis(0, 4))
    assert chart.y_ticks == [(100, "0"), (75, "2"), (50, "4"), (25, "6"), (0, "8")]
    assert chart.x_ticks == [(0, "0"), (25, "1"), (50, "2"), (75, "3"), (100, "4")]
    assert chart.lines[0].points == [(25, 87.5), (50, 6.25), (100, 50)]
    assert chart.lines[1].points == [(0, 75), (100, 25)]


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (0.1, 0.3, "0.1 0.15 0.2 0.25 0.3"),
        (0, 0, "0 0.2 0.4 0.6 0.8 1"),
        (-5, -5, "-5.6 -5.4 -5.2 -5 -4.8 -4.6 -4.4"),
        (0, 3e-9, "0 1e-9 2e-9 3e-9"),
        (900, 4000, "0 1,000 2,000 3,000 4,000"),
        (-1.7e308, 1.7e308, "-2e+308 -1e+308 0 1e+308 2e+308"),
    ],
)
def test_ticks_are_round(low, high, labels):
    assert [label for _, label in value_axis(low, high).ticks()] == labels.split()


def test_stretches():
    short = curve([2, 9, 1, 4, 0, 8])
    assert short.means(2) == [(1, 4), (4, 4)]
    assert short.band(2) == [(0, 2), (1, 9), (5, 8), (5, 8), (4, 0), (2, 1)]


def test_thinning_keeps_a_single_steps_spike():
    values = [0.0] * 100_001
    values[12_340], values[12_350] = 3.0, -1.0
    chart = draw("x", {"": curve(values)}, step_axis(0, 100_000))
    (line,) = chart.lines
    assert {(12.34, 0), (12.35, 100)} < set(line.band)
    assert (len(line.points), len(line.band)) == (150, 302)
    assert [label for _, label in chart.x_ticks] == ["0", "20k", "40k", "60k", "80k", "100k"]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.booleans())
@example([5e-324, 0.0], True)
@example([1.7976931348623157e308], True)
@example([1.0, 1.0000000000000002], False)
def test_any_numbers_stay_inside_the_chart(values, long):
    values = values * (1 + long * 1000 // len(values))
    chart = draw("x", {"": curve(values)}, step_axis(0, len(values) - 1))
    (line,) = chart.lines
    assert all(0 <= x <= 100 and 0 <= y <= 100 for x, y in line.points + line.band)
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 7
