"""Tiny random π0.5 checkpoints for LIBERO, in each layout. All layouts hold the same weights."""

import json
import re
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import (
    GemmaTokenizer,
    PI0ImageProcessor,
    PI05Config,
    PI05ForConditionalGeneration,
    PI05Processor,
)

LAYOUTS = ("lerobot", "openpi", "transformers")
SIDE, CHUNK, VOCABULARY = 28, 10, 256
STATISTICS = {
    "actions": {
        "mean": [0.05, 0.1, -0.1, 0.0, 0.0, 0.0, -0.05],
        "std": [0.3, 0.4, 0.45, 0.04, 0.06, 0.08, 1.0],
        "q01": [-0.7, -0.8, -0.9, -0.1, -0.15, -0.2, -1.0],
        "q99": [0.9, 0.8, 0.9, 0.15, 0.2, 0.3, 1.0],
    },
    "state": {
        "mean": [-0.05, 0.03, 0.75, 3.0, -0.2, -0.1, 0.03, -0.03],
        "std": [0.1, 0.15, 0.4, 0.35, 0.9, 0.3, 0.015, 0.015],
        "q01": [-0.4, -0.3, 0.0, 1.5, -2.7, -1.1, 0.0, -0.04],
        "q99": [0.2, 0.3, 1.3, 3.3, 2.4, 0.6, 0.04, 0.0],
    },
}
GEMMA = {
    "model_type": "gemma",
    "num_hidden_layers": 2,
    "intermediate_size": 32,
    "num_attention_heads": 8,  # lerobot takes no other number
    "num_key_value_heads": 1,
    "head_dim": 8,
    "vocab_size": VOCABULARY,
}
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 14,
    "image_size": SIDE,
    "vision_use_head": False,
}
SIZES = {
    "vlm_config": {
        "model_type": "paligemma",
        "text_config": GEMMA | {"hidden_size": 32},
        "vision_config": SIGLIP | {"model_type": "siglip_vision_model"},
        "projection_dim": 32,
    },
    "dit_config": GEMMA | {"hidden_size": 16},
}
_VARIANTS = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
_OPENPI_NAMES = {
    r"model\.vlm\.language_model\.embed_tokens": "paligemma_with_expert.paligemma.lm_head",
    r"model\.vlm": "paligemma_with_expert.paligemma.model",
    r"model\.dit": "paligemma_with_expert.gemma_expert.model",
    r"embed_action_time\.": "",
    r"vision_tower": "vision_tower.vision_model",
}


def write_pi05(folder, layout="openpi", full=False, device="cpu"):
    """`full` is the published shape, 7 GB in bfloat16, with the files that RLinf's has."""
    assert layout in LAYOUTS and (layout == "openpi" or not full)
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    if layout == "transformers":
        return _write_transformers(folder)
    tensors = openpi_tensors(full, device)
    if layout == "openpi":
        _write_json(folder / "physical-intelligence/libero/norm_stats.json", norm_stats=STATISTICS)
        tokenizer().save_pretrained(folder)
        if not full:
            sizes = {"action_dim": 32, "action_horizon": CHUNK}
            _write_json(folder / "config.json", **sizes, **_VARIANTS, **SIZES)
    else:
        tensors = {f"model.{k}".replace("vision_model.", ""): v for k, v in tensors.items()}
        head = "model.paligemma_with_expert.paligemma.lm_head.weight"
        tensors[head.replace("lm_head", "model.language_model.embed_tokens")] = tensors[
            head
        ].clone()
        _write_lerobot(folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def tokenizer():
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\n", "▁", *string.printable[:94]]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "s"), ("as", "k")]
    pieces += ["".join(pair) for pair in merges]
    return GemmaTokenizer({p: i for i, p in enumerate(pieces)}, merges, add_bos_token=True)


def openpi_tensors(full=False, device="cpu"):
    """As openpi's `save_model` leaves them: of the tied pair, only the head."""
    config, tensors = _config(full), {}
    for name, tensor in _random_weights(config, full, device).items():
        for old, new in _OPENPI_NAMES.items():
            name = re.sub(old, new, name)
        tensors[name] = tensor
    shape = (config.dit_config.vocab_size, config.dit_config.hidden_size)
    tensors["paligemma_with_expert.gemma_expert.lm_head.weight"] = tensor.new_zeros(shape)
    return tensors


def _config(full=False):
    config = PI05Config(**({} if full else json.loads(json.dumps(SIZES))), chunk_size=CHUNK)
    if not full:
        config.vlm_config.image_token_index = len(tokenizer())  # the next, which a processor adds
    return config


def _random_weights(config, full=False, device="cpu"):
    """The adaptive norms too, which start at zero and would make the time count for nothing."""
    with torch.device("meta"):
        shapes = PI05ForConditionalGeneration(config).state_dict()
    generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
    dtype, weights = torch.bfloat16 if full else torch.float32, {}
    for name, each in shapes.items():
        noise = torch.randn(each.shape, generator=generator, device=device, dtype=dtype)
        weights[name] = noise * (each[0].numel() ** -0.5 if each.dim() > 1 else 0.1)
        if "vision_tower" in name and re.search(r"norm\d?\.weight", name):
            weights[name] += 1
    return weights


def _write_transformers(folder):
    model = PI05ForConditionalGeneration(config := _config())
    model.load_state_dict(_random_weights(config))
    model.save_pretrained(folder)
    images = PI0ImageProcessor(
        size={"max_height": SIDE, "max_width": SIDE},
        pad_size={"height": SIDE, "width": SIDE},
        image_seq_length=(SIDE // 14) ** 2,
    )
    lists = {f"{a}_{b}": each for a, found in STATISTICS.items() for b, each in found.items()}
    PI05Processor(images, tokenizer(), chunk_size=CHUNK, **lists).save_pretrained(folder)
    return folder


def _write_lerobot(folder):
    cameras = ("image", "image2", "empty_camera_0")
    inputs = {
        f"observation.images.{c}": {"type": "VISUAL", "shape": [3, 256, 256]} for c in cameras
    }
    inputs["observation.state"] = {"type": "STATE", "shape": [8]}
    outputs = {"action": {"type": "ACTION", "shape": [7]}}
    modes = {"VISUAL": "IDENTITY", "STATE": "QUANTILES", "ACTION": "QUANTILES"}
    _write_json(
        folder / "config.json",
        type="pi05",
        input_features=inputs,
        output_features=outputs,
        normalization_mapping=modes,
        chunk_size=CHUNK,
        n_action_steps=5,
        empty_cameras=1,
        image_resolution=[SIDE, SIDE],
        **_VARIANTS,
        **SIZES,
    )
    tensors = {
        f"{key}.{name}": torch.tensor(values)
        for key, own in {"action": "actions", "observation.state": "state"}.items()
        for name, values in STATISTICS[own].items()
    }

    def step(name, **config):
        return {"registry_name": name, "config": config}

    def scaling(pipeline, index, name, features):
        save_file(tensors, folder / (file := f"{pipeline}_step_{index}_{name}.safetensors"))
        return step(name, eps=1e-8, features=features, norm_map=modes) | {"state_file": file}

    own = {"tokenizer_name": "tokenizer"}
    before = [
        step("rename_observations_processor", rename_map={}),
        step("to_batch_processor"),
        step("relative_actions_processor", enabled=False),
        scaling("policy_preprocessor", 3, "normalizer_processor", inputs | outputs),
        step("pi05_prepare_state_tokenizer_processor_step"),
        step("tokenizer_processor", max_length=200, **own) | {"artifacts": own},
        step("device_processor", device="cpu"),
    ]
    after = [scaling("policy_postprocessor", 0, "unnormalizer_processor", outputs), before[-1]]
    for name, steps in {"policy_preprocessor": before, "policy_postprocessor": after}.items():
        _write_json(folder / f"{name}.json", name=name, steps=steps)
    tokenizer().save_pretrained(folder / "tokenizer")


def _write_json(file, **values):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(values, indent=2))
