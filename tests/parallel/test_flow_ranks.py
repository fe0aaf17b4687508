"""A generator on two ranks and two engines, as real actors over gloo."""

import numpy as np
import pytest
import torch

from cosmos_ray.protocols.roles import LIVE
from tests import support, world
from tests.support import gradients_of, in_actors

pytestmark = [pytest.mark.ray, pytest.mark.slow]
OVERRIDES = [
    "rl.ema.enabled=true",
    "rl.old.update_every=2",
    "trainer.activation_checkpointing=true",
]


@pytest.fixture(scope="module")
def recipe(cosmos3, tmp_path_factory):
    return world.write_world_recipe(tmp_path_factory.mktemp("ranks"), cosmos3("nano"), "nft")


@pytest.fixture(scope="module")
def started(cluster, recipe):
    overrides = [*OVERRIDES, "trainer.workers=2", "trainer.micro_batch_tokens=24"]
    with support.started_team(recipe, *overrides, on_ray=True) as team_and_algorithm:
        yield team_and_algorithm


def test_with_lora_and_action_layers_a_rank_without_actions_keeps_step(cluster, recipe):
    overrides = ["rl.adapters.rank=2", "rl.optimizer.train_keys=action_proj"]
    batch = world.latent_batch(["action"])
    with support.started_team(recipe, *overrides) as (alone, _):
        alone.trainer().backward(batch, world.MATCHING)
        expected = gradients_of(alone.trainer().group.worker)
    overrides += ["trainer.workers=2", "rollout.workers=1"]
    with support.started_team(recipe, *overrides, on_ray=True) as (team, _):
        team.trainer().backward(batch, world.MATCHING)
        shared = in_actors(team.trainer(), gradients_of)[0]
    torch.testing.assert_close(shared, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kinds", [["action", "picture", "sound", "video", "picture"], ["sound"]])
def test_ranks_with_other_modalities_or_none_give_one_ranks_gradients(started, cosmos3, kinds):
    trainer, batch = started[0].trainer(), world.latent_batch(kinds)
    alone = world.generator_trainer(cosmos3("nano"))
    expected = alone.backward(batch, world.MATCHING)
    assert trainer.backward(batch, world.MATCHING) == pytest.approx(expected, rel=1e-5)
    shared = in_actors(trainer, gradients_of)[0]
    in_actors(trainer, lambda worker: worker.optimizer.clear_gradients())
    torch.testing.assert_close(shared, gradients_of(alone), atol=1e-5, rtol=1e-4)


def test_a_group_of_three_on_two_ranks_trains_as_on_one(started, recipe):
    rows = support.encoded(recipe)
    rows = rows.with_rows(rows.rows[:1])

    def three_steps(team, algorithm):
        losses = []
        for step in (1, 2, 3):
            batch, _ = algorithm.collect(team, rows, step)
            losses.append(algorithm.update(team, batch, step))
            team.publish(step)
        made = team.flow_rollout().sample(rows, algorithm.validation_order(), LIVE)
        (fields,) = made.fetch(made.rows).values()
        return [row.engine for row in batch.rows], losses, fields["recordings"][0].latents

    engines, losses, latents = three_steps(*started)
    with support.started_team(recipe, *OVERRIDES) as alone:
        _, expected, same = three_steps(*alone)
    assert engines == [0, 1, 1] and losses[-1]["train/kl_loss"] > 0
    assert losses == [pytest.approx(each, rel=1e-2) for each in expected]
    np.testing.assert_allclose(latents, same, atol=0.02)
