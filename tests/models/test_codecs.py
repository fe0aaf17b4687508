import diffusers
import pytest
import torch

from cosmos_ray.models.cosmos3.codecs import VideoCodec


@pytest.mark.parametrize(("frames", "calls"), [(1, 1), (9, 2), (23, 4)])
@torch.no_grad()
def test_long_runs_give_the_latents_of_runs_of_four(cosmos3, frames, calls):
    vae, seen = diffusers.AutoencoderKLWan.from_pretrained(cosmos3("edge") / "vae"), []
    pixels = torch.rand(3, frames, 16, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
    stock = VideoCodec(vae).encode(pixels)
    vae.encoder.register_forward_hook(lambda *_: seen.append(1))
    torch.testing.assert_close(VideoCodec(vae, 8 * 16 * 32).encode(pixels), stock)
    assert len(seen) == calls
