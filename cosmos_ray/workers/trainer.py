"""One rank of a sharded model. It gets a batch and a loss, and knows no algorithm."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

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
from cosmos_ray.parallel.division import Division
from cosmos_ray.parallel.mesh import Mesh
from cosmos_ray.parallel.world import Rendezvous, World, claim_device
from cosmos_ray.protocols.batch import Batch, Metrics, Payload, Row
from cosmos_ray.protocols.model import MicroBatch, Objective, Probe, Sums, token_copies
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
        self._compiling = spec.settings.compile and device == "cuda"
        self.model = build_model(model_folder(spec.model), spec)
        self._budget = -(-spec.settings.token_budget(device) // token_copies(self.model))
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

    def divide(self, rendezvous: Rendezvous) -> None:
        """Join the other ranks, and lay the model out over them. Nothing is allocated yet."""
        settings = self._spec.settings
        self._world.join(rendezvous)
        self._mesh = Mesh(self._world, settings.parallel)
        self.division = Division(self.model, self._mesh, self._dtype)
        if self._compiling:
            self.model.compile_blocks()
        if settings.activation_checkpointing and self._spec.optimizer:
            self.model.checkpoint_activations()

    def load(self, rendezvous: Rendezvous) -> None:
        """Read this rank's share of the starting weights."""
        self.divide(rendezvous)
        absent = self.division.absent
        sharding.load_shards(self.model.library, self._device, self._tuning.initial, absent)
        if self._spec.optimizer:
            self.equip()
            if self._compiling:  # now, while the engines are starting
                idle = [MicroBatch([], [], self._device) for _ in range(self._mesh.settings.pp)]
                self.division.run(idle, _unasked, _unasked, WARM_UP_TOKENS)
                self.optimizer.clear_gradients()
                torch.cuda.empty_cache()

    def equip(self) -> None:
        """Give the trained weights of this stage their optimizer and their copies."""
        spec, library, division = self._spec, self.model.library, self.division
        assert spec.optimizer
        rates = {n: rate for n, rate in self._tuning.rates.items() if n not in division.absent}
        complete, offload = division.complete_gradients, spec.settings.parallel.optimizer_offload
        self.optimizer = Optimizer(
            library, rates, spec.optimizer, self._max_steps, complete, offload
        )
        self._copies = Copies({name: library.get_parameter(name) for name in rates}, spec.copies)

    def prepare(self, batch: Batch) -> tuple[None, Payload]:
        fields = batch.fetch(batch.rows[self._member.rank :: self._member.size])
        return None, {key: self.model.prepare(own, self._device) for key, own in fields.items()}

    def infer(self, batch: Batch, probe: Probe, weights: str = LIVE) -> tuple[Metrics, Payload]:
        payload: Payload = defaultdict(dict)
        parts = []

        def note(outputs: Any, micro: MicroBatch) -> Tensor:
            if self._mesh.speaks_for_lane:
                fields, sums = probe.fields(outputs, micro)
                parts.append(sums)
                for name, pieces in fields.items():
                    if isinstance(pieces, Tensor):
                        pieces = pieces.cpu().split([row.cost for row in micro.rows])
                    for row, piece in zip(micro.rows, pieces, strict=True):
                        payload[row.id][name] = piece.cpu().numpy()
            return torch.zeros((), device=self._device)

        with self._reading(weights):
            self.division.run(self._micro_batches(batch, batch.rows, False), probe.inputs, note)
        return _totals(parts), dict(payload)

    def evaluate(self, batch: Batch, objective: Objective, weights: str = LIVE) -> Metrics:
        with self._reading(weights):
            return self.backward(batch, objective)

    def backward(self, batch: Batch, objective: Objective) -> Metrics:
        divisor, parts = objective.count(batch.rows) or 1.0, []

        def finish(outputs: Any, micro: MicroBatch) -> Tensor:
            loss, sums = objective.loss(outputs, micro)
            parts.append({"loss": loss.detach() / divisor, **sums})
            return loss / divisor

        micros = self._micro_batches(batch, objective.select(batch.rows), objective.whole_groups)
        self.division.run(micros, objective.inputs, finish)
        return _totals(parts) if self._mesh.speaks_for_lane else {}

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
        live, gather = sharding.weights_of(self.model.library), self.division.whole
        names = {plain_name(name): name for name in live if not self._tuning.is_added(name)}
        if weights:
            live, names = live | self._copies[weights], {name: name for name in self._tuning.rates}

        def whole(name: str) -> Tensor:
            weight = gather(names[name], live[names[name]].to(self._dtype))
            if weights:
                return weight
            return self._tuning.merged(name, weight, lambda own: gather(own, live[own]))

        return Gatherable({name: tuple(live[own].shape) for name, own in names.items()}, whole)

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
        left = frozen | self.division.absent
        parts = {
            "model": {n: t for n, t in sharding.weights_of(library).items() if n not in left},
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

    def _micro_batches(
        self, batch: Batch, rows: Sequence[Row], whole_groups: bool
    ) -> list[MicroBatch]:
        """Some may be empty, since the other ranks need this one in their collectives."""
        lanes = self._mesh.lanes
        plans = plan_micro_batches(
            rows,
            lanes * self._mesh.settings.pp,  # so that no stage is left without work
            self._budget,
            packs_rows=self.model.packs_rows,
            shares_prefixes=self._spec.settings.share_prefixes,
            whole_groups=whole_groups,
        )[self._mesh.lane :: lanes]
        plan = [micro for turn in zip(*plans, strict=True) for micro in turn]
        fields = batch.fetch([row for micro in plan for row in micro])
        return [MicroBatch(own, [fields[row.id] for row in own], self._device) for own in plan]


def _unasked(*_: Any) -> NoReturn:
    raise AssertionError("an idle pass has no rows")


def _totals(parts: Sequence[Sums]) -> Metrics:
    """Read only now, since reading a value waits for the card."""
    totals: Metrics = defaultdict(float)
    for sums in parts:
        for name, value in sums.items():
            totals[name] += value.item()
    return dict(totals)
