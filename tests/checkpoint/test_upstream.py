import json
import multiprocessing
import os
import pickle
import shutil
from dataclasses import replace

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from cosmos_ray.checkpoint import upstream, upstream_weights
from cosmos_ray.config.generator import GeneratorSettings
from cosmos_ray.errors import UserError
from cosmos_ray.storage import files_in, locate
from tests.s3_server import BUCKET
from tests.support import Transcriber
from tests.upstream import network, save_dcp, save_from_three_ranks, weights_of, write_run

pytestmark = pytest.mark.runs

QUERY = "language_model.model.layers.1.self_attn.q_proj_moe_gen"


@pytest.fixture
def nano(cosmos3):
    return cosmos3("nano")


def convert(source, base, target, weights=True, **keys):
    """Returns what it said."""
    model, progress = (
        GeneratorSettings(path=str(source), base=base and str(base), **keys),
        Transcriber(),
    )
    assert upstream.is_upstream(model.path)
    upstream.convert(model, target, progress, weights)
    return progress.text


def assert_loads_as(folder, weights):
    library, report = diffusers.Cosmos3OmniTransformer.from_pretrained(
        folder / "transformer", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(dict(library.state_dict()), weights, rtol=0, atol=0)


def write_export(folder, state, **config):
    names, files = sorted(state), {}
    folder.mkdir()
    for number in range(2):
        files |= dict.fromkeys(names[number::2], file := f"model-{number}.safetensors")
        save_file({name: state[name] for name in names[number::2]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps({"model": {"config": config}}))
    return folder


@pytest.mark.parametrize(
    ("variant", "inside", "ema"),
    [
        ("nano", "", True),
        ("nano", "checkpoints", False),
        ("edge", "checkpoints/iter_000000100", True),
        ("edge", "checkpoints/iter_000000100/model", False),
    ],
)
def test_a_run_gives_its_weights_or_their_average(cosmos3, tmp_path, variant, inside, ema):
    base = cosmos3(variant)
    state = network(base, plus=1) | network(base, "net_ema.", plus=2)
    run = write_run(tmp_path / "run", state | {"net.latent_pos_embed.seq": torch.ones(3)})
    said = convert(run / inside, base, tmp_path / "new", use_ema_weights=ema)
    assert_loads_as(tmp_path / "new", {n: t + (1 + ema) for n, t in weights_of(base).items()})
    left = said.partition("left behind: ")[2]
    assert left.startswith("optimizer, scheduler") and "latent_pos_embed.seq" in left
    assert ("net_ema.*" in left, "net.*" in left) == (not ema, ema)


def test_the_result_is_a_whole_checkpoint_in_several_files(nano, tmp_path, monkeypatch):
    monkeypatch.setattr(upstream_weights, "SHARD_VALUES", 100_000)
    save_dcp(network(nano, plus=1), tmp_path / "converted/model")
    said = convert(tmp_path / "converted", nano, new := tmp_path / "new")
    assert "left behind: nothing" in said
    assert len(list(new.glob("transformer/*.safetensors"))) > 3
    assert_loads_as(new, {name: tensor + 1 for name, tensor in weights_of(nano).items()})
    for name in files_in(nano):
        if not name.startswith(("transformer/", "model.safetensors.index")):
            assert (new / name).read_bytes() == (nano / name).read_bytes()
    reasoner = json.loads((new / "model.safetensors.index.json").read_text())["weight_map"]
    assert all(name in load_file(new / file) for name, file in reasoner.items())
    assert {"embed_tokens.weight", "pos_embed.weight"} <= reasoner.keys()
    assert not upstream.is_upstream(str(new)) and not upstream.is_upstream("nvidia/Cosmos3-Nano")


def test_without_weights_no_tensor_is_read(nano, tmp_path):
    source = save_dcp(network(nano), tmp_path / "model")
    (source / "__0_0.distcp").unlink()
    convert(source, nano, new := tmp_path / "new", weights=False)
    assert (new / "text_tokenizer/tokenizer.json").is_file() and not [*new.rglob("*.safetensors")]
    with pytest.raises(UserError, match=r"__0_0\.distcp"):
        convert(source, nano, new)


def test_the_shards_of_three_ranks_are_joined(nano, tmp_path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # this one may have a process group
        pool.apply(save_from_three_ranks, (nano, tmp_path / "model"))
    assert len(list(tmp_path.glob("model/*.distcp"))) == 3
    convert(tmp_path, nano, tmp_path / "new")
    assert_loads_as(tmp_path / "new", weights_of(nano))

    metadata = pickle.loads((tmp_path / "model/.metadata").read_bytes())
    metadata.state_dict_metadata[f"net.{QUERY}.weight"].chunks.pop()
    (tmp_path / "model/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(UserError, match="only some ranks' parts"):
        convert(tmp_path, nano, tmp_path / "new")


class Folder:
    """Unpickling it makes one."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_what_is_no_tensor_is_passed_over_and_never_run(nano, tmp_path):
    trace = Folder(tmp_path / "trace")
    source = save_dcp(network(nano) | {"net._extra_state": trace}, tmp_path / "model")
    metadata = pickle.loads((source / ".metadata").read_bytes())
    (source / ".metadata").write_bytes(pickle.dumps(replace(metadata, planner_data={"a": trace})))
    convert(source, nano, tmp_path / "new")
    assert_loads_as(tmp_path / "new", weights_of(nano))
    assert not (tmp_path / "trace").exists()
    for damaged in (b"", pickle.dumps(metadata)[:500], pickle.dumps(trace)):
        (source / ".metadata").write_bytes(damaged)
        with pytest.raises(UserError, match="not the metadata"):
            convert(source, nano, tmp_path / "new")


@pytest.mark.parametrize("kind", ["run", "export"])
def test_an_adapter_is_folded_in_with_the_alpha_of_the_config(nano, tmp_path, kind):
    generator, prefix = torch.Generator().manual_seed(0), "model." * (kind == "export") + "net."
    down, up = torch.randn(2, 64, generator=generator), torch.randn(128, 2, generator=generator)
    state = network(nano, prefix) | {f"{prefix}language_model.visual.pos_embed.weight": down + 1}
    state |= {f"{prefix}{QUERY}.lora_A.weight": down, f"{prefix}{QUERY}.lora_B.weight": up}
    if kind == "export":
        source = write_export(tmp_path / "export", state, lora_alpha=6)
    else:
        source = write_run(tmp_path / "run", state)
        with pytest.raises(UserError, match="no config says its alpha"):
            convert(source, nano, tmp_path / "new")
        text = "model:\n  _target_: !!python/name:some.Model ''\n  config:\n    lora_alpha: 6\n"
        (source / "config.yaml").write_text(text)
    assert "alpha 6" in convert(source, nano, tmp_path / "new")
    expected = weights_of(nano)
    expected["layers.1.self_attn.add_q_proj.weight"] += 3 * up @ down
    torch.testing.assert_close(weights_of(tmp_path / "new"), expected)


def test_layers_that_were_never_built_are_left_out_unless_they_start_afresh(nano, tmp_path):
    state = {k: t for k, t in network(nano).items() if "action" not in k and "sound" not in k}
    source = save_dcp(state, tmp_path / "model")
    assert "no action layers" in convert(source, nano, tmp_path / "vision")
    kept = {n: t for n, t in weights_of(nano).items() if not n.startswith(("action", "audio"))}
    assert_loads_as(tmp_path / "vision", kept)
    assert "no action layers" not in convert(source, nano, tmp_path / "policy", reinit="action_")
    assert "action_proj_in.fc.weight" in weights_of(tmp_path / "policy")
    with pytest.raises(UserError, match="lacks action_modality_embed"):
        convert(source, nano, tmp_path / "part", reinit="action_proj")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{QUERY}.weight", None, "lacks layers.1.self_attn.add_q_proj.weight"),
        ("llm2action.bias.weight", None, "lacks action_proj_out.bias.weight"),
        ("vae2llm.weight", torch.ones(64, 8), r"proj_in.weight has the shape \(64, 8\)"),
        (f"{QUERY}.lora_A.weight", torch.ones(2, 64), "lacks .*add_q_proj.lora_B"),
        (f"{QUERY.replace('1', '2')}.weight", torch.ones(1), "no place for layers.2"),
        ("language_model.model.norm_moe_gen.weight", None, "not a generator's"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_an_error(nano, tmp_path, name, tensor, message):
    state = network(nano, "model.net.") | {f"model.net.{name}": tensor}
    source = write_export(tmp_path / "export", {k: t for k, t in state.items() if t is not None})
    with pytest.raises(UserError, match=message):
        convert(source, nano, tmp_path / "new", weights=False)


def test_damaged_folders_are_named(nano, tmp_path):
    source = write_export(tmp_path / "export", network(nano, "model.net."))
    file = source / "model-1.safetensors"
    for size in (file.stat().st_size - 4, 20):
        os.truncate(file, size)
        with pytest.raises(UserError, match=r"cannot read .*model-1"):
            convert(source, nano, tmp_path / "new")
    (tmp_path / "latest_checkpoint.txt").write_text("iter_000000200")
    with pytest.raises(UserError, match="names 'iter_000000200'"):
        upstream.is_upstream(str(tmp_path))


def test_the_base_is_the_published_model_of_that_shape(nano, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="2 layers of width 64, like no published model"):
        convert(source := save_dcp(network(nano), tmp_path / "tiny"), None, tmp_path / "new")
    with pytest.raises(UserError, match=r"model\.base: there is no folder nowhere"):
        convert(source, "nowhere", tmp_path / "new")

    def read_card(base, key):
        raise LookupError(base.path)

    monkeypatch.setattr(upstream, "read_card", read_card)
    state = {f"layers.{n}.input_layernorm.weight": torch.ones(1) for n in range(28)}
    state["norm_moe_gen.weight"] = torch.ones(2048)
    source = save_dcp(
        {f"net.language_model.model.{k}": t for k, t in state.items()}, tmp_path / "e"
    )
    with pytest.raises(LookupError, match="nvidia/Cosmos3-Edge"):
        convert(source, None, tmp_path / "new")


def test_the_digest_follows_contents_and_choices_but_not_places(cosmos3, nano, tmp_path):
    def digest(source, base=nano, **keys):
        return upstream.digest(GeneratorSettings(path=str(source), base=str(base), **keys))

    first, second = (save_dcp(network(nano, plus=n), tmp_path / str(n)) for n in range(2))
    moved = shutil.copytree(first, tmp_path / "a"), shutil.copytree(nano, tmp_path / "b")
    others = [digest(second), digest(first, cosmos3("edge")), digest(first, use_ema_weights=False)]
    assert digest(*moved) == digest(first) and len({digest(first), *others}) == 4


@pytest.mark.slow
def test_sources_and_base_on_s3(s3, nano, tmp_path):
    (there := tmp_path / "there").mkdir()
    write_run(there / "run", network(nano))
    write_export(there / "export", network(nano, "model.net."))
    shutil.copytree(nano, there / "base")
    for name in files_in(there):
        (locate(BUCKET) / name).upload(there / name)
    for kind in ("run", "export"):
        convert(f"{BUCKET}/{kind}", f"{BUCKET}/base", tmp_path / kind)
        assert_loads_as(tmp_path / kind, weights_of(nano))
        models = (GeneratorSettings(path=f"{t}/{kind}", base=f"{t}/base") for t in (BUCKET, there))
        assert len(set(map(upstream.digest, models))) == 1
