"""Whole runs of a tiny generator, in this process."""

import json

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from cosmos_ray.checkpoint.tensors import TensorReader, load_tensors
from cosmos_ray.cli.main import main
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.roles import EMA, LIVE
from tests import cosmos3 as generation
from tests import support, world
from tests.support import Transcriber, history, train

pytestmark = pytest.mark.runs
AVERAGED = "rl.ema.enabled=true"


def saved_state(run, step):
    folder = run / f"checkpoints/iter_{step:06d}/trainer"
    entries = TensorReader(folder).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size) for name, entry in entries.items()}
    load_tensors(state, folder)
    return state


@pytest.mark.parametrize("algorithm", ["flow_sft", "flow_dpo", "nft", "flow_grpo"])
def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, cosmos3, algorithm):
    recipe = world.write_world_recipe(tmp_path, cosmos3("edge"), algorithm)
    overrides = [AVERAGED, "rl.max_steps=5", "rl.validation={enabled: true, shown: 1}"]
    overrides += ["rollout.num_steps=2", "rl.validation.every_steps=2"]
    if algorithm == "nft":
        overrides += ["rl.old={update_every: 2, decay: 0.5}", "rl.adapters.rank=2"]
    if algorithm == "flow_grpo":
        overrides += ["rl.epochs=2", "rl.kl_beta=0.1"]
    whole = train(recipe, *overrides, f"job.output_dir={tmp_path}/whole").output_dir
    assert not train(recipe, *overrides, progress=Transcriber(stop_after=3)).finished
    resumed = train(recipe, *overrides).output_dir
    assert support.recorded(resumed) == support.recorded(whole)
    ours, theirs = saved_state(resumed, 5), saved_state(whole, 5)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    sets = {name.partition(".")[0] for name in ours} - {"optimizer"}
    assert sets == {"model", "ema"} | ({"old"} if algorithm == "nft" else set())
    name = max(name for name in ours if name.startswith("ema.")).removeprefix("ema.")
    assert len({ours[f"{each}.{name}"].sum().item() for each in sets}) == len(sets)
    with pytest.raises(UserError, match=r"rl\.ema\.enabled was True"):
        train(recipe, *overrides[1:], "rl.max_steps=6")


def ours_and_stock(tmp_path, checkpoint, stock, *flags):
    sample = {"name": "s", "prompt": "blocks", "width": 64, "height": 32, "num_frames": 1}
    sample |= {
        "seed": 3,
        "num_steps": 3,
        "shift": 1,
        "guidance": 2,
        "negative_metadata_mode": "inverse",
    }
    file = generation.write_samples(tmp_path / "sample.json", sample)
    output = tmp_path / f"out{len(flags)}"
    generation.run("-i", file, "-o", output, "--checkpoint-path", checkpoint, "--debug", *flags)
    pipeline = diffusers.Cosmos3OmniPipeline.from_pretrained(stock)
    pipeline.set_progress_bar_config(disable=True)
    size = {"width": 64, "height": 32, "num_frames": 1, "num_inference_steps": 3}
    noise = torch.Generator().manual_seed(3)
    made = pipeline("blocks", **size, guidance_scale=2, generator=noise, output_type="latent").video
    return load_file(output / "s/latents.safetensors")["vision"], made[0]


def test_the_export_is_the_ema_and_gives_stock_diffusers_the_same_sample(tmp_path, cosmos3, capsys):
    recipe, progress = world.write_world_recipe(tmp_path, cosmos3("nano")), Transcriber()
    overrides = [AVERAGED, "rl.ema.rate=0.25", "rl.save_every=1", "rl.optimizer.lr=0.02"]
    run = train(recipe, *overrides, progress=progress).output_dir
    assert "(the EMA weights)" in progress.text
    first, second = (saved_state(run, step)["model.proj_in.weight"] for step in (1, 2))
    decay = 0.5 ** (1 + 0.7198)  # the root of g^3 + 7 g^2 - 4
    exported, start = world.exported_weights(run), load_file(cosmos3("nano") / world.WEIGHTS)
    expected = decay * first + (1 - decay) * second
    torch.testing.assert_close(exported["proj_in.weight"], expected, atol=1e-5, rtol=0)
    assert exported.keys() == start.keys()
    assert all(exported[name].equal(start[name]) for name in start if "to_q" in name)

    ours, stock = ours_and_stock(tmp_path, run, run / "export")
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)
    before, _ = ours_and_stock(tmp_path, cosmos3("nano"), cosmos3("nano"), "--seed", 3)
    assert (ours - before).abs().max() > 0.1

    assert main(["export", str(run), "-o", f"{tmp_path}/live", "--weights", "live"]) == 0
    assert "not an EMA" in "".join(capsys.readouterr())
    assert load_file(tmp_path / "live" / world.WEIGHTS)["proj_in.weight"].equal(second)
    assert json.loads((tmp_path / "live/cosmos_ray.json").read_text())["weights"] == "live"


def test_an_adapter_gives_the_same_sample_alone_and_merged(tmp_path, cosmos3):
    base, overrides = cosmos3("nano"), ["rl.adapters.rank=2", "rl.optimizer.lr=0.05"]
    run = train(world.write_world_recipe(tmp_path, base), *overrides).output_dir
    assert main(["export", str(run), "-o", f"{tmp_path}/adapter", "--adapter"]) == 0
    ours, stock = ours_and_stock(
        tmp_path, base, run / "export", "--adapter-path", tmp_path / "adapter"
    )
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)
    assert (ours - ours_and_stock(tmp_path, base, base)[0]).abs().max() > 0.01


def test_pitfall_23_the_engines_sample_from_the_lagged_weights(tmp_path, cosmos3):
    recipe = world.write_world_recipe(tmp_path, cosmos3("edge"), "nft")
    overrides = [AVERAGED, "rl.old={update_every: 2, decay: 0.25}"]
    rows, name = support.encoded(recipe, *overrides), "layers.1.self_attn.add_q_proj.weight"
    rows = rows.with_rows(rows.rows[:1])
    with support.started_team(recipe, *overrides) as (team, algorithm):
        trainer, engine = team.trainer().group.worker, team.flow_rollout().group.worker
        live, sampling = trainer._copies[LIVE][name], engine.library.get_parameter(name)
        lagged = live.detach().clone()
        for step in range(1, 5):
            batch, _ = algorithm.collect(team, rows, step)
            torch.testing.assert_close(sampling, lagged, rtol=0, atol=1e-7)
            assert sampling.equal(live) == (step == 1)
            algorithm.update(team, batch, step)
            team.publish(step)
            lagged = lagged if step % 2 else 0.25 * lagged + 0.75 * live.detach()
            algorithm.validate(team, rows, step)  # which takes the exported weights instead
            assert sampling.equal(trainer._copies[EMA][name])


SMALL = ["data.width=32", "data.height=32", "trainer.threads=1", "rl.validation.every_steps=0"]


def test_flow_matching_and_dpo_learn(tmp_path):
    (tmp_path / "train.json").write_text('{"seed": 0, "count": 96}')
    (tmp_path / "validation.json").write_text('{"seed": 1, "count": 32}')
    common = [*SMALL, f"data.path={tmp_path}", "rl.batch_per_replica=8", "rl.validation.shown=0"]
    sft = [f"job.output_dir={tmp_path}/.sft", "rl.max_steps=60", "rl.optimizer.schedule=constant"]
    sft += ["rl.optimizer.warmup_steps=0"]
    run = train("sft/world_quickstart", *common, *sft).output_dir
    before, after = history(run, "val/loss_avg")
    assert after < 0.5 * before
    dpo = [f"job.output_dir={tmp_path}/.dpo", f"model.path={run}", "rl.max_steps=20"]
    accuracies = history(
        train("dpo/world_quickstart", *common, *dpo).output_dir, "val/dpo_accuracy"
    )
    assert accuracies[0] == 0.5 and accuracies[-1] > 0.75


@pytest.mark.parametrize("recipe", ["nft/quickstart", "flow_grpo/quickstart"])
def test_a_reward_is_learned(tmp_path, recipe):
    (tmp_path / "red.py").write_text("def red(video):\n    return video[..., 0].mean() / 255\n")
    overrides = [f"model.path={support.ROOT}/recipes/models/shapes", "model.from_scratch=true"]
    overrides += [f"rl.reward={tmp_path}/red.py:red", "rl.max_steps=20", "rollout.num_steps=2"]
    overrides += ["rl.batch_per_replica=16", "rl.optimizer.lr=0.002", "rl.validation.max_samples=8"]
    overrides += ["rl.optimizer.schedule=constant", "rl.group_size=8"]
    overrides += ["rl.mini_batch_per_replica=0"] * ("grpo" in recipe)
    run = train(recipe, *SMALL, *overrides, f"job.output_dir={tmp_path}/run").output_dir
    before, after = history(run, "val/reward_mean")
    assert after > before + 0.1
