"""The dry run's estimate and its refusals."""

import re
import shlex

import pytest
import torch

from cosmos_ray.cli.main import main
from cosmos_ray.config.training import (
    AdapterSettings,
    OptimizerSettings,
    ParallelSettings,
    TrainerSettings,
)
from cosmos_ray.parallel.memory import Inventory
from cosmos_ray.parallel.sharding import local
from cosmos_ray.protocols.roles import EMA, TrainerSpec
from cosmos_ray.workers.trainer import Member, TrainerWorker
from tests import support, world
from tests.parallel import shapes
from tests.parallel.processes import Processes


def built_bytes(member, meeting, spec, rank):
    worker = shapes.lone_rank(spec, rank)
    worker.equip()
    named = worker.model.library.named_parameters()
    held = [p for name, p in named if name not in worker.division.absent]
    assert all(local(p).is_meta for p in held)
    copies = [tensor for name in spec.copies for tensor in worker._copies[name].values()]
    gradients = [torch.empty_like(p) for p in held if p.requires_grad]
    parts = held + copies, gradients, worker.optimizer.state().values()
    return [sum(local(tensor).nbytes for tensor in part) for part in parts]


@pytest.mark.runs
@pytest.mark.parametrize(
    ("tower", "layout", "more"),
    [
        ("generator", {"cp": 8}, {"copies": (EMA,)}),
        ("reasoner", {"tp": 4, "pp": 4, "replicate": 2}, {}),
        pytest.param("generator", {"tp": 8, "pp": 2}, {}, marks=pytest.mark.slow),
        pytest.param("reasoner", {}, {}, marks=pytest.mark.slow),
        pytest.param(
            "generator",
            {"tp": 2, "cp": 2, "replicate": 8},
            {"adapters": AdapterSettings(rank=16)},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_estimate_agrees_with_super_built_on_64_ranks(tmp_path, tower, layout, more):
    parallel = ParallelSettings(**layout)
    settings = TrainerSettings(workers=64, param_dtype="bfloat16", parallel=parallel)
    spec = TrainerSpec(getattr(shapes, tower)(tmp_path), settings, OptimizerSettings(), **more)
    model = TrainerWorker(Member(), spec, "cpu", 1).model
    count = sum(p.numel() for p in model.library.parameters())
    assert count == pytest.approx({"generator": 63.3e9, "reasoner": 33.4e9}[tower], rel=0.005)
    estimate = Inventory(model, len(spec.copies)).footprints(settings, "cuda", 8192)[-1]
    process = Processes(1, tmp_path)
    (built,) = process.run(built_bytes, spec, 64 - 64 // parallel.pp)
    process.close()
    assert [estimate.weights, estimate.gradients, estimate.optimizer] == pytest.approx(built, 0.01)


def dry_run(capsys, *words, code=0):
    assert main(["train", *map(str, words), "--dry-run"]) == code
    return "".join(capsys.readouterr())


@pytest.mark.runs
def test_the_layout_that_it_suggests_fits(tmp_path, capsys):
    folder = support.write_model(tmp_path / "model")
    shapes.language_model(folder, **shapes.SUPER, max_position_embeddings=4096)
    words = [support.write_recipe(tmp_path, folder, algorithm="dpo"), "cluster.device=cuda"]
    said = dry_run(capsys, *words, "--gpu-memory-gib", 40)
    # 32.8 billion values, in fp32 and in bf16.
    assert "(weights 122.0, gradients 122.0, optimizer 244.1," in said
    assert re.search(r"reference: [\d.]+ \(weights 61.0,", said)
    need, changes = re.search(r"may not fit. It would need ([\d.]+) with: (.*)", said).groups()
    said = dry_run(capsys, *words, *shlex.split(changes), "--gpu-memory-gib", 40)
    assert f"Each GPU needs about {need} of its 40 GiB" in said and "warning" not in said
    assert "trainer.workers=16" in changes  # on 8, weights and gradients alone take 38 GiB


def test_a_clip_longer_than_a_pass_decides_the_estimate(tmp_path, cosmos3, capsys):
    recipe = world.write_world_recipe(tmp_path, cosmos3("nano"))
    size = ["data.width=1280", "data.height=704", "data.num_frames=189"]
    assert f"at {48 * 40 * 22:,} tokens a pass" in dry_run(capsys, recipe, *size)


@pytest.mark.parametrize(
    ("model", "overrides", "reason"),
    [
        (
            "llama",
            "workers=6 parallel.tp=2 parallel.cp=2",
            r"workers \(6\) must be a multiple of 4",
        ),
        ("llama", "workers=4 parallel.tp=4", "tp=4 must divide its 2 key heads"),
        ("llama", "workers=6 parallel={tp:2,cp:3}", "must divide its 4 attention heads"),
        ("llama", "workers=3 parallel.pp=3", "pp=3 is more than its 2 layers"),
        ("gemma2", "workers=2 parallel.cp=2", "its rows cannot be packed"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, capsys, model, overrides, reason):
    recipe = support.write_recipe(tmp_path, support.write_model(tmp_path / "model", model))
    words = [f"trainer.{word}".replace(":", ": ") for word in overrides.split()]
    assert re.search(reason, dry_run(capsys, recipe, *words, code=2))


def test_dora_and_a_teacher_that_cannot_be_split_are_refused(tmp_path, tiny_model, capsys):
    recipe = support.write_recipe(tmp_path, tiny_model, algorithm="opd")
    words = [recipe, "trainer.workers=2", "trainer.parallel.tp=2"]
    assert "DoRA" in dry_run(capsys, *words, "rl.adapters={rank: 2, dora: true}", code=2)
    teacher = support.write_model(tmp_path / "teacher", num_key_value_heads=1)
    assert "does not suit the teacher" in dry_run(capsys, *words, f"teacher.path={teacher}", code=2)
    by_text = ["teacher.signal_mode=dpca", "rl.distillation_mode=advantage", "rl.top_k=32"]
    assert "by text" in dry_run(capsys, *words[:2], "trainer.parallel.pp=2", *by_text, code=2)


@pytest.mark.runs
def test_an_engine_counts_for_what_it_holds_and_when(tmp_path, capsys):
    folder = support.write_model(tmp_path / "model")
    shapes.language_model(folder, **shapes.SUPER, max_position_embeddings=4096)
    words = [support.write_recipe(tmp_path, folder), "cluster.device=cuda", "trainer.workers=64"]
    words += ["trainer.activation_checkpointing=true", "--gpu-memory-gib", 80]

    def need(*more):
        return float(re.search(r"needs about ([\d.]+)", dry_run(capsys, *more))[1])

    assert "do not fit its memory. Raise rollout.tensor_parallel_size" in dry_run(capsys, *words)
    split = [*words[:-2], "rollout.tensor_parallel_size=8", "rollout.gpu_memory_utilization=0.5"]
    split += words[-2:]
    alone = need(split[0], "rollout.placement=separate", *split[1:])
    assert need(split[0], "rl.staleness=1", *split[1:]) == pytest.approx(alone + 40)
    assert need(*split) == pytest.approx(122 * 3 / 64 + 40, abs=0.1)  # the engine's turn
