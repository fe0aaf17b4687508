"""Large tensors go from worker to worker. Here this process makes the controller's calls."""

import subprocess
import sys

import numpy as np
import pytest

from cosmos_ray.config.simulator import SimulatorSettings
from cosmos_ray.controller.roles import Role
from cosmos_ray.data import stream
from cosmos_ray.data.order import Order as RowOrder
from cosmos_ray.protocols.batch import Batch, Inline, Row
from cosmos_ray.protocols.episodes import Order, Sight
from cosmos_ray.protocols.simulator import Case
from cosmos_ray.simulators.arena import Arena
from cosmos_ray.simulators.cases import SIMULATOR, staging_of
from cosmos_ray.simulators.pilots import GroupPilot
from tests.light_workers import Decoder, started
from tests.support import Transcriber
from tests.traffic import Traffic

pytestmark = [pytest.mark.ray, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


@pytest.fixture(scope="module")
def readers(cluster):
    with started("Reader", 2) as group:
        yield group


def share_through_here(readers, work):
    """Of the bytes that the readers read during `work`."""
    before = sum(readers.call("bytes_read", [()] * 2))
    with Traffic() as traffic:
        work()
        passed = traffic.values + traffic.wire
    return passed / (sum(readers.call("bytes_read", [()] * 2)) - before)


def test_a_simulators_pictures_go_straight_to_the_policy(readers):
    settings = SimulatorSettings(name="push", workers=1, lanes=2, max_steps=4)
    orders, pilot = [Order(n, Case(0, n), n) for n in range(2)], GroupPilot(readers)
    with started(SIMULATOR, 1, staging_of(settings, Sight(side=768))) as simulators:
        arena = Arena(simulators, settings, Transcriber())
        assert (
            share_through_here(readers, lambda: arena.play(orders, pilot, 0, lambda _: None)) < 0.05
        )


def test_sampled_frames_go_straight_to_the_next_role_unless_a_batch_carries_them(readers):
    rows = tuple(Row(key, key) for key in range(8))

    def pass_on(handle_for):
        produced = readers.produce("sample", [(range(1, 8, 2),), (range(0, 8, 2),)])
        batch = Batch(rows, tuple(handle_for(handle) for _, handle in produced))
        readers.call("read", [(batch,)] * 2)

    assert share_through_here(readers, lambda: pass_on(lambda handle: handle)) < 0.05
    assert share_through_here(readers, lambda: pass_on(lambda handle: Inline(handle.get()))) > 1


def test_decoded_frames_go_straight_from_the_loader_and_outlive_it(readers, monkeypatch):
    monkeypatch.setattr(stream, "AHEAD_BYTES", 2**22)  # less than a step
    steps = stream.Stream(None, RowOrder(16, 0, False), 4, Decoder, lambda _, indices: indices)
    batches = []

    def load_and_read():
        batches.extend(steps.prefetch(0, 4, workers=1, timeout_s=120, num_cpus=0))
        for batch in batches:
            readers.call("read", [(batch,)] * 2)

    assert share_through_here(readers, load_and_read) < 0.05
    fields = [(k, own) for batch in batches for k, own in batch.fetch(batch.rows).items()]
    assert [(key, own["frames"].max()) for key, own in fields] == [(n, n) for n in range(16)]


def test_small_rows_are_packed_once_however_many_ranks_get_them(readers):
    rows = tuple(Row(key, key) for key in range(16))
    batch = Batch(rows, tuple(Inline({row.id: {"frames": np.zeros(1000)}}) for row in rows))
    role = Role("readers", readers, None)
    with Traffic() as whole:
        role.on_all("read", batch)
    with Traffic() as dealt:
        readers.call("idle", [(share,) for share in role._deal_groups(batch)])
    assert max(whole.values, dealt.values) < 1.2 * 16 * 8000


def test_a_reward_actor_needs_no_torch():
    code = "import sys, cosmos_ray.workers.reward; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
