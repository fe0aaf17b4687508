import ctypes
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from cosmos_ray.algorithms.policy_loss import LogprobProbe
from cosmos_ray.checkpoint import trained
from cosmos_ray.checkpoint.export import export
from cosmos_ray.checkpoint.store import CheckpointStore, Manifest, find_checkpoint
from cosmos_ray.checkpoint.tensors import TensorReader
from cosmos_ray.checkpoint.weight_file import write_weights
from cosmos_ray.cli.main import main
from cosmos_ray.config.sampling import Sampling
from cosmos_ray.errors import UserError
from tests import policies, support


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


def test_a_streamed_file_is_read_back_by_the_stock_library_with_every_value_aligned(tmp_path):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "odd": torch.randn(3).bfloat16(),
        "scalar": torch.tensor(2.5),
        'a "quoted" näme': torch.arange(5),
        "transposed": torch.randn(4, 6).half().T,
        "strided": torch.randn(8)[::2],
        "empty": torch.zeros(0, 3),
    }
    size = write_weights(path := tmp_path / "weights", tensors, iter(tensors.items()))
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    start = 8 + int.from_bytes((data := path.read_bytes())[:8], "little")
    header = json.loads(data[8:start])
    assert size == len(data) - start
    assert not any((start + header[k]["data_offsets"][0]) % t.itemsize for k, t in tensors.items())


def test_the_metadata_is_read_once_however_many_buckets_follow(run, tmp_path):
    folder = shutil.copytree(find_checkpoint(run).folder / "trainer", tmp_path / "trainer")
    reader, norm = TensorReader(folder), torch.zeros(64)
    reader.read_metadata()
    (folder / ".metadata").unlink()
    reader.load({"model.model.norm.weight": norm})
    assert norm.equal(load_file(run / "export/model.safetensors")["model.norm.weight"])


def memory_taken_by(work):
    """How far this process's resident memory rises, mapped files included."""

    def status(name):
        return 1024 * int(Path("/proc/self/status").read_text().split(name)[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)  # or else what training has freed would hide the rise
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS:")
    work()
    return status("VmHWM:") - before


@pytest.mark.runs
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["whole", "merged", "policy"])
def test_a_model_in_one_file_is_exported_in_a_fraction_of_its_size(kind, tmp_path, monkeypatch):
    brief = ["rl.max_steps=1", "rl.validation.enabled=false"]
    if kind == "policy":
        (tmp_path / "config.json").write_text('{"width": 384, "layers": 48, "image_size": 16}')
        run = policies.clone(tmp_path, *brief, f"model.path={tmp_path}", "rl.batch_per_replica=2")
    else:
        shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16}
        model = support.write_model(tmp_path / "model", **shape)
        brief += ["rl.adapters.rank=4"] * (kind == "merged")
        run = support.train(support.write_recipe(tmp_path, model, 4, "sft"), *brief).output_dir
    monkeypatch.setattr(trained, "BUCKET_BYTES", 2**21)
    taken = memory_taken_by(lambda: export(find_checkpoint(run), tmp_path / "streamed"))
    (in_one_bucket,) = (run / "export").glob("*.safetensors")
    assert taken < in_one_bucket.stat().st_size / 2
    assert (tmp_path / "streamed" / in_one_bucket.name).read_bytes() == in_one_bucket.read_bytes()
