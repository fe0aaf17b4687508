"""Each kind of parallelism, alone and with FSDP, against one rank."""

import functools
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from cosmos_ray.algorithms.divergences import TeacherProbe
from cosmos_ray.algorithms.policy_loss import PolicyLossSettings, PolicyObjective
from cosmos_ray.algorithms.sft import CrossEntropy
from cosmos_ray.algorithms.values import AdvantageProbe, ValueSettings
from cosmos_ray.cluster.group import Member
from cosmos_ray.config.generator import GeneratorSettings
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.config.sections import ModelSettings
from cosmos_ray.config.training import AdapterSettings, OptimizerSettings, TrainerSettings
from cosmos_ray.parallel.sharding import _place_of, local
from cosmos_ray.parallel.world import Rendezvous
from cosmos_ray.protocols.roles import EMA, TrainerSpec
from tests import support, vision, world
from tests.parallel.cases import Case, continue_training, learn, sent_weights
from tests.parallel.processes import Processes

pytestmark = pytest.mark.runs
ONE = Member(), Rendezvous()
POLICY = PolicyObjective(
    PolicyLossSettings(
        sampler_ratio_cap=None, entropy_coef=0.1, importance_sampling_level="sequence"
    ),
    Sampling(),
)
LAYOUTS = {
    "tp": (2, {"tp": 2}),
    "cp": (2, {"cp": 2}),
    "pp": (2, {"pp": 2}),
    "replicas": (2, {"replicate": 2, "optimizer_offload": True}),
    "hsdp": (4, {"replicate": 2}),
    "tp+fsdp": (4, {"tp": 2}),
    "cp+fsdp": (4, {"cp": 2}),
    "pp+fsdp": (4, {"pp": 2}),
}
MIXED = {
    "tp+cp": (4, {"tp": 2, "cp": 2}),
    "tp+pp": (4, {"tp": 2, "pp": 2}),
    "cp+pp": (4, {"cp": 2, "pp": 2}),
    "pp+replicas": (4, {"pp": 2, "replicate": 2}),
    "tp+replicas": (4, {"tp": 2, "replicate": 2}),
    "more ranks than key heads": (4, {"cp": 4}),
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pools = {size: Processes(size, tmp_path_factory.mktemp("ranks")) for size in (2, 4)}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="module")
def cases(tmp_path_factory, vlm, cosmos3):
    """By name. All pack several rows into each of several passes."""

    def spec(model, tokens):
        settings = TrainerSettings(threads=1, micro_batch_tokens=tokens)
        return TrainerSpec(model, settings, OptimizerSettings(lr=0.01, eps=1e-3))

    @functools.cache
    def case(name):
        folder = tmp_path_factory.mktemp("case")
        if name in ("nano", "edge"):
            kinds = [
                "action",
                "picture",
                "video",
                "picture",
                "sound" if name == "nano" else "video",
            ]
            model = GeneratorSettings(path=str(cosmos3(name)))
            return Case(spec(model, 32), world.latent_batch(kinds), world.MATCHING)
        if name == "causal":  # its last chunk's text has moved along
            batch = world.latent_batch(["video", "picture", "long", "video"])
            return Case(spec(GeneratorSettings(path=str(cosmos3(name))), 64), batch, world.MATCHING)
        if name in vision.PACKED:
            rows = [{"messages": chat} for chat in vision.chats(folder)]
            batch = support.encoded(support.write_recipe(folder, vlm(name), rows, "sft"))
            return Case(spec(ModelSettings(path=str(vlm(name))), 128), batch, CrossEntropy())
        # With tied embeddings, uneven shards and uneven stages.
        support.write_model(folder, name, num_hidden_layers=5)
        batch = support.random_batch([[1, 9, 4, 4], [30, 2, 2, 17], [3, 3, 3, 3], [21], [8, 20]])
        return Case(spec(ModelSettings(path=str(folder)), 32), batch, POLICY)

    return case


def added(by_rank):
    total = Counter()
    for sums in by_rank:
        total.update(sums)
    return dict(total)


def assert_learns_alike(ranks, case, size, layout, tolerance=1e-5):
    sums, _, gradients, norm = learn(*ONE, case, {})
    trained, evaluated, shared, norms = zip(*ranks[size].run(learn, case, layout), strict=True)
    assert added(trained) == pytest.approx(sums, rel=tolerance, abs=tolerance / 10)
    assert added(evaluated) == pytest.approx(sums, rel=tolerance, abs=tolerance / 10)
    assert norms == pytest.approx([norm] * size, rel=tolerance)
    largest = max(gradient.abs().max().item() for gradient in gradients.values())
    for each in shared:
        torch.testing.assert_close(
            each, gradients, atol=tolerance * min(largest, 1), rtol=tolerance
        )


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=[pytest.mark.slow] * (name != "qwen3" and size == 2))
        for name in ("qwen3", "qwen3_vl", "nano")
        for layout, (size, _) in LAYOUTS.items()
    ],
)
def test_the_loss_and_the_gradients_are_one_ranks(ranks, cases, name, layout):
    assert_learns_alike(ranks, cases(name), *LAYOUTS[layout])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *product(["qwen2", *vision.PACKED, "edge", "causal"], ["tp+fsdp", "cp+fsdp", "pp+fsdp"]),
        *product(["qwen3", "cosmos3_omni", "nano"], MIXED),
    ],
)
def test_so_they_are_for_every_architecture_with_recomputation(ranks, cases, name, layout):
    case = cases(name)
    settings = case.spec.settings.model_copy(update={"activation_checkpointing": True})
    case = replace(case, spec=replace(case.spec, settings=settings))
    assert_learns_alike(ranks, case, *(LAYOUTS | MIXED)[layout])


def test_four_stages_give_the_stock_models_gradients(ranks, cases):
    objective = PolicyObjective(PolicyLossSettings(sampler_ratio_cap=None), Sampling())
    case = replace(cases("qwen3"), objective=objective)
    folder, batch = case.spec.model.path, case.batch
    last, every = (
        support.stock_gradients(folder, b) for b in (batch.with_rows(batch.rows[-1:]), batch)
    )
    gradients = ranks[4].run(learn, case, {"pp": 4})[0][2]
    expected = {name: last[name] + every[name] for name in every}
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=1e-5)


def test_a_stage_that_begins_among_the_deep_picture_features_adds_its_own(ranks, cases, tmp_path):
    folder = vision.write_vlm(tmp_path, "qwen3_vl", deepstack_visual_indexes=[0, 1])
    case = cases("qwen3_vl")
    case = replace(case, spec=replace(case.spec, model=ModelSettings(path=str(folder))))
    assert_learns_alike(ranks, case, *LAYOUTS["pp+fsdp"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp+pp", "cp+pp", "pp+replicas", "tp+fsdp"])
@pytest.mark.parametrize(
    ("name", "trained", "rank"),
    [
        ("qwen3", ["layers.4."], 0),
        ("qwen3", ["layers.0."], 0),
        ("qwen3_vl", ["visual"], 0),
        ("nano", ["action_proj"], 2),
    ],
)
def test_a_stage_may_have_nothing_to_train(ranks, cases, name, trained, rank, layout):
    optimizer, adapters = OptimizerSettings(train_keys=trained), AdapterSettings(rank=rank)
    spec = replace(cases(name).spec, optimizer=optimizer, adapters=adapters)
    assert_learns_alike(ranks, replace(cases(name), spec=spec), *(LAYOUTS | MIXED)[layout])


def test_weights_after_the_last_block_train_alone(ranks, cases):
    spec = replace(cases("qwen3").spec, optimizer=OptimizerSettings(train_keys=["model.norm"]))
    assert_learns_alike(ranks, replace(cases("qwen3"), spec=spec), 2, {})


def test_a_pipeline_takes_more_passes_than_one_schedule_holds(ranks, cases):
    case = replace(cases("qwen3"), batch=support.random_batch([[20]] * 2 * 17))
    assert_learns_alike(ranks, case, *MIXED["pp+replicas"])


def test_each_rank_holds_only_its_share(ranks, cases):
    def held(member, meeting, case, layout):
        named = case.trainer(member, meeting, layout).model.library.named_parameters()
        return {name: local(p).numel() for name, p in named if not p.is_meta}

    whole, case = held(*ONE, cases("qwen3"), {}), cases("qwen3")
    first, _, last, _ = ranks[4].run(held, case, {"tp": 2, "pp": 2})
    early, late = (f"model.layers.{at}.mlp.down_proj.weight" for at in (1, 2))
    assert first[early] == last[late] == whole[early] // 2
    assert late not in first and early not in last


@pytest.mark.parametrize("critic", [False, True])
def test_probes_give_one_ranks_fields(ranks, cases, critic):
    def probed(member, meeting, case, layout):
        probe = (
            AdvantageProbe(ValueSettings(reference_kl_coef=0))
            if critic
            else TeacherProbe(Sampling(), 4)
        )
        worker = case.trainer(member, meeting, layout)
        if critic:  # it starts at zero
            local(worker.model.library.value_head.weight).data.fill_(0.1)
        return worker.infer(case.batch, probe)[1]

    case = cases("qwen3")
    case = replace(case, spec=replace(case.spec, value_head=critic))
    payloads = ranks[4].run(probed, case, {"cp": 2, "pp": 2})
    assert [bool(each) for each in payloads] == [False, False, True, False]
    torch.testing.assert_close(payloads[2], probed(*ONE, case, {}), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "changes", "first", "second"),
    [
        pytest.param("qwen3", {}, LAYOUTS["tp+fsdp"], LAYOUTS["pp+fsdp"], marks=pytest.mark.slow),
        pytest.param(
            "qwen3_vl",
            {"adapters": AdapterSettings(rank=3)},
            MIXED["tp+pp"],
            LAYOUTS["cp"],
            marks=pytest.mark.slow,
        ),
        ("nano", {"copies": (EMA,)}, MIXED["cp+pp"], LAYOUTS["tp+fsdp"]),
    ],
)
def test_a_checkpoint_continues_under_another_layout(
    ranks, cases, tmp_path, name, changes, first, second
):
    """What is compared is what the engines would be sent."""
    case = replace(cases(name), spec=replace(cases(name).spec, **changes))
    ranks[first[0]].run(continue_training, case, first[1], [1, 2], None, tmp_path / "2")
    ranks[second[0]].run(continue_training, case, second[1], [3], tmp_path / "2", tmp_path / "3")
    expected = continue_training(*ONE, case, {}, [1, 2, 3, 4])
    on_one = continue_training(*ONE, case, {}, [4], tmp_path / "3")
    for weights in (
        on_one,
        *ranks[first[0]].run(continue_training, case, first[1], [4], tmp_path / "3"),
    ):
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)
    start = sent_weights(case.trainer(*ONE, {}))
    assert np.max([(start[name] - expected[0][name]).abs().max() for name in start]) > 1e-3


def test_offloaded_moments_give_the_same_bits(cases, device, monkeypatch, tmp_path):
    monkeypatch.setattr("cosmos_ray.workers.optimizer.STREAMED_BYTES", 100_000)
    case = replace(cases("qwen3"), device=device)
    kept, offloaded = (case.trainer(*ONE, {"optimizer_offload": away}) for away in (False, True))
    for step in (1, 2):
        kept.backward(case.batch, case.objective)
        for ours, theirs in zip(*(w.model.parameters() for w in (offloaded, kept)), strict=True):
            ours.grad = theirs.grad.clone()
        kept.step(step), offloaded.step(step)
        if step == 1:
            offloaded.save(tmp_path)
            offloaded.saved(wait=True)
            (offloaded := case.trainer(*ONE, {"optimizer_offload": True})).restore(tmp_path)
    torch.testing.assert_close(sent_weights(offloaded), sent_weights(kept), atol=0, rtol=0)
    moments = [local(t) for name, t in offloaded.optimizer.state().items() if "exp_avg" in name]
    assert all(each.device.type == "cpu" and each.any() for each in moments)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["tp", "cp"])
@pytest.mark.parametrize("name", ["qwen3_vl", "nano"])
def test_two_ranks_on_one_card_agree_with_one_in_compiled_bf16(ranks, cases, name, layout):
    """Over gloo, which can neither send a card's tensor to the next stage nor gather a DTensor."""

    def own_gradients(member, meeting, case, layout):
        worker = case.trainer(member, meeting, layout)
        sums, (gradients, _) = (
            worker.backward(case.batch, case.objective),
            worker.optimizer.gradients(),
        )
        return sums, {name: (_place_of(g), local(g).cpu()) for name, g in gradients.items()}

    case = replace(cases(name), device="cuda")
    by_rank = ranks[2].run(own_gradients, case, LAYOUTS[layout][1])
    sums, expected = own_gradients(*ONE, case, {})
    assert by_rank[0][0]["loss"] == pytest.approx(sums["loss"], rel=0.01)
    for _, gradients in by_rank:
        ours = torch.cat([own.flatten() for _, own in gradients.values()])
        theirs = torch.cat([expected[n][1][*at].flatten() for n, (at, _) in gradients.items()])
        print("relative error", name, layout, ((ours - theirs).norm() / theirs.norm()).item())
        assert (ours - theirs).norm() < 0.05 * theirs.norm()
