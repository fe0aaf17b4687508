import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition
from PIL import Image

from cosmos_ray.cluster.group import Member
from cosmos_ray.config.policy import Cosmos3PolicySettings, PolicySettings, PolicyTrainer
from cosmos_ray.config.robot import PolicyOverrides
from cosmos_ray.engines.actions import ActionSampler
from cosmos_ray.models.policies.network import stacked
from cosmos_ray.protocols.model import MicroBatch
from cosmos_ray.protocols.policy import Observation, Retake
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.workers.follower import Follower
from tests.cosmos3 import footage
from tests.support import ROOT

CPU = torch.device("cpu")
PROMPTS = ("Lift it.", "Put the other one down, slowly.", "Go.")


def model_of(source, **rules):
    spec = TrainerSpec(source, PolicyTrainer(), value_head=True, robot=PolicyOverrides(**rules))
    return Follower(Member(), spec, CPU, CPU).model


def small(**rules):
    source = PolicySettings(path=f"{ROOT}/recipes/models/small_policy", from_scratch=True)
    usual = {"family": "small", "domain_name": "arm", "raw_action_dim": 3, "action_chunk_size": 4}
    return model_of(source, **usual | {"num_steps": 3} | rules)


def cosmos(folder, **rules):
    usual = {"domain_name": "bridge_orig_lerobot", "raw_action_dim": 10, "action_chunk_size": 4}
    usual |= {"image_height": 32, "image_width": 64, "fps": 10, "num_steps": 3}
    return model_of(Cosmos3PolicySettings(path=str(folder)), **usual | rules)


def observations(count=3, width=10):
    state = np.zeros((0, width), np.float32)
    return [
        Observation((footage(1, 64, 32, seed)[0],), state, PROMPTS[seed % 3], seed)
        for seed in range(count)
    ]


@pytest.mark.parametrize("guidance", [1, 2.5])
def test_without_noise_cosmos3_samples_as_diffusers_does(cosmos3, guidance):
    seen = observations(2)
    found = ActionSampler(cosmos(cosmos3("nano"), guidance=guidance).family).act(seen)
    pipeline = diffusers.Cosmos3OmniPipeline.from_pretrained(cosmos3("nano"))
    pipeline.set_progress_bar_config(disable=True)
    kind, config = type(pipeline.scheduler), pipeline.scheduler.config
    pipeline.scheduler = kind.from_config(config, flow_shift=5.0)
    for each, decision in zip(seen, found, strict=True):
        picture, noise = Image.fromarray(each.images[0]), torch.Generator().manual_seed(each.seed)
        action = CosmosActionCondition(
            "policy", 4, "bridge_orig_lerobot", 256, image=picture, view_point="concat_view"
        )
        sampling = {"num_inference_steps": 3, "guidance_scale": guidance, "output_type": "latent"}
        made = pipeline(each.prompt, "", action=action, fps=10.0, generator=noise, **sampling)
        np.testing.assert_allclose(decision.actions, made.action[0].numpy(), atol=1e-4)


@pytest.mark.parametrize("kind", ["small", "cosmos3"])
def test_a_flow_goes_on_from_its_noisy_step_which_a_trainer_scores_alike(cosmos3, kind):
    model = small(num_steps=2) if kind == "small" else cosmos(cosmos3("nano"), num_steps=2)
    family = model.family
    decisions, fields = ActionSampler(family).explore(observations(6), 0.5)
    assert len({float(own["levels"][0]) for own in fields}) == 2
    for decision, own in zip(decisions, fields, strict=True):
        x, left = torch.tensor(own["next"])[None], float(own["levels"][2])
        if left:  # one plain step remains
            time = torch.tensor([family.schedule(1).timesteps[1] / 1000])
            x = x - left * family.velocity(x, time, family.condition(stacked([own["inputs"]], CPU)))
        np.testing.assert_allclose(decision.actions, family.actions(x)[0], atol=1e-4)
    retaken = model(MicroBatch([], fields[::-2], CPU), Retake(0.5))
    np.testing.assert_allclose(retaken.logprobs, [f["logprob"] for f in fields[::-2]], atol=1e-3)
    np.testing.assert_allclose(retaken.values, [f["value"] for f in fields[::-2]], atol=1e-5)


def test_only_the_executed_actions_have_a_log_prob():
    family = small(action_steps=2).family
    _, (own,) = ActionSampler(family).explore(observations(1), 0.5)
    x, (t, _, after) = torch.tensor(own["x"])[None], own["levels"].tolist()
    velocity = family.velocity(
        x, torch.tensor([t]), family.condition(stacked([own["inputs"]], CPU))
    )
    variance = 0.25 * t / (1 - (after if t == 1 else t))
    drift = velocity + variance / (2 * t) * (x + (1 - t) * velocity)
    law = torch.distributions.Normal(x - (t - after) * drift, (variance * (t - after)) ** 0.5)
    expected = law.log_prob(torch.tensor(own["next"]))[0, :2].sum()
    assert own["logprob"] == pytest.approx(expected.item(), abs=1e-4)


def test_faint_noise_gives_the_plain_actions_and_each_seed_its_own():
    sampler, seen = ActionSampler(small().family), observations()
    plain = np.array([each.actions for each in sampler.act(seen)])
    faint = np.array([each.actions for each in sampler.explore(seen, 1e-5)[0]])
    np.testing.assert_allclose(faint, plain, atol=1e-3)
    np.testing.assert_allclose(sampler.act(seen[1:2])[0].actions, plain[1], atol=1e-5)
    assert abs(plain[0] - plain[1]).mean() > 0.1


@pytest.mark.gpu
def test_a_cuda_graph_gives_the_actions_of_the_plain_sampler(tmp_path):
    from cosmos_ray.models.policies.network import load_policy
    from tests.pi05 import write_pi05
    from tests.serving.server import served

    write_pi05(tmp_path, "openpi")
    rules = served(tmp_path).conventions
    family = load_policy(tmp_path, rules, torch.device("cuda"), torch.bfloat16)
    replaying = ActionSampler(family, graphs=True)
    for seen in (observations(3)[:2], observations(1), observations(3)[1:]):
        seen = [Observation(each.images * 2, each.state, each.prompt, each.seed) for each in seen]
        found, expected = (
            [d.actions for d in s.act(seen)] for s in (replaying, ActionSampler(family))
        )
        np.testing.assert_allclose(found, expected, atol=1e-2)
