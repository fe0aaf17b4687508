import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.algorithms.advantages import ignore_shared_openings, with_advantages
from cosmos_ray.protocols.batch import Row


def group(rewards):
    return [Row(n, 0, cost=4, reward=reward) for n, reward in enumerate(rewards)]


def advantages(rewards, normalize=True):
    return [row.advantage for row in with_advantages(group(rewards), normalize)]


def test_by_hand():
    third = 1 / math.sqrt(3)
    assert advantages([1, 0, 0, 0]) == pytest.approx([3 * third, -third, -third, -third], abs=1e-5)
    assert advantages([1, 0, 0, 0], normalize=False) == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize(
    "rewards", [[0.35] * 7, [0.35], [0.35] * 7 + [float(np.float32(0.35))], [0.1 + 0.2 - 0.3, 0.0]]
)
def test_pitfall_3_equal_rewards_and_rounding_residue_give_no_advantage(rewards):
    assert advantages(rewards) == [0] * len(rewards)


def test_pitfall_3_seven_equal_rewards_and_one_other():
    assert advantages([0.35] * 7 + [0.4])[-1] == pytest.approx(math.sqrt(7), abs=1e-3)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=32))
def test_advantages_are_bounded_and_centred(rewards):
    values = advantages(rewards)
    assert max(map(abs, values)) <= math.sqrt(len(rewards))
    assert sum(values) == pytest.approx(0, abs=1e-6)


def test_pitfall_4_a_nan_reward_leaves_its_group_alone():
    rows = with_advantages(group([math.nan, 1.0, 0.0]), normalize=False)
    assert [(row.advantage, row.trained) for row in rows] == [(0, 0), (0.5, 4), (-0.5, 4)]


@pytest.mark.parametrize(("least", "ignored"), [(1, [2, 2, 2, 1]), (2, [2, 2, 2, 0])])
def test_only_openings_shared_with_another_reward_are_ignored(least, ignored):
    tokens = [[5, 6, 7, 8], [5, 6, 7, 9], [5, 6, 1, 1], [5, 2, 2, 2]]
    fields = [{"token_ids": np.array(ids)} for ids in tokens]
    rows = ignore_shared_openings(group([1, 1, 0, 0]), fields, least)
    assert [row.ignored for row in rows] == ignored
