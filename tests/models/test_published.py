"""NVIDIA's driving checkpoints have Nano's tensors and more, and must not pass for Nano."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from cosmos_ray.cli.main import main
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.card import read_card
from tests import world
from tests.support import ROOT

RIG = {"num_embeddings": 2, "camera_ids": {"camera_front_wide_120fov": 0}, "lidar_id": 1}
MULTIVIEW = {"backbone_type": "cosmos3_multiview"}
STREAMING = {"rig_view_embedding": RIG, "chunk": {"frames_per_chunk": 3}}
LAYOUTS = {
    "Transfer-Auto": (
        "Cosmos3MultiviewPipeline",
        MULTIVIEW
        | {"multiview": {"rig_view_embedding": RIG, "cross_view_past_window_seconds": 0.4}},
    ),
    "Sim-Auto": (
        "Cosmos3NanoSimAutoPipeline",
        MULTIVIEW | {"cosmos3_nano_sim_auto": STREAMING, "video_temporal_causal": True},
    ),
}


def amend(file, keys):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | keys))


@pytest.fixture
def small(tmp_path):
    return shutil.copytree(ROOT / "recipes/models/shapes", tmp_path / "model")


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ("model_index.json", {"_class_name": LAYOUTS["Sim-Auto"][0]}, "Sim-Auto.*rolling cache"),
        ("transformer/config.json", LAYOUTS["Sim-Auto"][1], "Sim-Auto.*rolling cache"),
        ("transformer/config.json", LAYOUTS["Transfer-Auto"][1], "Transfer-Auto.*LiDAR. Use"),
        ("config.json", {"model": {"config": {"joint_attn_implementation": "multiview"}}}, "rig_"),
        ("transformer/config.json", {"video_temporal_causal": True}, "video_temporal_causal"),
    ],
)
def test_any_one_mark_is_enough(small, file, keys, message):
    plain = {"video_temporal_causal": False, "backbone_type": "cosmos3_edge_nemotron_dense"}
    amend(small / "transformer/config.json", plain | {"joint_attn_implementation": "two_way"})
    assert read_card(ModelSource(path=str(small))).transformer
    amend(small / file, keys)
    with pytest.raises(UserError, match=message):
        read_card(ModelSource(path=str(small)))


@pytest.mark.parametrize("name", ["nvidia/Cosmos3-Nano-Sim-Auto", "cosmos3-nano-transfer-auto"])
def test_a_dry_run_does_not_take_the_name_for_nano(name, tmp_path, capsys):
    (file := tmp_path / "sample.json").write_text('{"prompt": "a road"}')
    words = ["-i", str(file), "-o", f"{tmp_path}/out", "--checkpoint-path", name, "--dry-run"]
    assert main(["generate", *words]) == 2 and "rig_view_embed" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_command_refuses_a_whole_checkpoint(name, cosmos3, tmp_path, capsys):
    folder, (pipeline, keys) = shutil.copytree(cosmos3("nano"), tmp_path / "model"), LAYOUTS[name]
    amend(folder / "model_index.json", {"_class_name": pipeline})
    amend(folder / "transformer/config.json", keys)
    tensors = load_file(folder / world.WEIGHTS)
    rig = torch.ones(2, tensors["proj_in.weight"].shape[0])
    save_file(tensors | {"rig_view_embed.weight": rig}, folder / world.WEIGHTS)
    # As Cosmos-Framework exports it, before the conversion to Diffusers' layout.
    (theirs := tmp_path / "theirs").mkdir()
    trained = {"joint_attn_implementation": "multiview", "video_temporal_causal": "Sim" in name}
    amend(theirs / "config.json", {"model": {"config": trained}})
    (sample := tmp_path / "sample.json").write_text('{"prompt": "a road"}')
    recipe = world.write_world_recipe(tmp_path, folder, rows=1)
    for words in (
        ["generate", "-i", str(sample), "-o", f"{tmp_path}/out", "--checkpoint-path", str(folder)],
        ["serve", "--checkpoint-path", str(folder)],
        ["train", recipe],
        ["train", recipe, f"model.path={theirs}"],
    ):
        assert main(words) == 2
        assert f"as Cosmos3-Nano-{name} is" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
