"""Cosmos-Framework's names for the generator's parameters, and Diffusers' for the same."""

import re
from collections.abc import Collection, Iterable

_PARTS = {
    **{f"{x}_proj": f"to_{x}" for x in "qkv"},
    **{f"{x}_proj_moe_gen": f"add_{x}_proj" for x in "qkv"},
    **{f"{x}_norm": f"norm_{x}" for x in "qk"},
    **{f"{x}_norm_moe_gen": f"norm_added_{x}" for x in "qk"},
    "o_proj": "to_out",
    "o_proj_moe_gen": "to_add_out",
    "vae2llm": "proj_in",
    "llm2vae": "proj_out",
    "action2llm": "action_proj_in",
    "llm2action": "action_proj_out",
    "sound2llm": "audio_proj_in",
    "llm2sound": "audio_proj_out",
    "sound_modality_embed": "audio_modality_embed",
}
_WRAPPERS = re.compile(r"^language_model\.(model\.)?|_orig_mod\.|_checkpoint_wrapped_module\.")
_MAX_LAYERS = 64  # Super's


def diffusers_name(name: str) -> str:
    """For a name below `net.`."""
    name = _WRAPPERS.sub("", name)
    name = name.replace("embedder.mlp.0.", "embedder.linear_1.")
    name = name.replace("embedder.mlp.2.", "embedder.linear_2.")
    return ".".join(_PARTS.get(part, part) for part in name.split("."))


def _tower(suffix: str) -> list[str]:
    inside = [f"self_attn.{x}_proj{suffix}" for x in "qkvo"]
    inside += [f"self_attn.{x}_norm{suffix}" for x in "qk"]
    inside += [f"mlp{suffix}.{x}_proj" for x in ("gate", "up", "down")]
    inside += [f"{x}_layernorm{suffix}" for x in ("input", "post_attention")]
    inside += [] if suffix else ["self_attn.k_norm_und_for_gen"]
    modules = [f"layers.{depth}.{name}" for depth in range(_MAX_LAYERS) for name in inside]
    return [f"language_model.model.{name}.weight" for name in (*modules, f"norm{suffix}")]


_LINEAR = ("vae2llm", "llm2vae", "time_embedder.mlp.0", "time_embedder.mlp.2")
_LINEAR += ("sound2llm", "llm2sound")  # type: ignore[assignment]

# Every parameter that some published model has.
TEXT_TOWER = [
    *_tower(""),
    *(f"language_model.{x}.weight" for x in ("model.embed_tokens", "lm_head")),
]
GENERATOR = [
    *_tower("_moe_gen"),
    *(f"{layer}.{kind}" for layer in _LINEAR for kind in ("weight", "bias")),
    *(f"{x}.{kind}.weight" for x in ("action2llm", "llm2action") for kind in ("fc", "bias")),
    *("action_modality_embed", "sound_modality_embed"),
]


def containing(patterns: Collection[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(pattern in name for pattern in patterns)]


def patterns_for(chosen: Iterable[str], among: Iterable[str], hints: Iterable[str]) -> list[str]:
    """Few patterns that select, by Diffusers' names, just the `chosen` of these parameters.

    `hints` are tried first. The others are as short as can be, and so fit any depth of model.
    """
    left = [f"^{diffusers_name(name)}" for name in chosen]
    others = "\n".join({f"^{diffusers_name(name)}" for name in among} - set(left))
    hints, found = list(hints), []
    while left:
        parts = left[0].split(".")
        runs = [
            ".".join(parts[start : start + count])
            for count in range(1, len(parts) + 1)
            for start in range(len(parts) - count + 1)
        ]
        # A layer's number needs its dots, and `weight` would say nothing to a reader.
        runs = [run + "." * run[-1].isdigit() for run in runs if not run.isdigit()]
        runs = [run for run in runs if run not in ("^layers", "self_attn", "weight", "bias")]
        tried = [*hints, *(form for run in runs for form in (run.lstrip("^"), run))]
        found.append(next(each for each in tried if each in left[0] and each not in others))
        left = [name for name in left if found[-1] not in name]
    return found
