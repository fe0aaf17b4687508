"""Two ranks and two engines, as real actors over gloo."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import cosmos_ray
from cosmos_ray.algorithms.policy_loss import LogprobProbe, PolicyLossSettings, PolicyObjective
from cosmos_ray.algorithms.sft import CrossEntropy
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.parallel.sharding import local, whole
from tests import support, vision
from tests.support import gradients_of, in_actors

pytestmark = pytest.mark.ray
OBJECTIVE = PolicyObjective(PolicyLossSettings(sampler_ratio_cap=None), Sampling())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # An odd width makes the shards uneven.
    return support.write_model(tmp_path_factory.mktemp("uneven"), "qwen3", intermediate_size=91)


@pytest.fixture(scope="module")
def team(cluster, folder, tmp_path_factory):
    recipe = support.write_recipe(tmp_path_factory.mktemp("ranks"), folder)
    overrides = ["trainer.workers=2", "trainer.micro_batch_tokens=48", "rl.kl_beta=0.1"]
    overrides += ["trainer.activation_checkpointing=true", "reward.workers=2"]
    with support.started_team(recipe, *overrides, on_ray=True) as (team, _):
        yield team


def whole_weights(worker):
    return {n: whole(p.detach()) for n, p in worker.model.library.named_parameters()}


def test_each_rank_holds_only_its_shard_and_ties_survive(team, folder):
    def inspect(worker):
        library = worker.model.library
        tied = library.lm_head.weight is library.model.embed_tokens.weight
        return tied, sum(local(p).numel() for p in library.parameters())

    total = AutoModelForCausalLM.from_pretrained(folder).num_parameters()
    (first_tied, first), (second_tied, second) = in_actors(team.trainer(), inspect)
    assert first_tied and second_tied  # pitfall 22
    assert first + second == total and first < 0.51 * total


@pytest.mark.parametrize(
    "lengths",
    [[[1, 9, 4, 4], [30, 2, 2, 17], [3, 3, 3, 3]], [[90], [1], [1, 2]], [[40], [40], [40]], [[7]]],
    ids=["uneven", "skewed", "three packs", "one rank empty"],
)
def test_pitfall_1_and_24_two_ranks_give_one_ranks_gradients(team, folder, lengths):
    batch, alone = support.random_batch(lengths), support.local_trainer(folder)
    expected = alone.backward(batch, OBJECTIVE)
    assert team.trainer().backward(batch, OBJECTIVE) == pytest.approx(expected, rel=1e-5, abs=1e-6)
    shared = in_actors(team.trainer(), gradients_of)[0]
    in_actors(team.trainer(), lambda worker: worker.optimizer.clear_gradients())
    torch.testing.assert_close(shared, gradients_of(alone), atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(shared, support.stock_gradients(folder, batch), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("lengths", [[[5]], [[5, 30], [30, 3]]])
def test_the_sharded_reference_scores_as_the_stock_model(team, folder, lengths):
    batch, _ = team.trainer("reference").infer(
        support.random_batch(lengths), LogprobProbe("own", Sampling())
    )
    stock = AutoModelForCausalLM.from_pretrained(folder)
    for fields in batch.fetch(batch.rows).values():
        torch.testing.assert_close(
            torch.tensor(fields["own"]), support.stock_logprobs(stock, fields)
        )


def test_work_split_over_engines_and_scorers_comes_back_in_order(team, folder, tmp_path):
    prompts = support.prompts("1+1=", "22+2=", "3=")
    with support.started_team(support.write_recipe(tmp_path, folder)) as (alone, _):
        batches = [
            each.reward().score(each.rollout().generate(prompts, Sampling(max_tokens=6), 4, 7), 1)[
                0
            ]
            for each in (alone, team)
        ]
    assert [replace(row, engine=0) for row in batches[1].rows] == list(batches[0].rows)
    assert [row.engine for row in batches[1].rows] == [0] * 4 + [1] * 4 + [0] * 4
    assert [len(handle.ids) for handle in batches[1].handles] == [8, 4]


def test_two_ranks_update_as_one_and_both_engines_receive_all_of_it(team, folder):
    batch = support.random_batch([[4, 9], [6, 2]])
    alone = support.local_trainer(folder, lr=0.003)
    alone.backward(batch, OBJECTIVE)
    team.trainer().backward(batch, OBJECTIVE)
    norms = [trainer.step(1)["train/grad_norm"] for trainer in (alone, team.trainer())]
    assert norms[1] == pytest.approx(norms[0], rel=1e-5) and norms[0] > 1  # so it is clipped
    trained = in_actors(team.trainer(), whole_weights)[0]
    start = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert not any(torch.equal(trained[name], start[name]) for name in trained)

    team.publish(1)
    engines = in_actors(team.rollout(), lambda worker: worker.engine._model.state_dict())
    assert len(engines) == 2
    trained["lm_head.weight"] = trained["model.embed_tokens.weight"]
    for received in engines:
        torch.testing.assert_close(dict(received), trained, rtol=0, atol=0)


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    "adapters",
    ["{}", pytest.param("{rank: 3, dora: true, targets: [qkv, proj]}", marks=pytest.mark.slow)],
)
def test_pitfall_25_a_rank_without_pictures_keeps_step(cluster, vlm, tmp_path, adapters):
    chats = vision.chats(tmp_path)
    rows = [{"messages": chats[0]}, {"messages": chats[4]}]
    recipe = support.write_recipe(tmp_path, vlm("qwen3_vl"), rows, "sft")
    batch, overrides = support.encoded(recipe), [f"rl.adapters={adapters}"]

    def second_gradients(team):
        """An adapter's first gradient is zero for half of it."""
        team.trainer().backward(batch, CrossEntropy())
        team.trainer().step(1)
        team.trainer().backward(batch.with_rows(batch.rows[1:]), CrossEntropy())  # none has any
        team.trainer().backward(batch, CrossEntropy())

    with support.started_team(recipe, *overrides) as (alone, _):
        second_gradients(alone)
        expected = gradients_of(alone.trainer().group.worker)
    assert any(grad.any() for name, grad in expected.items() if "visual" in name)
    with support.started_team(recipe, *overrides, "trainer.workers=2", on_ray=True) as (team, _):
        second_gradients(team)
        shared = in_actors(team.trainer(), gradients_of)[0]
    torch.testing.assert_close(shared, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sft", "dpo", "ppo", "opd"])
def test_each_algorithm_takes_the_same_steps_on_two_ranks(cluster, tiny_model, tmp_path, algorithm):
    recipe = support.write_recipe(tmp_path, tiny_model, algorithm=algorithm)
    teacher = support.write_model(tmp_path / "teacher", seed=1)
    settings = ["trainer.micro_batch_tokens=16"] + [f"teacher.path={teacher}"] * (
        algorithm == "opd"
    )
    one = support.train(recipe, *settings).output_dir
    two = cosmos_ray.train(recipe, [*settings, "trainer.workers=2", f"job.output_dir={tmp_path}/2"])
    for name in ("train/loss_avg", "train/grad_norm"):
        expected = support.history(one, name)
        assert support.history(two.output_dir, name) == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "first", "second"),
    [("ppo", "pp", "cp"), ("opd", "tp", "pp"), ("dpo", "cp", "tp")],
)
def test_a_run_changes_its_layout_and_exports_one_ranks_weights(
    cluster, tiny_model, tmp_path, algorithm, first, second
):
    recipe = support.write_recipe(tmp_path, tiny_model, algorithm=algorithm)
    teacher = support.write_model(tmp_path / "teacher", seed=1)
    settings = ["trainer.micro_batch_tokens=16", "rl.optimizer.eps=0.001"]
    settings += [f"teacher.path={teacher}"] * (algorithm == "opd")
    one = support.train(recipe, *settings).output_dir
    settings += ["trainer.workers=2", f"job.output_dir={tmp_path}/2"]
    cosmos_ray.train(recipe, [*settings, f"trainer.parallel.{first}=2", "rl.max_steps=2"])
    two = cosmos_ray.train(recipe, [*settings, f"trainer.parallel.{second}=2"]).output_dir
    for name in ("train/loss_avg", "train/grad_norm"):
        expected = support.history(one, name)
        assert support.history(two, name) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    weights = [load_file(run / "export/model.safetensors") for run in (one, two)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
