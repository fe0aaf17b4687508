import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from cosmos_ray.algorithms.policy_loss import LogprobProbe, PolicyLossSettings, PolicyObjective
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.config.training import OptimizerSettings
from cosmos_ray.errors import UserError
from cosmos_ray.models.language import logprobs
from cosmos_ray.parallel.sharding import whole
from cosmos_ray.workers import weight_sync
from cosmos_ray.workers.optimizer import Optimizer, learning_rate
from tests import support

LENGTHS = [[1, 9, 4, 4], [30, 2, 2, 17], [3, 3, 3, 3], [12, 1, 7, 5]]


def objective(**settings):
    return PolicyObjective(PolicyLossSettings(sampler_ratio_cap=None, **settings), Sampling())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"micro_batch_tokens": 8},
        {"micro_batch_tokens": 45},
        {"share_prefixes": False, "micro_batch_tokens": 70},
        {"activation_checkpointing": True},
    ],
    ids=str,
)
def test_pitfall_1_any_split_gives_the_stock_gradient(tiny_model, settings):
    batch, trainer = support.random_batch(LENGTHS), support.local_trainer(tiny_model, **settings)
    trainer.backward(batch, objective())
    expected = support.stock_gradients(tiny_model, batch)
    torch.testing.assert_close(support.gradients_of(trainer), expected, atol=1e-6, rtol=1e-5)


def test_a_lone_rank_in_bf16_adds_up_its_passes_and_its_calls(tiny_model):
    batch = support.random_batch(LENGTHS)
    trainer = support.local_trainer(tiny_model, param_dtype="bfloat16", micro_batch_tokens=45)
    for _ in range(2):
        trainer.backward(batch, objective())
    found = support.gradients_of(trainer)
    for name, once in support.stock_gradients(tiny_model, batch).items():
        assert (found[name] - 2 * once).norm() < 0.1 * once.norm(), name


def test_chunked_logits_give_the_stock_gradient(tiny_model, monkeypatch):
    monkeypatch.setitem(logprobs.MAX_LOGITS, "cpu", 10 * len(support.VOCAB))
    batch, trainer = support.random_batch(LENGTHS), support.local_trainer(tiny_model)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        trainer.backward(batch, objective())
    expected = support.stock_gradients(tiny_model, batch)
    torch.testing.assert_close(support.gradients_of(trainer), expected, atol=1e-6, rtol=1e-5)
    logit_rows = [shape[0] for shape in kept if len(shape) == 2 and shape[1] == len(support.VOCAB)]
    assert min(logit_rows) <= 10 and sum(map(sum, LENGTHS)) not in logit_rows


def test_skipping_tied_groups_saves_work_and_keeps_the_gradient(tiny_model):
    batch, trainer = support.random_batch(LENGTHS, tied={1, 2}), support.local_trainer(tiny_model)
    sums = trainer.backward(batch, objective())
    assert sums["tokens"] == sum(LENGTHS[0] + LENGTHS[3])
    expected = support.stock_gradients(tiny_model, batch)
    torch.testing.assert_close(support.gradients_of(trainer), expected, atol=1e-6, rtol=1e-5)


def test_a_shared_prompt_is_embedded_once(tiny_model):
    batch, counts = support.random_batch([[5] * 8]), {}
    for share in (True, False):
        trainer = support.local_trainer(tiny_model, share_prefixes=share)
        trainer.model.library.get_input_embeddings().register_forward_hook(
            lambda _, inputs, __, share=share: counts.update({share: inputs[0].numel()})
        )
        trainer.backward(batch, objective())
    prompt = batch.rows[0].shared
    assert counts[False] == 8 * (prompt + 4)
    assert counts[True] <= prompt + 8 * 4


def test_pitfall_2_bf16_compute_keeps_small_updates_in_fp32_state(tmp_path):
    folder = support.write_model(tmp_path, dtype=torch.bfloat16, num_hidden_layers=1)
    start = dict(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).named_parameters()
    )
    batch, moves = support.random_batch([[4, 6]]), {}
    for precision in ("float32", "bfloat16"):
        trainer = support.local_trainer(folder, lr=1e-6, param_dtype=precision)
        for step in range(1, 101):
            trainer.backward(batch, objective())
            trainer.step(step)
        named = dict(trainer.model.library.named_parameters())
        state = [*named.values(), *trainer.optimizer.state().values()]
        assert {tensor.dtype for tensor in state} == {torch.float32}
        moves[precision] = torch.cat([(whole(named[n]) - start[n]).flatten() for n in start])
    assert moves["float32"].abs().median().item() == pytest.approx(100 * 1e-6, rel=0.1)
    assert not torch.equal(moves["bfloat16"], moves["float32"])
    assert (moves["bfloat16"] - moves["float32"]).norm() < 0.2 * moves["float32"].norm()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])  # the second goes through FSDP
def test_pitfall_22_embeddings_stay_tied(tiny_model, precision):
    trainer = support.local_trainer(tiny_model, param_dtype=precision)
    batch = support.random_batch(LENGTHS)
    trainer.infer(batch, LogprobProbe("old", Sampling()))
    library = trainer.model.library
    assert library.lm_head.weight is library.model.embed_tokens.weight
    assert library.lm_head.weight.dtype == torch.float32


def test_buckets_stay_within_their_size_and_carry_every_weight(tiny_model, monkeypatch):
    monkeypatch.setattr(weight_sync, "BUCKET_BYTES", 40_000)
    trainer, received = support.local_trainer(tiny_model), {}
    for index in range(trainer.begin_sync()):
        bucket = trainer.weight_bucket(index)[1][index]["bucket"]
        assert bucket.data.nbytes <= 40_000
        received |= {name: tensor.clone() for name, tensor in bucket.tensors()}
    stock = dict(AutoModelForCausalLM.from_pretrained(tiny_model).named_parameters())
    torch.testing.assert_close(received, stock, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(schedule, rates):
    settings = OptimizerSettings(lr=1, warmup_steps=2, schedule=schedule)
    assert [learning_rate(settings, s, 6) for s in range(1, 7)] == pytest.approx(rates, abs=1e-6)


def test_clipping_scales_the_gradient_and_a_non_finite_one_is_skipped():
    layer = torch.nn.Linear(2, 1, bias=False)
    optimizer = Optimizer(layer, {"weight": 1.0}, OptimizerSettings(lr=0.1, grad_clip_norm=1), 9)
    layer.weight.grad = torch.tensor([[3.0, 4.0]])
    assert optimizer.step(1)["train/grad_norm"] == 5
    torch.testing.assert_close(optimizer.state()["weight.exp_avg"], torch.tensor([[0.06, 0.08]]))
    before = layer.weight.clone()
    layer.weight.grad = torch.tensor([[math.nan, 1.0]])
    assert optimizer.step(2)["train/skipped_update_count"] == 1
    assert torch.equal(layer.weight, before)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_bf16_flash_path_gives_the_stock_gradient(tiny_model, checkpointing):
    trainer = support.local_trainer(tiny_model, "cuda", activation_checkpointing=checkpointing)
    for seed, lengths in enumerate([LENGTHS, [[200, 150, 7], [90, 2]], [[40] * 9] * 5]):
        batch = support.random_batch(lengths, seed)
        with torch.compiler.set_stance("fail_on_recompile"):
            trainer.backward(batch, objective())
        ours, expected = support.gradients_of(trainer), support.stock_gradients(tiny_model, batch)
        for name in expected:
            assert (ours[name] - expected[name]).norm() < 0.05 * expected[name].norm(), name
        trainer.optimizer.clear_gradients()


def test_steps_at_a_rate_of_zero_are_refused():
    layer, settings = torch.nn.Linear(1, 1), {"schedule": "linear", "cycle_steps": 4}
    Optimizer(layer, {"bias": 1}, OptimizerSettings(**settings), 4)
    Optimizer(layer, {"bias": 1}, OptimizerSettings(**settings, min_lr_ratio=0.1), 6)
    with pytest.raises(UserError, match="rate of 0 for the last 2 of"):
        Optimizer(layer, {"bias": 1}, OptimizerSettings(**settings), 6)
