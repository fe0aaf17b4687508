"""Adapters, pictures and each architecture reach both engines."""

from contextlib import contextmanager

import numpy as np
import pytest

from cosmos_ray.algorithms.sft import CrossEntropy
from cosmos_ray.config.sampling import Sampling
from tests import support, vision
from tests.support import sampler_gap

pytestmark = pytest.mark.runs

TOLERANCE = {"cpu": 1e-5, "cuda": 0.04}
ON_A_CARD = [pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in ("native", "vllm")]
SMALL = ["rl.optimizer.lr=0.02", "trainer.compile=false", "rollout.gpu_memory_utilization=0.05"]


@pytest.fixture
def started(device, request):
    @contextmanager
    def start(recipe, *overrides):
        if device == "cuda":
            request.getfixturevalue("cluster")
        settings = [f"cluster.device={device}", *SMALL, *overrides]
        with support.started_team(recipe, *settings, on_ray=device == "cuda") as (team, _):
            yield team

    return start


def assert_engine_follows_the_trainer(team, prompts, tolerance, **sampling):
    def sample():
        return team.rollout().generate(prompts, Sampling(max_tokens=8, **sampling), 4, seed=0)

    stale = sample()
    gaps = [sampler_gap(team, stale, **sampling)]
    team.trainer().backward(stale, CrossEntropy())
    team.trainer().step(1)
    assert sampler_gap(team, stale, **sampling) > 0.3
    team.publish(1)
    gaps.append(sampler_gap(team, fresh := sample(), **sampling))
    print("gaps", *gaps)
    assert max(gaps) < tolerance
    return fresh


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["native", "vllm"])
def test_an_engine_in_fp8_follows_the_trainer(engine, cluster, tmp_path):
    recipe = support.write_recipe(tmp_path, support.write_model(tmp_path, intermediate_size=128))
    settings = [f"rollout.engine={engine}", "rollout.quantization=fp8", *SMALL]
    with support.started_team(recipe, "cluster.device=cuda", *settings, on_ray=True) as (team, _):
        assert_engine_follows_the_trainer(team, support.encoded(recipe), 0.15)


@pytest.mark.parametrize(("device", "engine"), [("cpu", "auto"), *ON_A_CARD], indirect=["device"])
def test_pitfall_20_a_changed_adapter_reaches_the_engine(started, device, engine, tmp_path):
    model = support.write_model(tmp_path / "model", intermediate_size=128)
    recipe = support.write_recipe(tmp_path, model)
    with started(recipe, "rl.adapters={rank: 8, dora: true}", f"rollout.engine={engine}") as team:
        assert_engine_follows_the_trainer(team, support.encoded(recipe), TOLERANCE[device])


@pytest.mark.parametrize("kind", [*vision.PACKED, vision.GENERAL])
def test_pitfall_18_engines_see_the_trainers_pictures_and_may_write_placeholders(
    started, device, vlm, tmp_path, kind
):
    rows = [{"messages": chat} for chat in vision.chats(tmp_path)]
    recipe = support.write_recipe(tmp_path, vlm(kind), rows)
    overrides = ["rollout.max_model_len=512"]
    overrides += ["rollout.engine=transformers"] * (kind == vision.GENERAL)
    marks = {vision.SPECIAL.index(mark): 3.0 for mark in ("<|image_pad|>", "<image>")}
    prompts = support.encoded(recipe, *overrides)
    with started(recipe, *overrides) as team:
        batch = assert_engine_follows_the_trainer(
            team, prompts, TOLERANCE[device], logit_bias=marks
        )
        written = np.concatenate([own["token_ids"] for own in batch.fetch(batch.rows).values()])
    assert marks.keys() <= set(written)
