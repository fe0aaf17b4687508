import diffusers
import pytest
import torch

from cosmos_ray.config.sections import ModelSource
from cosmos_ray.inference.memory import GIB, Load, estimate, report
from cosmos_ray.inference.settings import ModelOptions
from cosmos_ray.models.cosmos3.card import guess_card

VIDEO_256 = Load(tokens=2 * 48 * 60, text_tokens=4500, pixels=320 * 192, frames=189)
WAN = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
WAN |= {"in_channels": 12, "out_channels": 12, "patch_size": 2}


@pytest.mark.parametrize("name", ["Cosmos3-Edge", "Cosmos3-Nano", "Cosmos3-Super"])
def test_the_weights_are_those_of_the_stock_classes(name):
    card = guess_card(ModelSource(path=name))
    with torch.device("meta"):
        parts = diffusers.Cosmos3OmniTransformer(**card.transformer | {"sound_gen": False})
        stock = [*parts.parameters(), *diffusers.AutoencoderKLWan(**WAN).parameters()]
    weights, _ = estimate(card, ModelOptions(backend="diffusers"), VIDEO_256)
    assert weights == pytest.approx(2 * sum(p.numel() for p in stock), rel=0.01)


def test_a_card_that_is_too_small_hears_only_of_what_fits():
    card, offloaded = guess_card(ModelSource(path="Nano")), ModelOptions(enable_cpu_offload=True)
    assert "warning" not in report(card, offloaded, [VIDEO_256], 24 * GIB)
    video_720 = Load(2 * 48 * 920, 4500, 1280 * 720, 189)
    said = report(card, offloaded, [VIDEO_256, video_720], 16 * GIB)
    assert said.startswith("warning") and "--enable-layerwise-offload --vae-tiling: " in said
    assert "--enable-cpu-offload" not in said
