"""What each rank does in the tests of layouts. One rank alone does the same, for comparison."""

from dataclasses import dataclass, replace

# These are imported here, so that each forked rank need not.
import cosmos_ray.models.adapter
import cosmos_ray.models.cosmos3.trainable
import cosmos_ray.models.language.model  # noqa: F401
from cosmos_ray.config.training import ParallelSettings
from cosmos_ray.protocols.batch import Batch
from cosmos_ray.protocols.model import Objective
from cosmos_ray.protocols.roles import TrainerSpec
from cosmos_ray.workers.trainer import TrainerWorker


@dataclass(frozen=True)
class Case:
    spec: TrainerSpec
    batch: Batch
    objective: Objective
    device: str = "cpu"

    def trainer(self, member, meeting, layout):
        parallel = ParallelSettings(**layout)
        settings = self.spec.settings.model_copy(
            update={"workers": member.size, "parallel": parallel}
        )
        worker = TrainerWorker(member, replace(self.spec, settings=settings), self.device, 100)
        worker.load(meeting)
        return worker


def whole_gradients(worker):
    own, norm = worker.optimizer.gradients()
    named = worker.model.library.named_parameters()
    whole = {n: worker.division.whole(n, own.get(n, p)).cpu() for n, p in named if p.requires_grad}
    worker.optimizer.clear_gradients()
    return whole, norm


def sent_weights(worker, weights=None):
    buckets = map(worker.gatherable(weights).whole, names := worker.gatherable(weights).shapes)
    return {
        name: tensor.detach().cpu().clone() for name, tensor in zip(names, buckets, strict=True)
    }


def learn(member, meeting, case, layout):
    """One row leaves most ranks idle. The gradients are those of it and then of all rows."""
    worker, batch = case.trainer(member, meeting, layout), case.batch
    worker.backward(batch.with_rows(batch.rows[-1:]), case.objective)
    sums = worker.backward(batch, case.objective)
    return sums, worker.evaluate(batch, case.objective), *whole_gradients(worker)


def continue_training(member, meeting, case, layout, steps, start=None, end=None):
    worker = case.trainer(member, meeting, layout)
    if start:
        worker.restore(start)
    for step in steps:
        worker.backward(case.batch, case.objective)
        worker.step(step)
        for copy in case.spec.copies:
            worker.blend(copy, 0.5)
    if end:
        worker.save(end)
        worker.saved(wait=True)
    return [sent_weights(worker, weights) for weights in (None, *case.spec.copies)]
