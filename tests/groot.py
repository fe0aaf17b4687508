"""A tiny random GR00T-N1.7 for LIBERO in NVIDIA's layout, made with the real classes."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

needs_lerobot = pytest.mark.skipif(
    sys.version_info < (3, 12) or not importlib.util.find_spec("lerobot"),
    reason="needs lerobot, and so Python 3.12",
)

POSE = ["x", "y", "z", "roll", "pitch", "yaw"]
# q01 and q99 of each channel. The gripper's state has two, one for each finger.
STATE = [(-0.4, 0.2), (-0.3, 0.3), (0.4, 1.2), (2, 3.2), (-3, 3), (-1, 0.6), (0, 0.04), (-0.04, 0)]
ACTION = [(-0.6, 0.8), (-0.8, 0.8), (-0.7, 0.9), (-0.1, 0.14), (-0.15, 0.15), (-0.3, 0.3), (0, 1)]
DROID = "oxe_droid_relative_eef_relative_joint"

_ATTENTION = {"positional_embeddings": None, "num_attention_heads": 2, "dropout": 0.2}
CONFIG = {
    "model_type": "Gr00tN1d7",
    "architectures": ["Gr00tN1d7"],
    "dtype": "bfloat16",
    "select_layer": 2,
    "backbone_embedding_dim": 64,
    "hidden_size": 24,
    "input_embedding_dim": 32,
    "max_state_dim": 12,
    "max_action_dim": 12,
    "action_horizon": 40,
    "max_seq_len": 48,
    "max_num_embodiments": 11,
    "num_inference_timesteps": 4,
    "vl_self_attention_cfg": _ATTENTION | {"num_layers": 1, "attention_head_dim": 32},
    "diffusion_model_cfg": _ATTENTION
    | {"num_layers": 4, "attention_head_dim": 16, "output_dim": 24}
    | {"interleave_self_attention": True},
}


def write_groot(folder, base=False):
    """A `base` model has statistics only of pre-training, with relative actions."""
    import torch
    import transformers as hf
    from safetensors.torch import save_file

    from cosmos_ray.models.policies.groot.policy import import_lerobot
    from tests import vision

    lerobot = import_lerobot("groot_n1_7")

    folder = write_small_files(folder, base)
    backbone = hf.Qwen3VLConfig(**vision._config("qwen3_vl"), tie_word_embeddings=True)
    backbone.text_config.num_hidden_layers = 3  # one more than GR00T keeps
    processor = vision._processor("qwen3_vl")
    processor.tokenizer.chat_template = processor.chat_template
    for part in (backbone, processor.tokenizer, processor.image_processor):
        part.save_pretrained(folder / "backbone")
    config = lerobot.GR00TN17Config(**json.loads((folder / "config.json").read_text()))
    shapes = lerobot.GR00TN17(config, load_backbone_weights=False).state_dict()
    # The library's own start is so small that actions would hardly depend on what is seen.
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, tensor in shapes.items():
        gain = tensor.ndim == 1 and name.endswith("weight")
        tensors[name] = (gain + 0.15 * torch.randn(tensor.shape, generator=generator)).bfloat16()
    embedding = tensors["backbone.model.model.language_model.embed_tokens.weight"]
    tensors["backbone.model.lm_head.weight"] = embedding.clone()
    files = {n: f"model-0000{1 + n.startswith('action')}-of-00002.safetensors" for n in tensors}
    for file in set(files.values()):
        shard = {name: tensors[name] for name in files if files[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_small_files(folder, base=False):
    """All that `files.py` reads. Needs no lerobot."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    robots = {DROID: "RELATIVE"} | ({} if base else {"libero_sim": "ABSOLUTE"})
    settings = {
        "modality_configs": {tag: _modalities(kind) for tag, kind in robots.items()},
        "image_crop_size": [21, 21],
        "image_target_size": [24, 24],
        "shortest_image_edge": 24,
        "crop_fraction": 0.8,
        "use_albumentations": True,
        "letter_box_transform": False,
        "formalize_language": True,
        "max_action_horizon": 40,
        "use_percentiles": True,
        "clip_outliers": True,
        "use_relative_action": True,
    }
    statistics = {"state": _groups(STATE), "action": _groups(ACTION), "relative_action": {}}
    documents = {
        "config": CONFIG | {"model_name": str(folder / "backbone")},
        "processor_config": {"processor_class": "Gr00tN1d7Processor", "processor_kwargs": settings},
        "statistics": dict.fromkeys(robots, statistics),
        "embodiment_id": {DROID: 7, "libero_sim": 2, "new_embodiment": 10},
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document, indent=2))
    return folder


def _modalities(kind):
    groups = {"delta_indices": [0], "modality_keys": [*POSE, "gripper"]}
    action = {"rep": kind, "type": "NON_EEF", "format": "DEFAULT", "state_key": None}
    return {
        "video": {"delta_indices": [0], "modality_keys": ["image", "wrist_image"]},
        "state": groups,
        "action": groups | {"delta_indices": [*range(16)], "action_configs": [action] * 7},
        "language": {"delta_indices": [0], "modality_keys": ["annotation.human.task"]},
    }


def _groups(quantiles):
    def lists(pairs):
        low, high = zip(*pairs, strict=True)
        outer = {"min": [each - 1 for each in low], "max": [each + 3 for each in high]}
        return outer | {"q01": low, "q99": high, "mean": [0.1] * len(low), "std": [2] * len(low)}

    # Not in the model's order, which only the processor's config tells.
    return {"gripper": lists(quantiles[6:])} | {
        name: lists([pair]) for name, pair in zip(POSE, quantiles, strict=False)
    }
