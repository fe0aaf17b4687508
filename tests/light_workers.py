"""Workers that import no torch, so that their actors start in a moment."""

from contextlib import closing, contextmanager

import numpy as np

from cosmos_ray.cluster.layout import Demand, lay_out
from cosmos_ray.cluster.placement import reserve
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.protocols.batch import Batch, Inline, Row
from cosmos_ray.protocols.episodes import Answer, views_of

FRAMES = (4, 512, 512, 3)


def frames_of(key):
    return np.full(FRAMES, key, np.uint8)


class Decoder:
    """An encoder, whose odd rows have megabytes of frames."""

    def encode(self, example, key):
        frames = frames_of(key) if key % 2 else np.full(1, key, np.uint8)
        return Batch((Row(key, key),), (Inline({key: {"frames": frames}}),))


class Reader:
    """Reads what an engine or a trainer would, and counts its bytes."""

    def __init__(self, member):
        self._member, self._bytes = member, 0

    def idle(self, *_):
        pass

    def decide(self, looks):
        self._bytes += sum(view["observation/image"].nbytes for view in views_of(looks))
        return [Answer(np.zeros((1, 2), np.float32)) for _ in looks], {}

    def read(self, batch):
        own = batch.fetch(batch.rows[self._member.rank :: self._member.size])
        self._bytes += sum(fields["frames"].nbytes for fields in own.values())

    def sample(self, ids):
        return None, {key: {"frames": frames_of(key)} for key in ids}

    def bytes_read(self):
        return self._bytes


@contextmanager
def started(worker_class, count, *args):
    """`worker_class` is a name in this file, or an import path."""
    path = worker_class if ":" in worker_class else f"{__name__}:{worker_class}"
    layout = lay_out([Demand("light", count, 0.01, on_gpu=False)])
    with (
        reserve(layout, ClusterSettings()) as reservation,
        closing(reservation.new_group("light", path)) as group,
    ):
        group.start(*args)()
        yield group
