import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from cosmos_ray.algorithms.flow import ema_decay
from cosmos_ray.algorithms.flow_dpo import FlowDPOSettings, FlowPreference
from cosmos_ray.algorithms.flow_online import standardized
from cosmos_ray.algorithms.nft_loss import NFTLoss, NFTLossSettings
from cosmos_ray.algorithms.noising import Noised, Noising, noise_level
from cosmos_ray.config.generator import EmaSettings, NoiseSettings
from cosmos_ray.protocols.batch import Row
from cosmos_ray.protocols.flow import FlowRow, Track
from cosmos_ray.protocols.model import MicroBatch
from tests import world

CPU = torch.device("cpu")


def mode_cdf(t):
    def level(u):
        return 1 - u - 1.29 * (math.cos(math.pi * u / 2) ** 2 - 1 + u)

    return np.array([1 - optimize.brentq(lambda u, x=x: level(u) - x, 0, 1) for x in t])


@pytest.mark.parametrize(
    ("law", "cdf"),
    [
        ("logit_normal", lambda t: stats.norm.cdf(np.log(t / (1 - t)))),
        ("mode", mode_cdf),
        ("uniform", lambda t: t),
    ],
)
def test_noise_levels_follow_their_law_and_shift(law, cdf):
    rng = random.Random(0)
    levels = np.array([noise_level(law, 5, rng) for _ in range(2000)])
    assert stats.kstest(levels / (5 - 4 * levels), cdf).pvalue > 0.05
    assert stats.kstest(levels, cdf).pvalue < 1e-9


def micro_of(batch, rows=None):
    rows = rows or batch.rows
    return MicroBatch(rows, list(batch.fetch(rows).values()), CPU)


def test_captions_and_first_frames_are_kept_as_often_as_asked():
    batch = world.latent_batch(["video"] * 600 + ["picture"] * 20)
    rows = Noising(NoiseSettings(), 0, 0.1, (0.7, 0.2, 0.1))(micro_of(batch)).rows
    clean = np.bincount([row.tracks[0].noisy.count(False) for row in rows[:600]])
    assert clean / 600 == pytest.approx([0.7, 0.2, 0.1], abs=0.04)
    assert np.mean([row.text == (9, 3) for row in rows]) == pytest.approx(0.1, abs=0.03)
    assert all(row.tracks[0].noisy == (True,) for row in rows[600:])


@given(st.lists(st.sampled_from(["picture", "video", "sound", "action"]), min_size=1, max_size=4))
def test_a_row_is_noised_alike_in_any_company_and_clean_values_stay(kinds):
    batch = world.latent_batch(kinds)
    noised = world.MATCHING.inputs(micro_of(batch))
    alone = world.MATCHING.inputs(micro_of(batch, batch.rows[-1:]))
    assert noised.x[-len(alone.x) :].equal(alone.x) and len(set(alone.t.tolist())) == 1
    free = torch.cat([track.free().flatten() for row in noised.rows for track in row.tracks])
    assert ((noised.x != noised.clean) == free).all()
    torch.testing.assert_close(noised.x - noised.level * noised.target, noised.clean)


@pytest.mark.parametrize("by_group", [True, False])
def test_a_pair_shares_its_noise_and_a_group_of_samples_does_not(by_group):
    (row,) = (batch := world.latent_batch(["video"])).rows
    fields = list(batch.fetch([row]).values()) * 2
    micro = MicroBatch([row, replace(row, id=1, member=1)], fields, CPU)
    first, second = Noising(NoiseSettings(), 0, by_group=by_group)(micro).x.chunk(2)
    assert first.equal(second) == by_group


def two_rows():
    """Each has a clean value and then two at t = 0.5, of data 1 and 2 under noise 3 and 0."""
    track = Track("sound", torch.tensor([[7.0, 1, 2]]), (False, True, True), 25)
    x, clean, target, level = (
        torch.tensor(each * 2) for each in ([7.0, 2, 1], [7.0, 1, 2], [0.0, 2, -2], [0, 0.5, 0.5])
    )
    return Noised([FlowRow((), (track,))] * 2, x, torch.full((6,), 0.5), clean, target, level)


def test_dpo_by_hand():
    rows = [Row(1, 0, member=1), Row(0, 0, member=0)]  # the loser comes first
    fields = [{"reference_error": np.float32([error])} for error in (2.0, 1.0)]
    velocity = torch.tensor([0.0, 0, -1, 0, 2, -1])  # errors of 2.5 and 0.5
    objective = FlowPreference(None, FlowDPOSettings(beta=4, sft_coef=0.1))
    loss, sums = objective.loss((velocity, two_rows()), MicroBatch(rows, fields, CPU))
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-2)) + 0.05)
    assert {name: value.item() for name, value in sums.items()} == {
        "dpo_accuracy": 1,
        "dpo_reward_margin": 2,
        "dpo_reward_winner": 1,
        "dpo_reward_loser": -1,
    }


@pytest.mark.parametrize(
    ("settings", "good"), [({}, (0.6, 0)), ({"r_map": "sigmoid", "r_tau": 2}, (0.622459, 0.029312))]
)
def test_nft_by_hand(settings, good):
    rows = [Row(0, 0, advantage=1), Row(1, 0, advantage=-7)]
    fields = [{"old_velocity": np.float32([0, 1, 0]), "reference_velocity": np.float32([0, 3, 0])}]
    velocity = torch.tensor([0.0, 3, 2] * 2, requires_grad=True)
    objective = NFTLoss(None, NFTLossSettings(beta=0.5, kl_beta=0.25, **settings))
    loss, _ = objective.loss((velocity, two_rows()), MicroBatch(rows, fields * 2, CPU))
    # The implied velocities (2, 1) and (0, -1) miss the data by (0, -1.5) and (1, -0.5).
    positive, negative, kl = 1.125 / 0.75, 0.625 / 0.75, 2
    by_row = [5 * (w * positive + (1 - w) * negative) / 0.5 + 0.25 * kl for w in good]
    assert loss.item() == pytest.approx(sum(by_row), rel=1e-5)
    loss.backward()  # no gradient passes through the 0.75
    assert velocity.grad[1].item() == pytest.approx(10 * (1 - good[0]) * 0.25 / 0.75, rel=1e-5)


def test_nft_advantages_use_the_sample_deviation_and_leave_out_the_unscored():
    group = [Row(at, 0, reward=reward) for at, reward in enumerate([1, math.nan, 2, 3])]
    found = {row.id: row.advantage for row in standardized(group)}
    assert found == pytest.approx({0: -1 / 1.0001, 2: 0, 3: 1 / 1.0001})


def test_the_power_ema_has_the_width_that_its_rate_names():
    settings, steps = EmaSettings(enabled=True), 2000
    assert ema_decay(settings, 1) == 0 and ema_decay(settings, 2) == pytest.approx(2**-7.94, 0.01)
    weights = np.zeros(steps)
    for step in range(1, steps + 1):
        weights *= (decay := ema_decay(settings, step))
        weights[step - 1] = 1 - decay
    when = np.arange(steps) / steps
    assert math.sqrt(weights @ when**2 - (weights @ when) ** 2) == pytest.approx(0.1, abs=0.001)
