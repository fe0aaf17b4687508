"""Cosmos-Framework's experiments: the recipe for each, and what its Python sets."""

from typing import Any, NamedTuple


class Experiment(NamedTuple):
    recipe: str
    theirs: dict[str, Any]  # in the TOML's keys, for what a file leaves out
    ours: dict[str, Any]  # in a recipe's keys, for what a file cannot say
    notes: tuple[str, ...] = ()  # on what no key can make the same


SHARD, REPLICATE, CONTEXT, GUIDANCE = DEGREES = [
    f"model.parallelism.{kind}_degree"
    for kind in (
        "data_parallel_shard",
        "data_parallel_replicate",
        "context_parallel_shard",
        "cfg_parallel_shard",
    )
]


def _cycle(steps: int, warmup: int, start: float, peak: float, floor: float) -> dict[str, Any]:
    keys = ("cycle_lengths", "warm_up_steps", "f_start", "f_max", "f_min")
    values = (steps, warmup, start, peak, floor)
    return {f"scheduler.{key}": [value] for key, value in zip(keys, values, strict=True)}


_ALL: dict[str, Any] = {
    SHARD: 8,
    REPLICATE: 1,
    CONTEXT: 1,
    GUIDANCE: 1,
    "job.project": "cosmos3",
    "job.group": "sft",
    "model.precision": "bfloat16",
    "model.activation_checkpointing.mode": "full",
    "optimizer.lr_multipliers": {},
    "checkpoint.save_iter": 100,
}
_TRAINED = ["moe_gen", "time_embedder", "vae2llm", "llm2vae"]
_VISION = _ALL | _cycle(1000, 50, 0, 1, 0)
_VISION |= {
    "job.task": "vfm",
    "model.max_num_tokens_after_packing": 45056,
    "model.ema.enabled": True,
    "model.lora_rank": 16,
    "model.lora_alpha": 32,
    "model.lora_target_modules": ",".join(f"{x}_proj_moe_gen" for x in "qkvo"),
    "optimizer.lr": 5e-4,
    "optimizer.betas": [0.9, 0.95],
    "optimizer.eps": 1e-6,
    "optimizer.weight_decay": 0,
    "optimizer.keys_to_select": _TRAINED,
    "trainer.grad_accum_iter": 2,
    "trainer.max_iter": 500,
    "trainer.callbacks.grad_clip.clip_norm": 0.1,
    "checkpoint.keys_to_skip_loading": ["net_ema."],
    "dataloader_train.max_sequence_length": 45056,
}
_SUPER = _VISION | {SHARD: 4, CONTEXT: 2, "model.lora_enabled": True, "model.ema.enabled": False}
_SUPER |= {"model.compile.enabled": False, "optimizer.keys_to_select": ["lora_"]}

_ACTION_LAYERS = ["action2llm", "llm2action", "action_modality_embed"]
_POLICY = _VISION | {
    "job.group": "action_sft",
    "optimizer.betas": [0.9, 0.99],
    "optimizer.eps": 1e-8,
    "optimizer.weight_decay": 0.05,
    "optimizer.keys_to_select": _TRAINED + _ACTION_LAYERS,
    "optimizer.lr_multipliers": dict.fromkeys(_ACTION_LAYERS, 5.0),
    "trainer.grad_accum_iter": 1,
    "trainer.max_iter": 100,
    "trainer.callbacks.grad_clip.clip_norm": 1.0,
    "checkpoint.keys_to_skip_loading": ["net_ema.", *_ACTION_LAYERS],
    "dataloader_train.max_sequence_length": None,
    "dataloader_train.max_samples_per_batch": 128,
}
_LIBERO = _POLICY | _cycle(100, 0, 1e-6, 1, 0)
_LIBERO |= {"optimizer.lr": 5e-5, "model.max_num_tokens_after_packing": 74000}
_DROID = _POLICY | _cycle(100, 0, 0, 0.4, 0)
_DROID |= {"optimizer.lr": 2e-4, "model.max_num_tokens_after_packing": -1}

_REASONER = _ALL | _cycle(50, 5, 0.01, 1, 0.1)
_REASONER |= {
    "job.task": "vlm",
    "job.project": "cosmos3_reasoner",
    "optimizer.lr": 1e-6,
    "optimizer.betas": [0.9, 0.999],
    "optimizer.weight_decay": 0.05,
    "trainer.grad_accum_iter": 8,
    "trainer.max_iter": 50,
    "dataloader_train.max_samples_per_batch": 1,
    "dataloader_train.max_sequence_length": 16000,
}

_CLIPS = {
    "data.path": "${oc.env:DATASET_PATH}/train/video_dataset_file.jsonl",
    "data.resolution": "256",
    "data.max_duration_s": 61,
    "data.min_window_frames": 61,
    "data.system_prompt": "",
    "rl.optimizer.schedule": "cosine",
    "rl.validation": {},
}
_ON_CAPTIONS = (
    "data.system_prompt: none, as there. generate sends one if the checkpoint asks for it, unless "
    'a sample has system_prompt ""',
    "rl.caption_dropout: a dropped caption keeps its size and duration here; there no text is left",
)
# A policy's prompt has these very words there.
_LIBERO_VIEW = {
    "data.robot.view_description": "The left half shows the third-person view; the right half "
    "shows the wrist-mounted camera."
}
_PHYSICS = "${oc.env:VIDEOPHYSICS_ROOT,examples/data/videophysics}/videophy2"
_QWEN_TOWER = [f"visual.{part}" for part in ("patch_embed", "pos_embed", "blocks")]


def _episodes(root: str) -> dict[str, Any]:
    return {"data.path": root, "rl.optimizer.schedule": "linear", "rl.validation": {}}


def _videophy2(model: str, frozen: list[str]) -> Experiment:
    ours = {
        "data.path": f"{_PHYSICS}_train",
        "rl.validation.data.path": f"{_PHYSICS}_val",
        "rl.validation.every_steps": 10,
        "rl.optimizer.schedule": "cosine",
        "rl.optimizer.freeze_keys": frozen,
    }
    return Experiment("sft/videophy2", _REASONER | {"model.backbone.model_name": model}, ours)


EXPERIMENTS = {
    "vision_sft_edge": Experiment("sft/world_edge", _VISION, _CLIPS, _ON_CAPTIONS),
    "vision_sft_nano": Experiment("sft/world_nano", _VISION, _CLIPS, _ON_CAPTIONS),
    "vision_sft_nano_mapstyle_dataloader": Experiment(
        "sft/world_nano", _VISION, _CLIPS, _ON_CAPTIONS
    ),
    "vision_sft_super": Experiment("sft/world_super_lora", _SUPER, _CLIPS, _ON_CAPTIONS),
    "action_policy_libero_nano": Experiment(
        "sft/policy_libero", _LIBERO, _episodes("${oc.env:LIBERO_ROOT}") | _LIBERO_VIEW
    ),
    "action_policy_droid_nano": Experiment(
        "sft/policy_droid", _DROID, _episodes("${oc.env:DROID_ROOT}")
    ),
    "videophy2_sft_edge": _videophy2("nvidia/Cosmos3-Edge", ["model.visual."]),
    "videophy2_sft_nano": _videophy2("Qwen/Qwen3-VL-8B-Instruct", _QWEN_TOWER),
    "videophy2_sft_super": _videophy2("Qwen/Qwen3-VL-32B-Instruct", _QWEN_TOWER),
}
