"""π0.5: PaliGemma reads the pictures and the prompt once, and an expert denoises the actions."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PI05Config, PI05ForConditionalGeneration

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.base import FlowPolicy, Inputs
from cosmos_ray.models.policies.pi05 import files
from cosmos_ray.models.policies.pi05.arguments import arguments_of
from cosmos_ray.models.policies.pi05.pictures import fitted
from cosmos_ray.models.policies.pi05.prefix import Prefix, PrefixLayer, Seen
from cosmos_ray.models.policies.pi05.prompts import Prompts
from cosmos_ray.protocols.policy import Observation

MAX_CAMERAS = 3
_TOKEN_BLOCK = 16  # few lengths make for few CUDA graphs
_SIZES = ("vlm_config", "dit_config", "max_action_dim", "min_period", "max_period")
_RENAMED = {  # in this order
    r"^model\.(?!vlm\.|dit\.)": "",
    r"^paligemma_with_expert\.paligemma\.model\.": "model.vlm.",
    r"^paligemma_with_expert\.paligemma\.lm_head\.": "model.vlm.language_model.embed_tokens.",
    r"^paligemma_with_expert\.gemma_expert\.model\.": "model.dit.",
    r"^(action_in_proj|time_mlp_in|time_mlp_out)\.": r"embed_action_time.\1.",
    r"\.vision_tower\.vision_model\.": ".vision_tower.",
    r"\.language_model\.model\.": ".language_model.",
}


class Pi05(FlowPolicy):
    library: Any
    learns_padding = True
    graphable = True
    spare_keys = (
        *("gemma_expert.lm_head.", "gemma_expert.model.embed_tokens.", "dit.embed_tokens."),
        "^noise_head.",  # RLinf's, for exploring
    )

    def __init__(self, folder: Path, rules: Conventions) -> None:
        super().__init__(folder, rules)
        self._layout, self.library = files.layout_of(folder), _built(folder, rules)
        config = self.library.config
        if not 1 <= len(rules.camera_keys) <= MAX_CAMERAS:
            raise UserError(f"camera_keys: pi05 reads 1 to {MAX_CAMERAS} cameras.")
        if rules.raw_action_dim > config.max_action_dim:
            raise UserError(f"raw_action_dim: this model gives {config.max_action_dim} at most.")
        text = config.vlm_config.text_config
        self.shape = (rules.action_chunk_size, config.max_action_dim)
        self.feature_size, self._side = text.hidden_size, config.vlm_config.vision_config.image_size
        self._prompts = Prompts(folder, arguments_of(rules.family_args), text.vocab_size)
        for layer in self.library.model.vlm.language_model.layers:
            layer.__class__ = PrefixLayer

    def read(self, observation: Observation) -> Inputs:
        if len(observation.images) != len(cameras := self.rules.camera_keys):
            raise UserError(f"pi05 takes each camera as its own picture: {', '.join(cameras)}.")
        tokens = self._prompts.tokens(observation.prompt, observation.state)
        padded = np.pad(np.array(tokens, np.int32), (0, -len(tokens) % _TOKEN_BLOCK))
        return {
            "pictures": np.stack([fitted(i, self._side, self._layout) for i in observation.images]),
            "tokens": padded,
            "mask": np.arange(len(padded)) < len(tokens),
        }

    def condition(self, inputs: dict[str, Tensor]) -> Prefix:
        """Absent cameras are left out. Masked, they would get no positions and no attention."""
        vlm, pictures, chunk = self.library.model.vlm, inputs["pictures"], self.shape[0]
        text = vlm.language_model
        pixels = (pictures.flatten(0, 1).permute(0, 3, 1, 2) / 127.5 - 1).to(self.dtype)
        patches = vlm.get_image_features(pixels).pooler_output
        patches = patches.reshape(len(pictures), -1, self.feature_size)
        hidden = torch.cat([patches, text.embed_tokens(inputs["tokens"])], 1)
        present = F.pad(inputs["mask"], (patches.shape[1], 0), value=True)
        mask = hidden.new_zeros(present.shape).masked_fill(~present, -torch.inf)[:, None, None]
        positions = F.pad(present, (0, chunk), value=True).cumsum(1) - 1
        angles, layers = text.rotary_emb(hidden, positions[:, :-chunk]), []
        for layer in text.layers:
            hidden, keys, values = layer(hidden, attention_mask=mask, position_embeddings=angles)
            layers.append(Seen(keys, values))
        return Prefix(layers, F.pad(mask, (0, chunk)), positions[:, -chunk:], hidden, present)

    def velocity(self, x: Tensor, t: Tensor, condition: Prefix) -> Tensor:
        actions, time = self.library.embed_action_time(x.to(self.dtype), t)
        hidden = self.library.model.dit(
            inputs_embeds=actions,
            timestep_embeds=time,
            attention_mask=condition.mask,
            position_ids=condition.positions,
            cache=condition,
        ).last_hidden_state
        return self.library.action_out_proj(hidden).float()

    def features(self, condition: Prefix) -> Tensor:
        hidden = self.library.model.vlm.language_model.norm(condition.hidden)
        present = condition.present[..., None]
        return (hidden * present).sum(1, dtype=torch.float32) / present.sum(1)

    def blocks(self) -> Sequence[nn.Module]:
        vlm, expert = self.library.model.vlm, self.library.model.dit
        return [*vlm.vision_tower.encoder.layers, *vlm.language_model.layers, *expert.layers]

    def stored_keys(self, keys: Collection[str]) -> dict[str, list[str]]:
        if any("state_proj." in key for key in keys) and not any(".dense." in key for key in keys):
            raise UserError(f"{self.folder} holds pi0. The family pi05 runs only π0.5.")
        found: dict[str, list[str]] = {}
        # Where the head is not tied to the embeddings, only they were trained.
        for key in sorted(keys, key=lambda key: "lm_head" in key):
            name = key
            for old, new in _RENAMED.items():
                name = re.sub(old, new, name)
            found.setdefault(name, []).append(key)
        return found

    def save_assets(self, target: Path) -> None:
        files.write_assets(self.folder, target, self.rules)
        self._prompts.tokenizer.save_pretrained(target / self._layout.TOKENIZER_FOLDER)


def _built(folder: Path, rules: Conventions) -> Any:
    """Any layout may state its sizes as Transformers does. Without, they are the usual ones."""
    stored = files.config_in(folder)
    sizes = {key: _untyped(stored[key]) for key in _SIZES if key in stored}
    try:
        sizes.setdefault("max_action_dim", stored.get("action_dim", 32))
        config = PI05Config(**sizes, chunk_size=rules.action_chunk_size, attn_implementation="sdpa")
        if "image_resolution" in stored:
            config.vlm_config.vision_config.image_size = stored["image_resolution"][0]
        return PI05ForConditionalGeneration(config)
    except Exception as error:  # noqa: BLE001  # the config's checks have no narrower base
        raise UserError(f"{folder / 'config.json'} describes no π0.5: {error}") from None


def _untyped(config: Any) -> Any:
    """A stored dtype would round the buffers, whatever the model then computes in."""
    if not isinstance(config, dict):
        return config
    return {key: _untyped(value) for key, value in config.items() if not key.endswith("dtype")}
