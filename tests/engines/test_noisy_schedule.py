import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from cosmos_ray.engines.flow import FlowJob, sample
from cosmos_ray.protocols.flow import FlowRow, Track
from cosmos_ray.protocols.flow_sde import NoisySchedule

MEAN, STD = 2.0, 0.5


class ToGaussian:
    """The true flow to normal data."""

    def condition(self, rows):
        return None

    def velocity(self, x, t, condition=None):
        variance = (1 - t) ** 2 * STD**2 + t**2
        return (t - (1 - t) * STD**2) / variance * (x - (1 - t) * MEAN) - MEAN

    shortcut = None


def flowed(sigmas, scale):
    row = FlowRow((), (Track("sound", torch.zeros(4000, 1), (True,), 1),))
    job = FlowJob(row, NoisySchedule(sigmas, scale), torch.Generator().manual_seed(0), trail=[])
    return job.trail, sample(ToGaussian(), [job])[0][0].flatten()


def test_without_noise_the_steps_are_those_of_diffusers_euler():
    trail, made = flowed(sigmas := [1, 0.8, 0.5, 0.1, 0], 0)
    euler, x = FlowMatchEulerDiscreteScheduler(), trail[0]
    euler.set_timesteps(sigmas=sigmas[:-1])
    for timestep, kept in zip(euler.timesteps, trail, strict=True):
        torch.testing.assert_close(kept, x)
        x = euler.step(ToGaussian().velocity(x, timestep / 1000), timestep, x).prev_sample
    torch.testing.assert_close(made, x)


def test_noise_changes_each_sample_and_not_their_law():
    sigmas = torch.linspace(1, 0, 101).tolist()
    (_, plain), (_, noisy) = flowed(sigmas, 0), flowed(sigmas, 0.7)
    assert (noisy - plain).std() > STD / 2
    assert [noisy.mean(), noisy.std()] == pytest.approx([MEAN, STD], abs=0.03)
