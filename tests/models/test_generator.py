"""The trainer's packed passes, against stock Diffusers run one sample at a time."""

import diffusers
import pytest
import torch

from cosmos_ray.config.training import AdapterSettings, OptimizerSettings
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.model import MicroBatch
from tests import world
from tests.support import gradients_of

KINDS = ["picture", "video", "action", "video", "picture", *["action"] * 8, "video", "video"]


def stock_loss_and_gradients(checkpoint, batch, device):
    pipeline = diffusers.Cosmos3OmniPipeline.from_pretrained(checkpoint)
    fields, total, seen = batch.fetch(batch.rows), 0, set()
    for entry in batch.rows:
        noised = world.MATCHING.inputs(MicroBatch([entry], [fields[entry.id]], device))
        (row,), t = noised.rows, noised.t[0].cpu()
        noises = row.split((noised.target + noised.clean).cpu())
        cleans = [track.clean.cpu() for track in row.tracks]
        masks = [track.free().cpu() for track in row.tracks]
        pairs = list(zip(masks, cleans, noises, strict=True))
        latents = [torch.where(m, (1 - t) * clean + t * noise, clean) for m, clean, noise in pairs]
        velocities = world.stock_velocities(pipeline, row, latents, t)
        for track, velocity, (mask, clean, noise) in zip(
            row.tracks, velocities, pairs, strict=True
        ):
            error = ((velocity - (noise - clean)) ** 2 * mask)[: track.width].mean()
            total += {"vision": 3, "action": 10, "sound": 2}[track.kind] * error / len(batch.rows)
            seen.add((track.kind, sum(track.noisy)))
    assert seen >= {("vision", 0), ("vision", 1), ("vision", 2), ("action", 0), ("action", 8)}
    total.backward()
    return total.item(), {name: p.grad for name, p in pipeline.transformer.named_parameters()}


@pytest.mark.parametrize(("variant", "recompute"), [("nano", False), ("edge", True)])
def test_a_packed_batch_gives_the_stock_loss_and_gradients(cosmos3, variant, recompute, device):
    batch = world.latent_batch(KINDS + ["sound"] * 2 * (variant == "nano"))
    settings = {"activation_checkpointing": recompute, "compile": False, "param_dtype": "float32"}
    worker = world.generator_trainer(cosmos3(variant), device, **settings)
    loss, expected = stock_loss_and_gradients(cosmos3(variant), batch, torch.device(device))
    assert worker.backward(batch, world.MATCHING)["loss"] == pytest.approx(loss, rel=1e-5)
    found = gradients_of(worker)
    assert all(gradient.any() for gradient in found.values())
    torch.testing.assert_close(found, {n: expected[n] for n in found}, atol=2e-5, rtol=1e-4)
    own = ("moe_gen", "add_", "added_", "proj_in", "proj_out", "time_embedder", "modality_embed")
    assert found.keys() == {name for name in expected if any(part in name for part in own)}


@pytest.mark.gpu
def test_compiled_bf16_gradients_are_close(cosmos3):
    batch = world.latent_batch([*KINDS, "sound"])
    worker = world.generator_trainer(cosmos3("nano"), "cuda", activation_checkpointing=True)
    loss, expected = stock_loss_and_gradients(cosmos3("nano"), batch, torch.device("cuda"))
    assert worker.backward(batch, world.MATCHING)["loss"] == pytest.approx(loss, rel=0.01)
    for name, gradient in gradients_of(worker).items():
        assert (gradient - expected[name]).norm() < 0.05 * expected[name].norm(), name


def test_an_adapter_alone_trains_and_frozen_weights_are_held_once(cosmos3):
    spec = {"adapters": AdapterSettings(rank=2)}
    worker = world.generator_trainer(cosmos3("edge"), spec=spec, param_dtype="bfloat16")
    worker.backward(world.latent_batch(["video"]), world.MATCHING)
    layers = {name.split(".")[3] for name in gradients_of(worker)}
    assert layers == {"add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"}
    frozen = [p for p in worker.model.library.parameters() if not p.requires_grad]
    assert {(type(p), p.dtype) for p in frozen} == {(torch.nn.Parameter, torch.bfloat16)}


def test_reinit_replaces_only_what_it_names(cosmos3):
    kept, fresh = (
        dict(world.generator_trainer(cosmos3("edge"), spec=spec).model.library.named_parameters())
        for spec in ({}, {"reinit": ("action_proj_in",)})
    )
    changed = {name for name in kept if not kept[name].equal(fresh[name])}
    assert changed == {"action_proj_in.fc.weight", "action_proj_in.bias.weight"}
    assert fresh["action_proj_in.fc.weight"].std().item() == pytest.approx(96**-0.5, rel=0.05)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"optimizer": OptimizerSettings(train_keys="to_q")}, "'to_q' is in the name of no"),
        ({"adapters": AdapterSettings(rank=2, targets="to_q")}, "of no linear layer"),
        ({"adapters": AdapterSettings(rank=2), "reinit": ("proj_in",)}, "no trained parameter"),
    ],
)
def test_the_text_tower_cannot_be_named(cosmos3, spec, message):
    with pytest.raises(UserError, match=message):
        world.generator_trainer(cosmos3("edge"), spec=spec)
