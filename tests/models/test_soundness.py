"""A fast attention kernel is compared with plain arithmetic before it is trusted."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from cosmos_ray.models.cosmos3.attention import unsound_kernels
from cosmos_ray.models.language.attention import has_flash
from cosmos_ray.models.soundness import is_sound

CPU = torch.device("cpu")


def stock(*states, causal=False):
    query, key, value = (each.transpose(0, 1)[None] for each in states)
    mask = causal_lower_right(query.shape[2], key.shape[2]) if causal else None
    attended = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    return attended[0].transpose(0, 1)


def failing(*_):
    raise RuntimeError("no kernel image is available\nfor this device")


def test_a_right_kernel_passes_in_silence(caplog):
    assert is_sound("it", stock, CPU)
    assert is_sound("it", lambda *states: stock(*states, causal=True), CPU, training=True)
    assert not caplog.records


@pytest.mark.parametrize(
    ("kernel", "training", "why"),
    [
        (lambda q, k, v: stock(q, k, v.flip(0)), False, "gives wrong numbers"),
        (lambda q, k, v: q * torch.nan, False, "gives wrong numbers"),
        (stock, True, "gives wrong numbers"),
        (lambda q, k, v: stock(q, 2 * k - k.detach(), v, causal=True), True, "gives wrong numbers"),
        (failing, False, "fails (no kernel image is available)"),
    ],
)
def test_a_wrong_result_or_gradient_is_named(kernel, training, why, caplog):
    assert not is_sound("That kernel", kernel, CPU, training)
    assert f"That kernel {why} on this card" in caplog.text


@pytest.mark.gpu
def test_this_cards_kernels_pass():
    assert has_flash(card := torch.device("cuda", 0)) and not unsound_kernels(card)
