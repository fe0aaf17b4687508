"""What each rank of a trainer will hold, worked out from its model on the meta device."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from cosmos_ray.config.base import Device
from cosmos_ray.config.training import TrainerSettings
from cosmos_ray.parallel.divisible import Divisible
from cosmos_ray.parallel.pipeline import PASSES_PER_STAGE
from cosmos_ray.parallel.tensor import split_layers, unsplit_parts
from cosmos_ray.protocols.model import MAX_LOGITS, Model

MASTER_BYTES = 4


@dataclass(frozen=True)
class Footprint:
    """Bytes on one rank's device."""

    weights: float  # with their copies
    gradients: float
    optimizer: float
    gathered: float  # by FSDP, with the gradients that it is reducing
    activations: float

    @property
    def resident(self) -> float:
        """What stays while another role has its turn."""
        return self.weights + self.optimizer

    @property
    def peak(self) -> float:
        return self.resident + self.gradients + self.gathered + self.activations


@dataclass(frozen=True)
class _Weight:
    rows: int
    row_size: int
    trained: bool
    split: bool = False  # by tp
    repeated: bool = False  # on each rank of tp


class Inventory:
    """The sizes of a model's weights, read once for any number of layouts."""

    def __init__(self, model: Model, copies: int) -> None:
        self._copies, self.packs_rows = copies, model.packs_rows
        self.anatomy = model.anatomy if isinstance(model, Divisible) else None
        self._blocks = [Counter(_weights_in(block)) for block in model.blocks()]
        inside = {id(p) for block in model.blocks() for p in block.parameters()}
        others = (p for p in model.library.parameters() if id(p) not in inside)
        self._outer = Counter(map(_weight, others))
        self._learns = any(p.requires_grad for p in model.library.parameters())

    def footprints(self, settings: TrainerSettings, device: Device, tokens: int) -> list[Footprint]:
        """Of the first rank of each stage, in a pass over so many tokens."""
        stages = range(settings.parallel.pp)
        return [self._footprint(settings, device, tokens, stage) for stage in stages]

    def _footprint(
        self, settings: TrainerSettings, device: Device, tokens: int, stage: int
    ) -> Footprint:
        parallel, blocks, anatomy = settings.parallel, self._blocks, self.anatomy
        size = 2 if settings.precision(device) == "bfloat16" else 4
        tp, shards = parallel.tp, settings.workers // parallel.pp // parallel.replicate
        if anatomy and parallel.pp > 1:
            layers = anatomy.layers_of(stage, parallel.pp)
            blocks = [block for at, block in enumerate(blocks) if at % anatomy.layers in layers]

        def values(unit: Counter[_Weight], trained: bool, ranks: int) -> float:
            """Rows are dealt out whole, so the first rank may have more than its share."""
            return sum(
                count * -(-w.rows // max(ranks // tp if w.repeated else ranks, 1)) * w.row_size
                for w, count in unit.items()
                if w.trained == trained and not w.split
            ) + sum(
                count * w.rows * w.row_size / max(ranks, tp)
                for w, count in unit.items()
                if w.trained == trained and w.split
            )

        def gathered(unit: Counter[_Weight]) -> float:
            return size * (values(unit, True, 1) + values(unit, False, 1))

        def reducing(unit: Counter[_Weight]) -> float:
            return (size + MASTER_BYTES) * values(unit, True, 1)

        held = sum(blocks, self._outer)
        master = MASTER_BYTES * values(held, True, shards)
        in_use = size * values(held, True, 1) * (size < MASTER_BYTES)  # one rank only casts
        if settings.workers > 1:
            # One block computes while the next arrives, by way of a buffer.
            busiest = max((3 * gathered(block) + reducing(block) for block in blocks), default=0)
            in_use = gathered(self._outer) + busiest
        passing = self._activations(settings, device, tokens, stage) * size
        # The weights outside the blocks are reduced last, once the activations are gone.
        closing = reducing(self._outer)
        return Footprint(
            weights=master * (1 + self._copies) + size * values(held, False, shards),
            gradients=master,
            optimizer=0 if parallel.optimizer_offload and device == "cuda" else 2 * master,
            gathered=max(in_use, closing - passing) if in_use else 0,
            activations=passing,
        )

    def _activations(
        self, settings: TrainerSettings, device: Device, tokens: int, stage: int
    ) -> float:
        """Values of the compute precision, as the backward pass begins."""
        if (anatomy := self.anatomy) is None:
            return 0
        parallel = settings.parallel
        compiled = settings.compile and device == "cuda" and self.packs_rows
        own, width, inner = tokens / parallel.cp, anatomy.width, anatomy.inner_width
        heads = (anatomy.heads + anatomy.key_heads) * anatomy.head_width
        layer = 4 * width + 3 * (heads + inner) / parallel.tp
        if not compiled:  # each norm keeps its input in fp32, and the MLP its activation
            layer += 4 * width + (2 * heads + inner) / parallel.tp
        # Of all the passes that await their backward one.
        layers = (parallel.pp - stage) * len(anatomy.layers_of(stage, parallel.pp))
        kept = layers * width + layer if settings.activation_checkpointing else layers * layer
        neighbours = (stage > 0) + (stage < parallel.pp - 1)
        buffers = neighbours * PASSES_PER_STAGE * parallel.pp * width
        logits = own * anatomy.vocabulary * (stage == parallel.pp - 1)
        held = logits * (compiled and self._learns and not settings.activation_checkpointing)
        logits = min(logits, MAX_LOGITS[device]) if self.packs_rows else logits
        passing = max(own * layer, logits * (2 if compiled else 5))
        return own * (kept * self._learns + buffers) + max(held - logits, 0) + passing


def _weight(parameter: nn.Parameter, split: bool = False, repeated: bool = False) -> _Weight:
    rows = len(parameter) if parameter.dim() else 1
    return _Weight(rows, parameter.numel() // rows, parameter.requires_grad, split, repeated)


def _weights_in(block: nn.Module) -> Iterator[_Weight]:
    layers = map(block.get_submodule, split_layers(block))
    split = {id(p) for layer in layers for p in layer.parameters()}
    apart = {id(p) for part in unsplit_parts(block) for p in part.parameters()}
    for parameter in block.parameters():
        yield _weight(parameter, id(parameter) in split, id(parameter) not in split | apart)
