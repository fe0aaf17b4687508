"""The flow family: Cosmos3's generator as a model that the trainer can shard."""

import shutil
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cosmos_ray.models.cosmos3.card import REGIME, card_of
from cosmos_ray.models.cosmos3.forcing import Forced
from cosmos_ray.models.cosmos3.library import empty_generator
from cosmos_ray.models.cosmos3.packed import PackedFlow
from cosmos_ray.models.cosmos3.parts import Parts
from cosmos_ray.models.cosmos3.recorder import Recorder
from cosmos_ray.models.stored import StoredWeights
from cosmos_ray.parallel.divisible import Anatomy, Divisible, Part
from cosmos_ray.protocols.batch import Fields
from cosmos_ray.protocols.flow import FlowQuery, FlowRow, Track
from cosmos_ray.protocols.model import MicroBatch
from cosmos_ray.protocols.roles import TrainerSpec


class Cosmos3Generator(nn.Module, Divisible):
    packs_rows = True

    def __init__(self, folder: Path, spec: TrainerSpec) -> None:
        super().__init__()
        self.library = empty_generator(folder)
        self.stored = StoredWeights(empty_generator(folder), folder)
        self._folder, self._spec = folder, spec
        self._recorder: Recorder | None = None
        self.card = card_of(spec.model, spec.adapters.path).taught(spec.regime)
        self.token_copies = 2 if self.card.chunking else 1  # a noisy and a clean one
        self.anatomy, self._last = Anatomy.of(self.library.config, len(self.library.layers)), True

    @cached_property
    def _flow(self) -> PackedFlow:
        """Made late, since its blocks hold the very layers that an adapter replaces."""
        flow = PackedFlow(self.library)
        self.towers = nn.ModuleList([*flow.text.blocks, *flow.generator.blocks])
        return flow

    def parts(self, device: torch.device) -> Parts:
        dtype = getattr(torch, self._spec.settings.precision(device.type))  # type: ignore[arg-type]
        return Parts(self.card, dtype, device)

    def prepare(self, fields: Fields, device: torch.device) -> Fields:
        self._recorder = self._recorder or Recorder(self.parts(device))
        return self._recorder.prepare(fields)

    def blocks(self) -> Sequence[nn.Module]:
        return [*self._flow.text.blocks, *self._flow.generator.blocks]

    def keep(self, part: Part) -> None:
        self._flow.keep(part)
        self._last = part.last

    def carried_tokens(self, micro: MicroBatch, query: FlowQuery) -> int:
        forced = self._forced(query)
        return sum(self._flow.carried_tokens((forced.query if forced else query).rows))

    def compile_blocks(self) -> None:
        self._flow.text.compile()
        self._flow.generator.compile()

    def checkpoint_activations(self) -> None:
        for block in self._flow.generator.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]

    def read_weight(self, name: str, rows: slice) -> Tensor:
        return self.stored.read(name, rows)

    def save_assets(self, folder: Path) -> None:
        (part := folder / self._spec.model.part).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._folder / "config.json", part / "config.json")
        if self.card.regime:
            (folder / REGIME).write_text(self.card.regime.model_dump_json(indent=2))

    def forward(
        self, micro: MicroBatch, query: FlowQuery, carried: Tensor | None = None
    ) -> tuple[Tensor, FlowQuery] | Tensor:
        """The velocity, and what it answers."""
        forced = self._forced(query)
        result = self._flow(forced.query if forced else query, carried)
        if forced and self._last:
            result = forced.joined(result)
        # Add nothing times the layers of every modality: then all ranks reduce the same gradients.
        outer = (p for name, p in self.library.named_parameters() if not name.startswith("layers."))
        if torch.is_grad_enabled() and (
            firsts := [p.flatten()[0] for p in outer if p.requires_grad]
        ):
            result = result + 0 * torch.stack(firsts).sum()
        return (result, query) if self._last else result

    def _forced(self, query: FlowQuery) -> Forced | None:
        return Forced(query, self.card.chunking) if self.card.chunking else None

    def idle_pass(self, tokens: int, device: torch.device) -> Tensor:
        return self.idle_loss(self(*self.idle_rows(tokens, device)))

    def idle_loss(self, outputs: tuple[Tensor, FlowQuery]) -> Tensor:
        return outputs[0].sum() * 0

    def idle_rows(self, tokens: int, device: torch.device) -> tuple[MicroBatch, FlowQuery]:
        config, length = self.library.config, max(tokens // 2, 2)
        shape = (
            config.latent_channel,
            1,
            config.latent_patch_size,
            config.latent_patch_size * length,
        )
        track = Track("vision", torch.zeros(shape, device=device), (True,), 24.0)
        row = FlowRow((0,) * (length + 1), (track,))
        query = FlowQuery([row], track.clean.flatten(), torch.ones(1, device=device))
        return MicroBatch([], [], device), query
