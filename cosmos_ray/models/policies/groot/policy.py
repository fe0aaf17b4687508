"""GR00T-N1.7: a Qwen3-VL cut short, and a transformer over actions that attends to it."""

import importlib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from torch import Tensor, nn

from cosmos_ray import extras
from cosmos_ray.config.conventions import Conventions
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.base import FlowPolicy, Inputs
from cosmos_ray.models.policies.groot.layout import CONFIG, IDS, NEW, Layout, arguments_of, tag_for
from cosmos_ray.models.policies.groot.native import write_native
from cosmos_ray.models.policies.groot.reader import Reader
from cosmos_ray.protocols.policy import Observation

_ON_GRID = 1e-6  # well over fp32's rounding of a time, and well under a bucket


class Condition(NamedTuple):
    context: Tensor  # [rows, tokens, width]
    real: Tensor  # [rows, tokens]: not padding
    pictured: Tensor  # [rows, tokens]
    state: Tensor  # [rows, 1, width]


class Groot(FlowPolicy):
    library: Any

    def __init__(self, folder: Path, rules: Conventions) -> None:
        super().__init__(folder, rules)
        self._layout, arguments = Layout(folder), arguments_of(rules.family_args)
        _require_fit(self._layout, rules)
        self._ids = import_lerobot(
            "processor_groot"
        ).N1_7_EMBODIMENT_MAPPING | self._layout.document(IDS)
        self._tag = tag if (tag := tag_for(rules.domain_name)) in self._ids else NEW
        config = self._layout.config
        if self._ids[self._tag] not in range(config.max_num_embodiments):
            raise UserError(
                f"{self._layout.path(IDS)}: {self._tag} needs a number under "
                f"{config.max_num_embodiments}, not {self._ids[self._tag]!r}."
            )
        self._reader = Reader(self._layout, arguments)
        self.library = _built(self._layout, self._reader.folder)
        self.shape = (config.action_horizon, config.max_action_dim)
        widths = self.library.config
        self.feature_size = widths.backbone_embedding_dim + widths.input_embedding_dim

    def read(self, observation: Observation) -> Inputs:
        rules, state = self.rules, np.zeros(self._layout.config.max_state_dim, np.float32)
        if len(observation.state):
            newest = observation.state[-1]
            if scale := rules.state_scale if rules.state_dim else rules.action_scale:
                newest = np.where(np.equal(scale, 0), 0, newest)  # it never changed in training
                newest = newest.clip(-1, 1) if self._layout.processing.clip_outliers else newest
            state[: len(newest)] = newest
        return self._reader.read(observation) | {"state": state}

    def condition(self, inputs: dict[str, Tensor]) -> Condition:
        head, tokens = self.library.action_head, inputs["tokens"].long()
        real = torch.arange(tokens.shape[1], device=tokens.device) < inputs["length"][:, None]
        pictured = tokens == self._reader.image_token
        # The head reads the last layer, before the norm. Being causal, that sees no padding.
        qwen, seen = self.library.backbone.model.model, list[Tensor]()
        with qwen.language_model.layers[-1].register_forward_hook(lambda *io: seen.append(io[-1])):
            patches = self._reader.patches(inputs)
            qwen(input_ids=tokens, mm_token_type_ids=pictured.int(), use_cache=False, **patches)
        context = head.vlln(seen[0])
        for block in self._context_blocks():  # their owner would let them attend to the padding
            context = block(context, attention_mask=real)
        state = self._own(head.state_encoder, inputs["state"][:, None].to(self.dtype))
        return Condition(context, real, pictured, state)

    def velocity(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        head, buckets = self.library.action_head, self._buckets(t)
        encoder, steps = head.action_encoder, x.shape[1]
        actions = self._own(encoder.W1, x.to(self.dtype))
        times = encoder.pos_encoding(buckets[:, None]).to(actions.dtype).expand_as(actions)
        actions = self._own(encoder.W2, torch.cat([actions, times], -1))
        actions = self._own(encoder.W3, nn.functional.silu(actions))
        if head.config.add_pos_embed:
            actions = actions + head.position_embedding(torch.arange(steps, device=x.device))
        hidden = head.model(
            torch.cat([condition.state, actions], 1),
            condition.context,
            timestep=buckets,
            image_mask=condition.pictured,
            backbone_attention_mask=condition.real,
        )
        return -self._own(head.action_decoder, hidden[:, -steps:]).float()

    def features(self, condition: Condition) -> Tensor:
        real = condition.real[..., None]
        mean = (condition.context.float() * real).sum(1) / real.sum(1)
        return torch.cat([mean, condition.state[:, 0].float()], 1)

    def finished(self, actions: Tensor) -> Tensor:
        return actions.clamp(-1, 1)

    def blocks(self) -> Sequence[nn.Module]:
        backbone, head = self.library.backbone, self.library.action_head
        return [
            *backbone.visual.blocks,
            *backbone.language_model.layers,
            *self._context_blocks(),
            *head.model.transformer_blocks,
        ]

    def save_assets(self, target: Path) -> None:
        write_native(target, self._layout, self.rules, self._tag, self._ids)
        self._reader.save(target)

    def _context_blocks(self) -> Sequence[nn.Module]:
        return getattr(self.library.action_head.vl_self_attention, "transformer_blocks", [])

    def _own(self, layers: nn.Module, x: Tensor) -> Tensor:
        """This robot's layers, on all rows as one: they would copy their weights for each row."""
        slot = torch.full([1], int(self._ids[self._tag]), device=x.device)
        return layers(x.flatten(0, 1)[None], slot).view(*x.shape[:2], -1)

    def _buckets(self, t: Tensor) -> Tensor:
        """The library's time: whole numbers that rise from noise to data.

        It rounds down from step / steps in fp64, which `t` alone is too coarse to tell.
        """
        progress = 1 - t.double()
        steps = torch.full_like(progress, self.rules.num_steps)  # a card divides by scalars loosely
        exact = (progress * steps).round() / steps
        progress = torch.where((progress - exact).abs() < _ON_GRID, exact, progress)
        return (progress * self.library.config.num_timestep_buckets).long()


def import_lerobot(module: str) -> Any:
    # Where `datasets` is installed, lerobot's annotations name a module that PyAV has dropped.
    vars(av).setdefault("option", SimpleNamespace(Option=object))
    try:
        return importlib.import_module(f"lerobot.policies.groot.{module}")
    except (ImportError, SyntaxError) as error:
        remedy = f"Run `{extras.install_command('groot')}`."
        if sys.version_info < (3, 12):
            remedy = "Install cosmos_ray for that Python, with the extra `groot`."
        raise UserError(f"GR00T needs lerobot, and so Python 3.12 ({error}). {remedy}") from None


def _built(layout: Layout, backbone: Path) -> Any:
    lerobot = import_lerobot("groot_n1_7")
    lerobot.logger.setLevel(logging.ERROR)  # it warns of any backbone that is named by its folder
    ours = {"model_name": str(backbone), "use_flash_attention": False, "load_bf16": False}
    try:
        config = lerobot.GR00TN17Config(**layout.document(CONFIG) | ours)
        library = lerobot.GR00TN17(config, load_backbone_weights=False).requires_grad_(True)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{layout.path(CONFIG)} describes no GR00T-N1.7: {error}") from None
    library.backbone.language_model.norm.requires_grad_(False)  # no action depends on it
    # Checkpoints store the unused head or leave it out. Assigning would make another meta tensor.
    qwen = library.backbone.model
    qwen.lm_head._parameters["weight"] = qwen.get_input_embeddings().weight
    return library


def _require_fit(layout: Layout, rules: Conventions) -> None:
    config = layout.config
    sizes = {
        "action_chunk_size": (rules.action_chunk_size, config.action_horizon),
        "raw_action_dim": (rules.raw_action_dim, config.max_action_dim),
        "state_dim": (rules.state_width * bool(rules.state_rows), config.max_state_dim),
        "history_length": (rules.state_rows, 1),
        f"state_history_length in {layout.path(CONFIG)}": (config.state_history_length, 1),
    }
    for key, (size, most) in sizes.items():
        if size > most:
            raise UserError(f"{key}: this GR00T takes at most {most}, not {size}.")
    if not rules.camera_keys:
        raise UserError("camera_keys: GR00T needs at least one camera.")
    if rules.action_normalization in ("none", "meanstd"):
        raise UserError(
            "action_normalization: GR00T clips its actions to [-1, 1]. Set quantile or minmax."
        )
