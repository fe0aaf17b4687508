"""One rank of a sharded model. It gets a batch and a loss, and knows no algorithm."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from cosmos_ray.checkpoint.origin import record_origin
from cosmos_ray.checkpoint.tensors import PendingSave, load_tensors, save_tensors
from cosmos_ray.cluster.group import Member
from cosmos_ray.config.base import Device
from cosmos_ray.models import build_model
from cosmos_ray.models.source import model_folder
from cosmos_ray.models.tuning import Tuning, plain_name
from cosmos_ray.parallel import sharding
from cosmos_ray.parallel.balance import plan_micro_batches
from cosmos_ray.parallel.world import Rendezvous, World, claim_device
from cosmos_ray.protocols.batch import Batch, Metrics, Payload, Row
from cosmos_ray.protocols.model import MicroBatch, Objective, Probe, Sums
from cosmos_ray.protocols.roles import LIVE, START, TrainerSpec
from cosmos_ray.storage import Place
from cosmos_ray.storage.copies import staged
from cosmos_ray.workers.copies import Copies
from cosmos_ray.workers.optimizer import Optimizer
from cosmos_ray.workers.publisher import Publisher
from cosmos_ray.workers.weight_sync import Gatherable

WARM_UP_TOKENS = 2048  # the compiler tunes its kernels to the first size that it sees


class TrainerWorker(Publisher):
    def __init__(self, member: Member, spec: TrainerSpec, device: Device, max_steps: int) -> None:
        place = claim_device(device, spec.settings.threads, member.on_node)
        super().__init__(member, getattr(torch, spec.settings.precision(device)), place)
        self._spec, self._max_steps = spec, max_steps
        self._world = World(member.rank, member.size, self._device, member.address)
        self._budget = spec.settings.token_budget(device)
        self.model = build_model(model_folder(spec.model), spec)
        self._tuning = Tuning(self.model, spec)
        self._saving: PendingSave | None = None
        self._copies = Copies({}, ())

    def host_rendezvous(self) -> Rendezvous | None:
        if self._member.rank > 0:
            return None
        one_node = self._member.on_node == self._member.size
        return self._world.host(None if one_node else self._member.address)

    def summary(self) -> str:
        return self._tuning.summary

    def load(self, rendezvous: Rendezvous) -> None:
        """Join the other ranks, and read this rank's share of the starting weights."""
        settings, library = self._spec.settings, self.model.library
        self._world.join(rendezvous)
        for parameter in library.parameters():
            if not parameter.requires_grad:  # it needs no master copy
                parameter.data = parameter.data.to(self._dtype)
        compiling = settings.compile and self._device.type == "cuda"
        if compiling:
            self.model.compile_blocks()
        if settings.activation_checkpointing and self._spec.optimizer:
            self.model.checkpoint_activations()
        sharding.shard(self.model, self._world, self._dtype)
        sharding.load_shards(library, self._world, self._tuning.initial)
        if self._spec.optimizer:
            self.optimizer = Optimizer(
                library, self._tuning.rates, self._spec.optimizer, self._max_steps
            )
            trained = {name: library.get_parameter(name) for name in self._tuning.rates}
            self._copies = Copies(trained, self._spec.copies)
            if compiling:  # now, while the engines are starting
                self.model.idle_pass(WARM_UP_TOKENS, self._device).backward()
                self.optimizer.clear_gradients()
                torch.cuda.empty_cache()

    def prepare(self, batch: Batch) -> tuple[None, Payload]:
        fields = batch.fetch(batch.rows[self._member.rank :: self._member.size])
        return None, {key: self.model.prepare(own, self._device) for key, own in fields.items()}

    def infer(self, batch: Batch, probe: Probe, weights: str = LIVE) -> tuple[Metrics, Payload]:
        payload: Payload = defaultdict(dict)
        parts = []
        with self._reading(weights):
            for micro in self._micro_batches(batch, batch.rows, whole_groups=False):
                if not micro.rows:
                    self.model.idle_pass(0, self._device)
                    continue
                fields, sums = probe.fields(self.model(micro, probe.inputs(micro)), micro)
                parts.append(sums)
                for name, pieces in fields.items():
                    if isinstance(pieces, Tensor):
                        pieces = pieces.cpu().split([row.cost for row in micro.rows])
                    for row, piece in zip(micro.rows, pieces, strict=True):
                        payload[row.id][name] = piece.cpu().numpy()
        return _totals(parts), dict(payload)

    def evaluate(self, batch: Batch, objective: Objective, weights: str = LIVE) -> Metrics:
        with self._reading(weights):
            return _totals([sums for _, sums in self._losses(batch, objective)])

    def backward(self, batch: Batch, objective: Objective) -> Metrics:
        parts = []
        for loss, sums in self._losses(batch, objective):
            loss.backward()
            parts.append(sums)
        return _totals(parts)

    def step(self, step: int) -> Metrics:
        metrics = self.optimizer.step(step)
        if self._device.type == "cuda":
            metrics["memory/trainer_peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return metrics

    def blend(self, into: str, decay: float) -> None:
        self._copies.blend(into, decay)

    def rest(self) -> None:
        """Leave the card's free memory to another role."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def gatherable(self, weights: str | None) -> Gatherable:
        live = sharding.weights_of(self.model.library)
        sent = {plain_name(n): t for n, t in live.items() if not self._tuning.is_added(n)}
        if weights:
            sent = self._copies[weights]

        def whole(name: str) -> Tensor:
            weight = sharding.whole(sent[name].to(self._dtype))
            if weights:
                return weight
            return self._tuning.merged(name, weight, lambda own: sharding.whole(live[own]))

        return Gatherable({name: tuple(tensor.shape) for name, tensor in sent.items()}, whole)

    def save(self, folder: Place) -> None:
        """Copy the state aside, and write it in the background."""
        if self._member.rank == 0:
            with staged(folder) as local:
                self.model.save_assets(local / "assets")
                self._tuning.save(local)
                record_origin(local, self._spec, self.model)
        self._saving = save_tensors(self._state(), folder, self._world)

    def saved(self, wait: bool) -> dict[str, str] | None:
        """The checksums of this rank's files, once they are written."""
        assert self._saving is not None
        return self._saving.result() if wait or self._saving.done() else None

    def restore(self, folder: Place) -> None:
        load_tensors(self._state(), folder, self._world)

    def close(self) -> None:
        self._saving = None

    def _state(self) -> dict[str, Tensor]:
        """The starting model's frozen weights are not saved: they are read from it again."""
        library, added = self.model.library, self._tuning.is_added
        frozen = {n for n, p in library.named_parameters() if not (p.requires_grad or added(n))}
        parts = {
            "model": {n: t for n, t in sharding.weights_of(library).items() if n not in frozen},
            "optimizer": self.optimizer.state(),
            **{name: self._copies[name] for name in self._spec.copies if name != START},
        }
        return {
            f"{part}.{n}": t.detach() for part, named in parts.items() for n, t in named.items()
        }

    @contextmanager
    def _reading(self, weights: str) -> Iterator[None]:
        with torch.no_grad(), self._copies.in_use(weights):
            yield
            sharding.release_gathered(self.model)

    def _losses(self, batch: Batch, objective: Objective) -> Iterator[tuple[Tensor, Sums]]:
        divisor = objective.count(batch.rows) or 1.0
        rows = objective.select(batch.rows)
        for micro in self._micro_batches(batch, rows, objective.whole_groups):
            if not micro.rows:  # the other ranks need this one in their collectives
                yield self.model.idle_pass(0, self._device), {}
                continue
            loss, sums = objective.loss(self.model(micro, objective.inputs(micro)), micro)
            yield loss / divisor, {"loss": loss.detach() / divisor, **sums}

    def _micro_batches(
        self, batch: Batch, rows: Sequence[Row], whole_groups: bool
    ) -> Iterator[MicroBatch]:
        plan = plan_micro_batches(
            rows,
            self._member.size,
            self._budget,
            packs_rows=self.model.packs_rows,
            shares_prefixes=self._spec.settings.share_prefixes,
            whole_groups=whole_groups,
        )[self._member.rank]
        fields = batch.fetch([row for micro in plan for row in micro])
        for micro in plan:
            yield MicroBatch(micro, [fields[row.id] for row in micro], self._device)


def _totals(parts: Sequence[Sums]) -> Metrics:
    """Read only now, since reading a value waits for the card."""
    totals: Metrics = defaultdict(float)
    for sums in parts:
        for name, value in sums.items():
            totals[name] += value.item()
    return dict(totals)
