"""What every engine owes the trainer. The same tests run on all three."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from cosmos_ray.algorithms.policy_loss import PolicyObjective
from cosmos_ray.config.sampling import Sampling
from tests import support
from tests.support import END, EOS, VOCAB, prompts, sampler_gap

LONG = "12+34=46 abcdefgh " * 4  # fills several of vLLM's cache blocks
NO_STOP = {EOS: -100.0, END: -100.0}
ON_A_CARD = [pytest.param(("cuda", kind), marks=pytest.mark.gpu) for kind in ("native", "vllm")]


@pytest.fixture(
    scope="module", params=[("cpu", "transformers"), ("cpu", "native"), *ON_A_CARD], ids="-".join
)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def started(engine, request, tmp_path_factory):
    device, kind = engine
    folder = tmp_path_factory.mktemp("engine")
    model = support.write_model(folder / "model", intermediate_size=128)
    overrides = [f"cluster.device={device}", "rl.batch_per_replica=64", "rl.optimizer.lr=0.02"]
    overrides += ["rollout.gpu_memory_utilization=0.06", "trainer.compile=false"]
    overrides += [f"rollout.engine={kind}"]
    if device == "cuda":
        request.getfixturevalue("cluster")
    recipe = support.write_recipe(folder, model)
    with support.started_team(recipe, *overrides, on_ray=device == "cuda") as (team, algorithm):
        yield team, algorithm, model


@pytest.fixture
def team(started):
    return started[0]


@pytest.fixture
def tolerance(engine):
    """For the mean gap of log-probs: fp32 on a CPU, bf16 on a GPU."""
    return 1e-5 if engine[0] == "cpu" else 0.03


def sample(team, texts, group_size=8, seed=0, **sampling):
    batch = team.rollout().generate(prompts(*texts), Sampling(**sampling), group_size, seed)
    return batch, list(batch.fetch(batch.rows).values())


def tokens_of(fields):
    return [tuple(own["token_ids"]) for own in fields]


def move_weights(team, algorithm):
    batch, _ = algorithm.collect(team, prompts(LONG, "1+1="), step=1)
    team.trainer().backward(batch, PolicyObjective(algorithm.rl, algorithm.recipe.rollout))
    team.trainer().step(1)


@pytest.mark.parametrize("opening", ["", "abc 1+"])
def test_ragged_prompts_score_as_in_the_stock_model(started, tolerance, opening):
    team, _, folder = started
    stock = AutoModelForCausalLM.from_pretrained(folder)
    _, fields = sample(team, [opening + text for text in ("1", LONG, "2+2=")], max_tokens=10)
    with torch.no_grad():
        gaps = [support.stock_logprobs(stock, f).numpy() - f["sampler_logprobs"] for f in fields]
    assert np.abs(np.concatenate(gaps)).mean() < tolerance


def test_penalties_come_after_the_bias_and_before_the_temperature(started, engine, tolerance):
    team, _, folder = started
    if engine[1] == "native":
        pytest.skip("it refuses penalties")
    stock, one = AutoModelForCausalLM.from_pretrained(folder), VOCAB.index("1")
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.8}
    _, fields = sample(
        team, ["1+2=", "7"], 4, max_tokens=12, temperature=0.7, logit_bias={one: 4}, **penalties
    )
    gaps = []
    for own in fields:
        ids, start = [*own["prompt_ids"], *own["token_ids"]], len(own["prompt_ids"])
        logits = stock(torch.tensor([ids])).logits[0].detach()
        logits[:, one] += 4
        for at, reported in enumerate(own["sampler_logprobs"], start):
            scores = logits[at - 1]
            for token in set(ids[:at]):
                scores[token] *= 1.5 if scores[token] < 0 else 1 / 1.5
                scores[token] -= 0.8 * (token in ids[start:at])
            gaps.append(float((scores / 0.7).log_softmax(0)[ids[at]]) - reported)
    assert np.abs(gaps).mean() < tolerance


def test_draws_follow_the_reported_probabilities(team):
    _, fields = sample(team, ["7+7="], group_size=2000, max_tokens=1, temperature=0.7)
    drawn = [own["token_ids"][0] for own in fields]
    for token, logprob in {
        t: f["sampler_logprobs"][0] for t, f in zip(drawn, fields, strict=True)
    }.items():
        p = np.exp(logprob)
        assert abs(drawn.count(token) / 2000 - p) < 4.5 * np.sqrt(p * (1 - p) / 2000) + 1e-3


def test_pitfall_8_and_9_ratio_is_one_under_temperature_and_bias(team, tolerance):
    sampling = {"max_tokens": 20, "temperature": 0.6, "logit_bias": {5: 1.5}}
    batch, _ = sample(team, [LONG, "3+4="], **sampling)
    assert sampler_gap(team, batch, **sampling) < tolerance
    assert sampler_gap(team, batch, max_tokens=20) > 0.15


def test_pitfall_11_the_checkpoints_top_k_is_ignored(team):
    _, fields = sample(team, ["1+2="], group_size=32, max_tokens=1)
    assert len(set(tokens_of(fields))) > 4


def test_pitfall_12_members_differ_reruns_match_and_seeds_matter(team):
    def draw(seed):
        return tokens_of(
            sample(team, ["1+2="] * 2, seed=seed, max_tokens=16, logit_bias=NO_STOP)[1]
        )

    first = draw(1)
    assert len(set(first)) == 16
    assert draw(1) == first
    assert not set(draw(2)) & set(first)


def test_top_k_and_top_p_narrow_validation_samples(team):
    def first_tokens(**sampling):
        return set(tokens_of(sample(team, ["1+2="], 64, max_tokens=1, **sampling)[1]))

    assert len(first_tokens(top_k=2)) == 2
    assert first_tokens(top_p=0.01) == first_tokens(temperature=0)


def test_pitfall_13_a_non_canonical_split_reaches_the_loss(team, tolerance):
    a, b = VOCAB.index("a"), VOCAB.index("b")
    sampling = {"max_tokens": 6, "logit_bias": {a: 15.0, b: 15.0}}
    batch, fields = sample(team, ["1+2="], group_size=32, **sampling)
    split = [own for own in fields if "ab" in own["text"]]
    assert split and all(set(own["token_ids"]) <= {a, b} for own in split)
    assert sampler_gap(team, batch, **sampling) < tolerance


@pytest.mark.parametrize("stop", [EOS, END])
def test_pitfall_14_each_stop_id_ends_a_sample_and_is_trained_on(team, stop):
    bias = NO_STOP | {stop: 2.0}
    batch, fields = sample(team, ["1+2="], group_size=32, max_tokens=3, logit_bias=bias)
    for row, own in zip(batch.rows, fields, strict=True):
        tokens = own["token_ids"].tolist()
        assert stop not in tokens[:-1] and VOCAB[stop] not in own["text"]
        assert row.truncated == (tokens[-1] != stop)
        assert row.trained == len(tokens) == len(own["sampler_logprobs"])
    assert {row.truncated for row in batch.rows} == {True, False}


def test_pitfall_21_sleep_wake_and_sync_preserve_greedy_output(team):
    team.publish(0)
    _, before = sample(team, [LONG], 1, max_tokens=24, temperature=0, logit_bias=NO_STOP)
    team.rest_engines()
    team.publish(0)
    _, after = sample(team, [LONG], 1, max_tokens=24, temperature=0, logit_bias=NO_STOP)
    assert tokens_of(after) == tokens_of(before)
    np.testing.assert_array_equal(after[0]["sampler_logprobs"], before[0]["sampler_logprobs"])


def test_pitfall_19_and_22_a_cached_prompt_follows_the_new_weights(started, tolerance):
    team, algorithm, _ = started
    stale, _ = sample(team, [LONG], max_tokens=8)
    move_weights(team, algorithm)
    assert sampler_gap(team, stale) > 0.3
    team.publish(1)
    fresh, _ = sample(team, [LONG], max_tokens=8)
    assert {row.version for row in fresh.rows} == {1}
    assert sampler_gap(team, fresh) < tolerance


def test_a_sync_that_misses_tensors_is_an_error(team):
    from cosmos_ray.errors import RunError

    team.rollout().on_all("begin_sync")
    with pytest.raises(RunError, match="tensors unset"):
        team.rollout().on_all("end_sync", 2)
