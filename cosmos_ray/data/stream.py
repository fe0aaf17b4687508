"""The rows of each step, read and encoded. A row's id is its position in the run's order."""

import logging
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

from cosmos_ray.data.order import Order
from cosmos_ray.data.rows import RowSet
from cosmos_ray.errors import Fault, UserError
from cosmos_ray.protocols.batch import Batch, Example, Payload
from cosmos_ray.protocols.model import Encoder
from cosmos_ray.protocols.seeds import seed_for

WINDOW_STEPS = 1024  # that Ray Data plans at a time
AHEAD_BYTES = 2**29  # for each worker, of rows that wait in the object store
INLINE_BYTES = 2**16  # an example with more stays in the object store, unseen by the controller

Part = tuple[bytes, list[Any]]  # a pickled batch, and the blocks that hold its large payloads


@dataclass(frozen=True)
class Stream:
    rows: RowSet
    order: Order
    rows_per_step: int
    new_encoder: Callable[[], Encoder]
    # The rows are on the driver's node, so a loader elsewhere has to ask for them.
    fetch: Callable[[RowSet, Sequence[int]], list[Example]] = RowSet.examples

    @cached_property
    def _encoder(self) -> Encoder:
        return self.new_encoder()

    def encode(self, rows: RowSet, indices: Sequence[int], ids: Sequence[int]) -> Batch:
        pairs = zip(self.fetch(rows, indices), ids, strict=True)
        return sum((self._encoder.encode(example, key) for example, key in pairs), Batch())

    def at(self, start: int, count: int) -> Batch:
        """The rows from the position `start` on. No row before it is touched."""
        return self.encode(self.rows, self.order.indices(start, count), range(start, start + count))

    def spare(self, count: int, seed: int) -> Batch:
        ids = [seed_for(seed, n) for n in range(count)]
        return self.encode(self.rows, self.order.draw(count, seed), ids)

    def read(self, start: int, steps: int) -> Iterator[Batch]:
        """In this process."""
        return (self.at(at, self.rows_per_step) for at in self._starts(start, steps))

    def prefetch(
        self, start: int, steps: int, workers: int, timeout_s: float, **options: Any
    ) -> Iterator[Batch]:
        """The same batches, made ahead by Ray Data's actors with these `options`, from now on."""
        batches, aside = self._loaded(start, steps, workers, options), ThreadPoolExecutor(1)
        first = aside.submit(next, batches)

        def in_order() -> Iterator[Batch]:
            for step in range(steps):
                coming = aside.submit(next, batches) if step else first
                if not wait([coming], timeout_s).done:
                    limit = f"cluster.call_timeout_s={timeout_s:g}"
                    raise Fault(f"The data loaders gave no rows within {limit}.", "data")
                # In this thread: unpickling imports Diffusers, which two threads cannot at once.
                yield sum(map(_unpacked, coming.result()), Batch())

        return in_order()

    def _loaded(
        self, start: int, steps: int, workers: int, options: dict[str, Any]
    ) -> Iterator[tuple[Part, ...]]:
        """Each step's parts, still pickled."""
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        starts, size = self._starts(start, steps), self.rows_per_step
        # All workers share each step: whole steps of pixels would not fit the limit side by side.
        cuts = list(pairwise(sorted({size * worker // workers for worker in range(workers + 1)})))
        for first in range(0, steps, WINDOW_STEPS):
            items = [
                {"start": at + low, "count": high - low}
                for at in starts[first : first + WINDOW_STEPS]
                for low, high in cuts
            ]
            dataset = ray.data.from_items(items, override_num_blocks=len(items))
            execution = dataset.context.execution_options
            dataset.context.enable_progress_bars, execution.preserve_order = False, True
            execution.resource_limits = ray.data.ExecutionResources.for_limits(
                object_store_memory=AHEAD_BYTES * workers
            )
            dataset.context.target_max_block_size = 1  # so each of a loader's rows is a block
            # By default a loader waits after every two blocks, until Ray Data looks 0.1 s later.
            dataset.context._max_num_blocks_in_streaming_gen_buffer = None
            loaded = dataset.flat_map(
                DataLoader,
                fn_constructor_args=(replace(self),),  # a copy without this process's encoder
                max_restarts=0,  # a file that crashes its decoder would be tried for ever
                compute=ray.data.ActorPoolStrategy(size=workers),
                **options,
            )
            parts = _explained(_parts_of(loaded))
            yield from zip(*[parts] * len(cuts), strict=True)

    def _starts(self, start: int, steps: int) -> range:
        return range(start, start + steps * self.rows_per_step, self.rows_per_step)


class DataLoader:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __call__(self, item: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The batch, and then each of its large payloads."""
        batch: Batch | UserError
        large: list[bytes] = []
        try:
            batch = self._stream.at(int(item["start"]), int(item["count"]))
            handles = list(batch.handles)
            for at, handle in enumerate(handles):
                if len(payload := pickle.dumps(handle.get())) > INLINE_BYTES:
                    handles[at] = Loaded(handle.ids)
                    large.append(payload)
            batch = replace(batch, handles=tuple(handles))
        except UserError as error:  # it waits for its step, so that the steps before it count
            batch = error
        yield {"pickled": pickle.dumps(batch), "following": len(large)}
        yield from ({"pickled": payload, "following": 0} for payload in large)


@dataclass(frozen=True)
class Loaded:
    """A handle to one of Ray Data's blocks. Each worker fetches only those of its own rows."""

    ids: frozenset[int]
    block: Any = None

    def get(self) -> Payload:
        import ray

        return pickle.loads(ray.get(self.block)["pickled"][0].as_buffer())


def _parts_of(dataset: Any) -> Iterator[Part]:
    import ray

    blocks = (
        block for bundle in dataset.iter_internal_ref_bundles() for block in bundle.block_refs
    )
    for block in blocks:
        (row,) = ray.get(block).to_pylist()
        yield row["pickled"], list(islice(blocks, row["following"]))


def _explained(parts: Iterable[Part]) -> Iterator[Part]:
    from ray.exceptions import NodeDiedError, OutOfMemoryError, RayActorError

    from cosmos_ray.cluster.actors import cause_of_death

    try:
        yield from parts
    except (RayActorError, NodeDiedError, OutOfMemoryError) as error:
        raise Fault(f"A data loader died: {cause_of_death(error)}", "data") from None


def _unpacked(part: Part) -> Batch:
    if isinstance(batch := pickle.loads(part[0]), UserError):
        raise batch
    blocks = iter(part[1])
    handles = [Loaded(h.ids, next(blocks)) if isinstance(h, Loaded) else h for h in batch.handles]
    return replace(batch, handles=tuple(handles))
