import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cosmos_ray.algorithms.policy_loss import LogprobProbe
from cosmos_ray.checkpoint.store import CheckpointStore, Manifest, find_checkpoint
from cosmos_ray.checkpoint.tensors import TensorReader
from cosmos_ray.cli.main import main
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.errors import UserError
from tests import support


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    return support.train(
        support.write_recipe(tmp_path_factory.mktemp("run"), tiny_model)
    ).output_dir


def test_pitfall_22_the_export_is_tied_and_scores_as_the_restored_trainer(run, tiny_model):
    trainer, batch = support.local_trainer(tiny_model), support.random_batch([[9]])
    probe = LogprobProbe("own", Sampling())
    untrained = trainer.infer(batch, probe)[1][0]["own"]
    trainer.restore(find_checkpoint(run).folder / "trainer")
    model = AutoModelForCausalLM.from_pretrained(run / "export")
    exported = support.stock_logprobs(model, batch.fetch(batch.rows)[0]).detach()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    np.testing.assert_allclose(exported, trainer.infer(batch, probe)[1][0]["own"], atol=1e-5)
    assert not np.allclose(exported, untrained, atol=1e-2)
    assert AutoTokenizer.from_pretrained(run / "export").chat_template
    assert model.generation_config.eos_token_id == [support.EOS, support.END]


def test_the_command_writes_several_files_in_another_precision(tiny_model, tmp_path, capsys):
    base = shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("model.*"))
    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(base, max_shard_size=50_000)
    run = support.train(support.write_recipe(tmp_path, base), "rl.max_steps=1").output_dir
    shutil.rmtree(base)  # a checkpoint that trained everything needs nothing else
    command = ["export", str(run), "-o", str(tmp_path / "new" / "model"), "--dtype", "bfloat16"]
    assert main(command) == 0
    assert len(list(tmp_path.glob("new/model/*.safetensors"))) > 2
    whole = AutoModelForCausalLM.from_pretrained(run / "export").to(torch.bfloat16)
    split = AutoModelForCausalLM.from_pretrained(tmp_path / "new" / "model")
    torch.testing.assert_close(split.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert main(command) == 2 and "not empty" in capsys.readouterr().err
    assert main([*command, "--best"]) == 2 and "no validated checkpoint" in capsys.readouterr().err


def test_metadata_that_would_run_code_is_refused(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Planted()))
    with pytest.raises(UserError, match="mkdir"):
        TensorReader(tmp_path).read_metadata()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("keep_last", "keep_best", "kept"),
    [(2, True, [2, 4, 5]), (1, False, [5]), (0, False, [1, 2, 3, 4, 5])],
)
def test_retention(tmp_path, keep_last, keep_best, kept):
    store = CheckpointStore(tmp_path)
    for step, score in enumerate([0.1, 0.9, 0.9, None, 0.5], 1):
        store.commit(store.begin(step), Manifest(step, 0, {}, "float32", score), {})
        store.prune(keep_last, keep_best)
    assert [found.manifest.step for found in store.complete()] == kept
    best = "iter_000002" if 2 in kept else "iter_000005"
    assert (store.root / "best_checkpoint.txt").read_text().strip() == best
    assert find_checkpoint(tmp_path, best=True).folder.name == best


def test_an_export_fills_a_linked_folder_with_files_that_others_can_read(run, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    assert main(["export", str(run), "-o", str(tmp_path / "link")]) == 0
    modes = {path.name: path.stat().st_mode for path in (tmp_path / "disk").iterdir()}
    assert modes["model.safetensors"] == modes["config.json"] and ".draft" not in modes


def test_files_that_only_another_node_sees_are_not_committed(tmp_path):
    store = CheckpointStore(tmp_path)
    folder = store.begin(1)
    with pytest.raises(UserError, match="share the run's folder"):
        store.commit(folder, Manifest(1, 0, {}, "float32"), {"__1_0.distcp": "0"})
    assert store.latest() is None


def test_an_export_leaves_a_private_folder_private(run, tmp_path):
    (tmp_path / "private").mkdir(mode=0o700)
    assert main(["export", str(run), "-o", str(tmp_path / "private")]) == 0
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o700
