"""The three losses on cases worked out by hand. A model's velocity is given as numbers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.algorithms.dcm import AfterTeacher, Consistency, OnGrid
from cosmos_ray.algorithms.dmd import DistributionMatching
from cosmos_ray.algorithms.flow_sft import FlowMatching, LossWeights
from cosmos_ray.algorithms.noising import Noising
from cosmos_ray.config.generator import NoiseSettings
from cosmos_ray.protocols.batch import Row
from cosmos_ray.protocols.flow import Recording
from cosmos_ray.protocols.model import MicroBatch

NOISE = NoiseSettings(shift=5)


def clips(*rows):
    """Each has two latent frames of two values."""
    fields = [
        {"text": (1,), "no_text": (2,), "shift": 3}
        | {"recordings": [Recording("vision", np.float32(own["clean"]).reshape(1, 2, 1, 2), 8)]}
        | own
        for own in rows
    ]
    return MicroBatch([Row(at, at) for at in range(len(rows))], fields, torch.device("cpu"))


def test_teacher_forcings_loss_is_the_mean_squared_miss_of_noise_less_data():
    objective = FlowMatching(Noising(NOISE, 0), LossWeights())
    noised = objective.inputs(micro := clips({"clean": [1, 2, 3, 4]}))
    t, clean = noised.t[0], torch.tensor([1.0, 2, 3, 4])
    noise = (noised.x - (1 - t) * clean) / t
    loss, _ = objective.loss((noise - clean + torch.tensor([1, -1, 0, 2]), noised), micro)
    assert loss.item() == pytest.approx((1 + 1 + 0 + 4) / 4, rel=1e-5)


@given(st.integers(0, 2**32), st.integers(2, 100))
def test_consistencys_two_levels_are_one_even_step_apart_before_the_shift(seed, steps):
    noising, micro = OnGrid(NOISE, seed, steps=steps), clips({"clean": [0] * 4})
    high, low = (each(micro).t[0].item() for each in (noising, replace(noising, down=True)))
    assert 0 <= low < high <= 1
    assert high / (5 - 4 * high) - low / (5 - 4 * low) == pytest.approx(1 / steps, abs=1e-5)


def test_the_teacher_takes_one_guided_euler_step():
    noising = OnGrid(NOISE, 0, steps=4)
    before = noising(clips({"clean": [1, 2, 3, 4]}))
    x, t = before.x, before.t[0]
    prompted, unprompted = torch.tensor([2.0, 0, -2, 4]), torch.tensor([0.0, 0, 2, 2])
    guesses = {"teacher_guess": x - t * prompted, "unprompted_guess": x - t * unprompted}
    after = AfterTeacher(noising, 1.5)(clips({"clean": [1, 2, 3, 4]} | guesses))
    torch.testing.assert_close(after.x, x + (after.t[0] - t) * torch.tensor([3.0, 0, -4, 5]))


def test_consistency_is_a_mean_within_a_frame_and_a_sum_over_frames():
    objective = Consistency(OnGrid(NOISE, 0), scale=100)
    micro = clips({"clean": [0] * 4, "next_guess": [0.0, 1, 1, 1]})
    noised = replace(objective.inputs(micro), x=torch.ones(4), level=torch.full((4,), 0.5))
    velocity = torch.tensor([0.0, 2, -2, 0], requires_grad=True)  # it guesses 1, 0, 2, 1
    loss, _ = objective.loss((velocity, noised), micro)
    assert loss.item() == 100 * ((1 + 1) / 2 + (1 + 0) / 2)
    assert torch.autograd.grad(loss, velocity)[0].tolist() == [-50, 50, -50, 0]


def test_dmd_moves_each_sample_from_the_critics_guess_towards_the_teachers():
    first = {"states": [[2.0, 2, 2, 2]], "levels": [0.5], "critic_guess": [1.0, 3, 5, 1]}
    first |= {"teacher_guess": [1.0, 1, 3, 3], "unprompted_guess": [1.0, 1, 3, 1]}  # 1, 1, 3, 5
    second = {"states": [[0.0] * 4], "levels": [1.0], "critic_guess": [4.0] * 4}
    second |= {"teacher_guess": [4.0] * 4, "unprompted_guess": [4.0] * 4}
    micro = clips({"clean": [1, 1, 1, 1]} | first, {"clean": [0] * 4} | second)
    objective = DistributionMatching(guidance=2)
    noised = objective.inputs(micro)
    assert noised.t.tolist() == [0.5, 0.5, 1, 1] and noised.frozen_past
    velocity = torch.tensor([2.0] * 4 + [0.0] * 4, requires_grad=True)
    loss, sums = objective.loss((velocity, noised), micro)
    away = torch.tensor([0, 2, 2, -4]) / 1.5  # the first sample is 1.5 from the teacher's guess
    assert loss.item() == pytest.approx((4 + 4 + 16) / 1.5**2 / 4 / 2, rel=1e-5)
    assert sums["teacher_error"] == 1.5 + 4
    (gradient,) = torch.autograd.grad(loss, velocity)
    torch.testing.assert_close(gradient, torch.cat([-0.5 * away / 4, torch.zeros(4)]))
