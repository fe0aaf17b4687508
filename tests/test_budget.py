import itertools

from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.budget import runs_within


@given(st.lists(st.integers(0, 12)), st.integers(0, 10), st.none() | st.integers(1, 4))
def test_runs_keep_the_order_fit_and_end_only_when_full(costs, budget, most):
    runs = list(runs_within(budget, iter(costs), int, most))
    assert [cost for run in runs for cost in run] == costs
    for run in runs:
        assert 1 <= len(run) <= (most or len(costs))
        assert sum(run) <= budget or len(run) == 1
    for run, following in itertools.pairwise(runs):
        assert len(run) == most or sum(run) + following[0] > budget
