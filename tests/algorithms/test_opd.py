from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from cosmos_ray.algorithms.divergences import chunk_credit, divergence
from cosmos_ray.errors import UserError
from cosmos_ray.models.language.foreign import NO_CUT, align
from tests import support, vision
from tests.support import VOCAB, history, train

BY_TEXT = ["teacher.signal_mode=dpca", "rl.distillation_mode=advantage", "rl.top_k=32"]
RAGGED = ("1", "12+34=46 abcdefgh", "2+2=", "h g")


@pytest.fixture
def recipe(tmp_path, tiny_model):
    return support.write_recipe(tmp_path, tiny_model, algorithm="opd")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another size, with spare ids."""
    return support.write_model(tmp_path_factory.mktemp("teacher"), "qwen3", 1, vocab_size=40)


@pytest.fixture(scope="module")
def foreign_teacher(tmp_path_factory):
    """It has other ids and merges, and has learned to answer every sum with "1234"."""
    folder = tmp_path_factory.mktemp("foreign")
    model = support.write_model(folder / "model", seed=2)
    tokens = [*VOCAB[:3], "12", "34", *reversed("0123456789+=: abcdefgh")]
    ids = {token: index for index, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(ids, [("1", "2"), ("3", "4")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", chat_template=template
    ).save_pretrained(model)
    rows = [row | {"answer": "1234"} for row in support.sums(10)]
    return train(support.write_recipe(folder, model, rows, "sft"), "rl.max_steps=30").output_dir


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 0.5, 1]))
def test_divergences_are_torchs(seed, beta):
    logits = 3 * torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(seed))
    student, teacher = (Categorical(logits=each) for each in logits)
    mixture = Categorical((1 - beta) * student.probs + beta * teacher.probs)
    expected = {0: kl_divergence(teacher, student), 1: kl_divergence(student, teacher)}.get(
        beta, (1 - beta) * kl_divergence(teacher, mixture) + beta * kl_divergence(student, mixture)
    )
    found = divergence(student.logits, teacher.logits, beta)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def aged(batch, age):
    """As if each token had been less likely when it was sampled, by a factor of e^0.1 a step."""
    for fields in batch.handles[0].get().values():
        fields["sampler_logprobs"] -= 0.1 * age
    return batch.with_rows(replace(row, age=age) for row in batch.rows)


@pytest.mark.parametrize(
    "overrides", [["rl.jsd_beta=0"], ["rl.jsd_beta=0.5"], ["rl.distillation_mode=advantage"]]
)
def test_pitfall_7_a_model_has_nothing_to_teach_itself(recipe, overrides):
    ragged = ["rollout.max_tokens=20", "rollout.temperature=0.8", "trainer.micro_batch_tokens=40"]
    with support.started_team(recipe, *ragged, *overrides) as (team, algorithm):
        batch, _ = algorithm.collect(team, support.prompts(*RAGGED), step=1)
        metrics = algorithm.update(team, batch, step=1)
    assert len({row.cost for row in batch.rows}) > 2
    assert abs(metrics["train/opd_divergence_mean"]) < 1e-6 and metrics["train/grad_norm"] < 1e-4


@pytest.mark.parametrize("age", [0, 1])
def test_pitfall_7_nor_when_it_is_aligned_by_text(recipe, age):
    plain = "rollout.logit_bias={" + ", ".join(
        f"{t}: -100" for t in range(1, 32) if not 3 <= t < 13
    )
    with support.started_team(recipe, *BY_TEXT, plain + "}") as (team, algorithm):
        batch = support.encoded(recipe)
        batch, _ = algorithm.collect(team, batch, step=1)
        batch, metrics = algorithm.consult(team, aged(batch, age))
        unbiased = support.own_logprobs(team.trainer().group.worker, batch)
    assert metrics["train/opd_aligned_frac"] == 1
    for fields, own in zip(batch.fetch(batch.rows).values(), unbiased, strict=True):
        found = fields["teacher_credit"] + fields["sampler_logprobs"] + 0.1 * age
        np.testing.assert_allclose(found, own, atol=1e-5)


def test_validation_by_text_compares_at_the_training_temperature(recipe, tiny_model):
    cold = "rl.validation={enabled: true, sampling: {temperature: 0.2}}"
    with support.started_team(recipe, *BY_TEXT, cold) as (team, algorithm):
        batch, _ = algorithm.validate(team, support.encoded(recipe), step=0)
    stock = AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)
    for fields in batch.fetch(batch.rows).values():
        expected = support.stock_logprobs(stock, fields)
        np.testing.assert_allclose(fields["sampler_logprobs"], expected, atol=1e-5)


@pytest.mark.parametrize(("beta", "age"), [(0, 0), (0.5, 0), (1, 0), (1, 2)])
def test_loss_and_gradients_follow_from_the_stock_models(recipe, tiny_model, teacher, beta, age):
    overrides = [f"teacher.path={teacher}", f"rl.jsd_beta={beta}", "rl.top_k=5"]
    with support.started_team(recipe, *overrides) as (team, algorithm):
        batch, _ = algorithm.collect(team, support.prompts(*RAGGED), step=1)
        batch, _ = algorithm.consult(team, aged(batch, age))
        loss = team.trainer().backward(batch, algorithm.objective)["loss"]
        ours = support.gradients_of(team.trainer().group.worker)
    student, master = map(AutoModelForCausalLM.from_pretrained, (tiny_model, teacher))
    losses = []
    for fields in batch.fetch(batch.rows).values():
        ids = torch.tensor([[*fields["prompt_ids"], *fields["token_ids"][:-1]]])
        own = slice(len(fields["prompt_ids"]) - 1, None)
        top, chosen = master(ids).logits[0, own].softmax(-1).detach().topk(5)
        padded = torch.nn.functional.pad(student(ids).logits[0, own].softmax(-1), (0, 8), value=0)
        sides = [torch.cat([p, 1 - p.sum(1, True)], 1) for p in (padded.gather(1, chosen), top)]
        if (chosen >= len(VOCAB)).any():  # an id that the student lacks counts with the others
            known = torch.cat([chosen < len(VOCAB), torch.ones(len(top), 1, dtype=torch.bool)], 1)
            sides[1] = sides[1] * known
            sides[1][:, -1] += 1 - sides[1].sum(1)
        weights = (0.1 * age * torch.arange(len(top))).exp().clamp(max=2)
        losses.append(weights * divergence(*(side.clamp(min=1e-30).log() for side in sides), beta))
    expected = torch.cat(losses).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    stock = {name: parameter.grad for name, parameter in student.named_parameters()}
    torch.testing.assert_close(ours, stock, atol=1e-5, rtol=1e-4)


def test_chunks_end_where_both_tokenizers_cut():
    # "ab|c|(half of d)|d|e" and "a|bc|d|ef"
    first, second = align([2, 3, NO_CUT, 4, 5], [1, 3, 4, 6])
    assert (first.tolist(), second.tolist()) == ([0, 0, 1, 1, -1], [0, 0, 1, -1])
    assert set(align(range(1, 70), [69])[0]) == {-1}  # too long to say which token mattered


@given(st.sets(st.integers(1, 30)), st.sets(st.integers(1, 30)))
def test_a_chunk_is_the_same_text_on_both_sides(first, second):
    ends = [np.array(sorted(cuts | {31})) for cuts in (first, second)]
    owners = [np.repeat(c, np.diff(e, prepend=0)) for c, e in zip(align(*ends), ends, strict=True)]
    assert owners[0].tolist() == owners[1].tolist() and owners[0].max() == len(first & second)


def test_a_chunks_credit_is_shared_by_surprise():
    student, teacher = np.array([-1.0, -3, -2, -5]), np.array([-2.0, -2, -3, 0])
    assert chunk_credit(student, teacher, np.array([0, 0, 1, -1])).tolist() == [0.5, 1.5, -1, 0]


@pytest.mark.parametrize(
    "overrides",
    [
        ["rl.jsd_beta=0"],
        ["rl.jsd_beta=0.5"],
        ["rl.distillation_mode=advantage"],
        ["rl.adapters.rank=16"],
    ],
    ids=str,
)
@pytest.mark.runs
def test_it_learns_its_teachers_distribution(recipe, teacher, overrides):
    settings = [f"teacher.path={teacher}", "rl.max_steps=15", "rl.batch_per_replica=16"]
    settings += ["rl.validation={enabled: true, before_training: true}"]
    settings += ["rl.validation.sampling={temperature: 1, n_generation: 16}"]
    run = train(recipe, *settings, *overrides).output_dir
    before, after = history(run, "val/loss_avg")
    assert after < 0.7 * before


@pytest.mark.runs
def test_it_learns_from_a_teacher_with_another_tokenizer(tiny_model, foreign_teacher, tmp_path):
    def chance_of_1234(run):
        ids = {"prompt_ids": "3+3=:", "token_ids": [*"1234", "<eos>"]}
        fields = {name: [VOCAB.index(token) for token in text] for name, text in ids.items()}
        model = AutoModelForCausalLM.from_pretrained(run / "export")
        return support.stock_logprobs(model, fields).sum().exp()

    answers = ("1234", "1243", "5678", "cd90")
    rows = [row | {"answer": answer} for row in support.sums(10) for answer in answers]
    undecided = support.write_recipe(tmp_path, tiny_model, rows, "sft")
    student = train(undecided, "rl.max_steps=30", "rl.batch_per_replica=20").output_dir
    recipe = support.write_recipe(tmp_path, student, algorithm="opd")
    settings = [f"teacher.path={foreign_teacher}", f"job.output_dir={tmp_path}/taught"]
    with pytest.raises(UserError, match=r"Set teacher\.signal_mode=dpca"):
        train(recipe, *settings)
    settings += ["rl.max_steps=25", "rl.batch_per_replica=32", "rl.optimizer.lr=1e-4"]
    taught = train(recipe, *settings, *BY_TEXT).output_dir
    assert chance_of_1234(student) < 0.3 and chance_of_1234(taught) > 0.55


@pytest.mark.runs
def test_a_teacher_must_see_the_students_pictures(vlm, tmp_path):
    rows = [{"messages": chat} for chat in vision.chats(tmp_path)]
    recipe = support.write_recipe(tmp_path, vlm("qwen3_vl"), rows, "opd")
    settings = ["rollout.max_model_len=512", "rl.max_steps=1"]
    with pytest.raises(UserError, match=r"rows\.jsonl.*teacher\.path cannot read"):
        train(recipe, *settings, f"teacher.path={vlm('idefics3')}")
    metrics = train(recipe, *settings, f"teacher.path={vlm('qwen3_vl_moe')}").metrics
    assert metrics["train/opd_divergence_mean"] > 0.01
