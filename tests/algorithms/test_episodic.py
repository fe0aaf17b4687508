import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.algorithms.episode_grpo import EpisodeGRPO
from cosmos_ray.algorithms.episodic import DecisionLoss
from cosmos_ray.algorithms.joint_ppo import JointLoss, JointPPO, JointPPOSettings, advantages_of
from cosmos_ray.algorithms.policy_sft import ChunkMatching
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Batch, Inline, Row
from cosmos_ray.protocols.episodes import Episode, Order, Report
from cosmos_ray.protocols.flow_sde import noisy_step
from cosmos_ray.protocols.model import MicroBatch
from cosmos_ray.protocols.policy import Retaken
from cosmos_ray.protocols.simulator import Case

CPU = torch.device("cpu")


def law(x, velocity, t, after, scale=0.5):
    return noisy_step(*(torch.tensor([each]) for each in ([x], [velocity], t, after)), scale)


@pytest.mark.parametrize(
    ("t", "after", "mean", "std"),
    [
        # sigma^2 = 1/4; data = 1 - 2/2 = 0; noise = 2; mean = (1/4 - 1/4 * 1/4) * 2
        (0.5, 0.25, 0.375, 0.25),
        # sigma^2 = 1/4 / (1 - 1/2); data = -1; noise = 1; mean = -1/2 + (1/2 - 1/2 * 1/2 / 2)
        (1.0, 0.5, -0.125, 0.5),
    ],
)
def test_the_noisy_step_by_hand(t, after, mean, std):
    found = law(1.0, 2.0, t, after)
    assert (found.mean.item(), found.std.item()) == pytest.approx((mean, std))
    stock = torch.distributions.Normal(mean, std).log_prob(torch.tensor(0.7))
    assert found.log_density(torch.tensor([[0.7]])).item() == pytest.approx(stock.item(), abs=1e-6)


@given(st.floats(-3, 3), st.floats(-3, 3), st.floats(0.2, 1), st.floats(0, 0.9))
def test_without_noise_the_step_is_eulers(x, velocity, t, share):
    found = law(x, velocity, t, t * share, scale=0.0)
    assert found.mean.item() == pytest.approx(x + (t * share - t) * velocity, abs=1e-5)


def test_noisy_steps_keep_the_law_of_the_data():
    """For Gaussian data the true velocity is known."""
    generator, centre, spread, steps = torch.Generator().manual_seed(0), 1.5, 0.4, 200
    x = torch.randn(5000, 1, generator=generator)
    for t, after in torch.linspace(1, 0, steps + 1).unfold(0, 2, 1):
        variance = t**2 + (1 - t) ** 2 * spread**2
        velocity = (t - (1 - t) * spread**2) / variance * (x - (1 - t) * centre) - centre
        step = noisy_step(x, velocity, t.expand(len(x)), after.expand(len(x)), 0.7)
        x = step.mean + step.std * torch.randn(x.shape, generator=generator)
    assert (x.mean().item(), x.std().item()) == pytest.approx((centre, spread), abs=0.02)


def episode(rewards, values=(), key=0, truncated=False):
    last = Report(over=True, success=sum(rewards) > 0, truncated=truncated)
    return Episode(Order(key, Case(0, 0), 0), list(rewards), list(values), last)


@pytest.mark.parametrize(
    ("truncated", "bootstraps", "expected"),
    [
        (False, True, [0 + 0.5 * 2 - 1 + 0.25 * -1, 1 - 2]),
        (True, True, [0 + 0.5 * 2 - 1 + 0.25 * 3, 1 + 0.5 * 8 - 2]),
        (True, False, [0 + 0.5 * 2 - 1 + 0.25 * -1, 1 - 2]),
    ],
)
def test_pitfall_5_gae_tells_a_time_limit_from_an_ending(truncated, bootstraps, expected):
    settings = JointPPOSettings(gamma=0.5, gae_lambda=0.5, bootstrap_truncated=bootstraps)
    assert advantages_of(episode([0, 1], [1, 2, 8], truncated=truncated), settings) == expected


def micro_of(advantages, returns=None, old_values=None):
    blank = [0.0] * len(advantages)
    pairs = enumerate(zip(advantages, returns or blank, strict=True))
    rows = [Row(at, at, advantage=a, reward=r) for at, (a, r) in pairs]
    return MicroBatch(rows, [{"logprob": -1.0, "value": v} for v in old_values or blank], CPU)


@pytest.mark.parametrize(("dual_clip", "last"), [(3.0, 3.0), (None, 5.0)])
def test_the_surrogate_by_hand(dual_clip, last):
    ratios = torch.tensor([1.1, 1.5, 0.5, 5.0])
    outputs = Retaken(logprobs := (ratios.log() - 1).requires_grad_(), None)
    objective = DecisionLoss(JointPPOSettings(dual_clip=dual_clip))
    loss, sums = objective.loss(outputs, micro_of([2.0, 1.0, -1.0, -1.0]))
    loss.backward()
    assert loss.item() == pytest.approx(-2.2 - 1.2 + 0.8 + last)
    assert logprobs.grad.tolist() == pytest.approx([-2.2, 0, 0, 0 if dual_clip else 5])
    assert sums["clip_fraction"] == 2


def test_stale_decisions_are_clipped_around_the_current_policy_and_weighted():
    micro, since = micro_of([1.0, 1.0, 1.0]), torch.tensor([1.5, 3.0, 0.5])
    for fields, old in zip(micro.fields, since.log() - 1, strict=True):
        fields["old_logprobs"] = old[None].numpy()
    logprobs = ((since * torch.tensor([1.1, 1.0, 1.5])).log() - 1).requires_grad_()
    loss, _ = DecisionLoss(JointPPOSettings()).loss(Retaken(logprobs, None), micro)
    loss.backward()
    assert loss.item() == pytest.approx(-1.5 * 1.1 - 2 - 0.5 * 1.2)
    assert logprobs.grad.tolist() == pytest.approx([-1.5 * 1.1, -2, 0])


@pytest.mark.parametrize("acts", [True, False])
def test_the_clipped_huber_value_loss_by_hand(acts):
    micro = micro_of([1.0, 0.0, 0.0], returns=[1.0, 1.0, 5.0], old_values=[0.0, 0.9, 0.0])
    outputs = Retaken(torch.full([3], -1.0), torch.tensor([0.9, 0.0, 0.0]))
    loss, _ = JointLoss(JointPPOSettings(huber_delta=2), acts).loss(outputs, micro)
    # The clipped value is the worse one; the unclipped one is; the error is past the delta.
    assert loss.item() == pytest.approx(0.8**2 / 2 + 1 / 2 + 2 * (5 - 1) - acts)


def collected(algorithm, episodes):
    rows = [
        Row(100 * e.order.id + t, e.order.id, t) for e in episodes for t in range(len(e.rewards))
    ]
    rollout = SimpleNamespace(play=lambda *_: (episodes, Batch(tuple(rows))))
    cases = Batch((Row(0, 0), Row(1, 1)), (Inline({at: {"case": Case(0, at)} for at in (0, 1)}),))
    return algorithm.collect(SimpleNamespace(policy_rollout=lambda: rollout), cases, 1)


def test_ppo_whitens_the_advantages_and_not_the_returns():
    recipe = load_recipe("ppo/policy_quickstart", ["rl.gamma=1", "rl.gae_lambda=1"])
    batch, metrics = collected(JointPPO(recipe), [episode([0, 1], [0, 0.5]), episode([0], [0], 1)])
    assert [row.reward for row in batch.rows] == [1, 1, 0]
    assert [row.advantage for row in batch.rows] == pytest.approx([1, 0, -1], abs=1e-4)
    assert metrics["train/success_rate"] == 0.5 and len(batch.groups()) == 3


@pytest.mark.parametrize(("by_episode", "weights"), [(False, [1, 1]), (True, [2 / 3, 2])])
def test_grpo_gives_each_decision_its_episodes_standing_in_its_group(by_episode, weights):
    overrides = ["rl.group_size=2", f"rl.mean_by_episode={by_episode}"]
    # The simulator lost episode 3, which leaves episode 2 nothing to compare with.
    episodes = [episode([0, 0, 3], key=0), episode([1], key=1), episode([9, 0], key=2)]
    batch, metrics = collected(EpisodeGRPO(load_recipe("grpo/alpagym", overrides)), episodes)
    expected = [weights[0]] * 3 + [-weights[1], 0, 0]
    assert [row.advantage for row in batch.rows] == pytest.approx(expected, abs=1e-5)
    assert (metrics["train/simulator_error_count"], metrics["train/success_rate"]) == (1, 1)


def test_clonings_levels_follow_the_beta_law():
    levels = torch.tensor(ChunkMatching(0).inputs(micro_of([0.0] * 4000)).levels)
    beta = torch.distributions.Beta(1.5, 1.0)
    assert levels.mean().item() == pytest.approx(beta.mean.item(), abs=0.01)
    assert levels.std().item() == pytest.approx(math.sqrt(beta.variance), abs=0.01)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.starts=490-510", "data.starts and rl.validation.starts both have 490-499"),
        ("data.starts=9-3", "data.starts: write numbers and ranges"),
        ("data.starts=0-999999999", "over 1,000,000 numbers"),
        ("data.path=x", "data.path: no such key"),
        ("rl.adapters.rank=4", "rl.adapters.rank: no such key"),
        ("policy.num_step=3", "Did you mean num_steps"),
        ("rl.noise_level=0", "rl.noise_level"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("ppo/policy_quickstart", [override])


@given(st.sets(st.integers(500, 560), min_size=1), st.sampled_from([",", " ", ", ", ";"]))
def test_numbers_read_the_same_however_they_are_written(numbers, separator):
    from cosmos_ray.config.policy import CaseData

    written = CaseData(starts=separator.join(map(str, numbers)))
    assert written.starts == tuple(sorted(numbers))
    compact = written.model_dump()["starts"]
    assert CaseData(starts=compact) == CaseData(starts=compact.replace("-", " .. ")) == written
