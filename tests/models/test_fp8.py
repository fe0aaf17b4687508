"""FP8 for sampling: its arithmetic, and that engines still follow their trainer."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from cosmos_ray.errors import UserError
from cosmos_ray.models.fp8 import Fp8Linear, assign, quantize
from cosmos_ray.protocols.roles import LIVE
from tests import support, world

CPU = torch.device("cpu")


def test_each_row_and_token_is_rounded_to_three_bits_of_its_own_scale(device):
    layer = Fp8Linear(16, 16, torch.full((16,), 0.5, device=device), torch.device(device))
    weight, states = torch.zeros(16, 16, device=device), torch.zeros(2, 16, device=device)
    weight[0, :2], weight[1, :2] = torch.tensor([448.0, 99]), torch.tensor([4.48, 1.05])
    states[0, 1], states[1, :2] = 3, torch.tensor([-0.448, 0.0195])
    layer.load(weight)
    # Between 64 and 128 the steps are 8, and between 16 and 32 they are 2.
    expected = [[3 * 96, 3 * 1.04], [-0.448 * 448 + 0.02 * 96, -0.448 * 4.48 + 0.02 * 1.04]]
    torch.testing.assert_close(layer(states)[:, :2].cpu(), torch.tensor(expected) + 0.5)


def adapted(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 16))
    config = LoraConfig(r=16, target_modules=["0"], init_lora_weights=False, **options)
    return inject_adapter_in_model(config, model).requires_grad_(False)


def test_only_the_chosen_layers_change_and_an_adapter_stays_exact():
    model, states = adapted(), torch.randn(5, 64)
    exact, weight = model(states), model[0].base_layer.weight.clone()
    quantize(model, [model[0]], CPU)
    small = [name for name, module in model.named_modules() if isinstance(module, Fp8Linear)]
    assert small == ["0.base_layer"]
    assert 0.002 < (model(states) - exact).norm() / exact.norm() < 0.06
    assign(model, "0.base_layer.weight", -weight)
    assign(model, "0.base_layer.bias", torch.zeros(64))
    assert F.cosine_similarity(model[0].base_layer(states), -states @ weight.T).min() > 0.99


def test_what_cannot_run_in_fp8_is_refused():
    with pytest.raises(UserError, match="DoRA"):
        quantize(model := adapted(use_dora=True), [model], CPU)
    with pytest.raises(UserError, match="has one of 90 by 16"):
        quantize(model := nn.Sequential(nn.Linear(90, 16)), [model], CPU)


@pytest.mark.runs
def test_a_flow_engine_in_fp8_takes_the_trained_weights(tmp_path, cosmos3):
    recipe = world.write_world_recipe(tmp_path, cosmos3("edge"), "nft")
    overrides = [
        "rollout.quantization=fp8",
        "rl.old={update_every: 1, decay: 0}",
        "rl.optimizer.lr=0.05",
    ]
    rows, path = support.encoded(recipe, *overrides), "layers.1.self_attn.add_q_proj"
    with support.started_team(recipe, *overrides) as (team, algorithm):
        layer = team.flow_rollout().group.worker.library.get_submodule(path)
        live = team.trainer().group.worker._copies[LIVE][f"{path}.weight"].detach()

        def error():
            return (layer.weight.float() * layer.scale[:, None] - live).norm() / live.norm()

        algorithm.update(team, algorithm.collect(team, rows, 1)[0], 1)
        team.publish(1)
        assert error() > 0.1
        algorithm.collect(team, rows, 2)
        assert 0.005 < error() < 0.04
