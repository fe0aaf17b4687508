import math

import numpy as np
import pytest
import torch

from cosmos_ray.algorithms.flow_grpo import FlowGRPOSettings, StepLoss
from cosmos_ray.algorithms.noising import AtStep
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Row
from cosmos_ray.protocols.flow import Recording
from cosmos_ray.protocols.model import MicroBatch
from tests import support, world


def test_the_log_prob_and_the_loss_by_hand():
    # From t = 0.5 to 0.25 the mean is x - (v + 0.16 (x + v / 2)) / 4, and the deviation 0.2.
    fields = {"text": (1,), "no_text": (), "levels": [1, 0.5, 0.25]}
    fields["recordings"] = [Recording("vision", np.zeros((2, 1, 1, 1), "f"), 8)]
    fields["states"] = np.float32([[9, 9], [1, 0], [0.62, 0.27]])  # the means are 0.42 and 0.27
    logprob = -(1 + 0) / 2 / 2 - math.log(0.2 * math.sqrt(2 * math.pi))
    ratios, advantages = (1.05, 1.5, 1.5), (2, 2, -1)
    own = [
        fields | {"old_logprob_1": [logprob - math.log(ratio)], "reference_velocity_1": [2, 0]}
        for ratio in ratios
    ]
    rows = [Row(at, 0, advantage=each) for at, each in enumerate(advantages)]
    micro = MicroBatch(rows, own, torch.device("cpu"))
    settings = FlowGRPOSettings(reward="any", noise_level=0.4, policy_clip=0.1, kl_beta=3)
    objective = StepLoss(AtStep(step=1), settings, steps=2)
    velocity, noised = torch.tensor([2.0, -1] * 3, requires_grad=True), objective.inputs(micro)
    assert noised.t.tolist() == [0.5] * 3 and objective.count(rows) == 6
    noted, _ = objective.fields((velocity, noised), micro)
    assert torch.cat(noted["old_logprob_1"]).tolist() == pytest.approx([logprob] * 3, abs=1e-5)

    loss, sums = objective.loss((velocity, noised), micro)
    kl = (0 + (0.27 / 0.2) ** 2 / 2) / 2
    assert loss.item() == pytest.approx(-2 * 1.05 - 2 * 1.1 + 1.5 + 3 * 3 * kl, rel=1e-5)
    assert sums["clip_fraction"] == 1 / 2
    slope = (0.62 - 0.42) / 0.2**2 * -0.27 / 2  # of the log-prob, by a row's first velocity
    gradient = torch.autograd.grad(loss, velocity)[0][::2]
    assert gradient.tolist() == pytest.approx([-2 * 1.05 * slope, 0, 1.5 * slope], rel=1e-4)


@pytest.mark.runs
@pytest.mark.parametrize("variant", ["edge", "causal"])
def test_the_trainer_retakes_the_engines_steps_and_the_ratio_starts_at_one(
    tmp_path, cosmos3, variant, monkeypatch
):
    recipe = world.write_world_recipe(tmp_path, cosmos3(variant), "flow_grpo", rows=1)
    faint = 1e-3  # so that the least difference between the two would be many deviations
    overrides = [f"rl.noise_level={faint}", "rl.epochs=2", "rl.kl_beta=1", "data.num_frames=13"]
    overrides += ["rollout.num_steps=3"]
    with support.started_team(recipe, *overrides) as (team, algorithm):
        batch, _ = algorithm.collect(team, support.encoded(recipe, *overrides), 1)
        trainer = team.trainer()
        for at, loss in enumerate(algorithm.losses):
            for own in trainer.infer(batch, loss)[0].fetch(batch.rows).values():
                t, after = own["levels"][at : at + 2]
                variance = faint**2 * t / (1 - (t if at else after)) * (t - after)
                entropy = math.log(2 * math.pi * math.e * variance) / 2
                assert own[f"old_logprob_{at}"] == pytest.approx(-entropy, abs=0.2)

        passes, backward = [], trainer.backward
        monkeypatch.setattr(
            trainer, "backward", lambda *args: passes.append(backward(*args)) or passes[-1]
        )
        algorithm.update(team, batch, 1)
    ratios = [sums["ratio_mean"] * 2 / 3 for sums in passes]  # of two steps and three samples
    assert ratios[:2] == pytest.approx([1, 1], abs=1e-6) and max(ratios[2:]) < 0.99
    assert [sums["kl_loss"] > 1e-6 for sums in passes] == [False, False, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_rounding_on_a_card_does_not_reach_the_clip(cluster, tmp_path, cosmos3, compiled):
    """A minibatch is packed otherwise than the batch whose log-probs it is compared with."""
    recipe = world.write_world_recipe(tmp_path, cosmos3("edge"), "flow_grpo", rows=4)
    overrides = ["cluster.device=cuda", f"trainer.compile={compiled}", "rl.optimizer.lr=1e-12"]
    overrides += ["rl.batch_per_replica=12", "rl.mini_batch_per_replica=4", "rollout.num_steps=4"]
    with support.started_team(recipe, *overrides, on_ray=True) as (team, algorithm):
        batch, _ = algorithm.collect(team, support.encoded(recipe, *overrides), 1)
        team.rest_engines()
        print(metrics := algorithm.update(team, batch, 1))
    assert metrics["train/grad_norm"] > 0 and metrics["train/clip_fraction"] == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.guidance=2", "Set rl.validation.sampling.guidance"),
        ("rollout.num_steps=1", "the last step is not random"),
        ("rl.mini_batch_per_replica=5", "must be a multiple"),
        ("rl.noise.law=uniform", "no such key"),
        ("rl.staleness=1", "no such key"),
    ],
)
def test_settings_that_it_cannot_follow_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("flow_grpo/quickstart", [override])
