from pathlib import Path

import pytest

import cosmos_ray
from cosmos_ray.checkpoint.store import Checkpoint
from tests import support

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


def fit(recipe, storage, overrides, workers, **scaling):
    from ray.train import CheckpointConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    return TorchTrainer(
        cosmos_ray.train_func,
        train_loop_config={"recipe": recipe, "overrides": overrides},
        scaling_config=ScalingConfig(num_workers=workers, **scaling),
        run_config=RunConfig("mine", str(storage), checkpoint_config=CheckpointConfig(2)),
    ).fit()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dpo", "sft"])
def test_two_workers_take_the_steps_of_one_process(tiny_model, tmp_path, algorithm):
    recipe = support.write_recipe(tmp_path, tiny_model, 12, algorithm)
    overrides = ["rl.save_every=1", "rl.validation={enabled: true, every_steps: 2}"]
    result = fit(recipe, tmp_path, overrides, workers=2)
    run, steps = tmp_path / "mine", 3
    assert sorted(f.name for f in run.glob("checkpoints/iter_*")) == ["iter_000002", "iter_000003"]
    if algorithm == "sft":  # and a second trainer goes on from there
        overrides.append(f"rl.max_steps={(steps := 5)}")
        result = fit(recipe, tmp_path, overrides, workers=2)
    alone = support.train(recipe, *overrides)
    for name in ("train/loss_avg", "train/grad_norm"):
        expected = support.history(alone.output_dir, name)
        assert support.history(run, name) == pytest.approx(expected, rel=1e-4)
    assert result.metrics["step"] == steps
    assert result.metrics["val/loss_avg"] == pytest.approx(alone.metrics["val/loss_avg"], rel=1e-4)
    with result.checkpoint.as_directory() as folder:
        (checkpoint := Checkpoint.open(Path(folder))).verify()
    assert checkpoint.manifest.step == steps and (run / "export" / "model.safetensors").is_file()


@pytest.mark.slow
def test_an_online_recipe_is_refused(recipe, tmp_path):
    from ray.train import TrainingFailedError

    with pytest.raises(TrainingFailedError, match="grpo needs rollout actors"):
        fit(recipe, tmp_path, [], workers=2)


@pytest.mark.gpu
def test_it_learns_on_a_gpu(tiny_model, tmp_path):
    recipe = support.write_recipe(tmp_path, tiny_model, 4, "sft")
    overrides = ["cluster.device=cuda", "trainer.compile=false", "rl.max_steps=20"]
    result = fit(recipe, tmp_path, overrides, workers=1, use_gpu=True)
    assert result.metrics["memory/trainer_peak_gib"] > 0
    assert (
        result.metrics["train/loss_avg"]
        < support.history(tmp_path / "mine", "train/loss_avg")[0] / 2
    )
