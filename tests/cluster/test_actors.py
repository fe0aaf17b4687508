import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import cosmos_ray
from cosmos_ray.cluster.layout import Demand, lay_out
from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.controller.plan import load_recipe, make_plan
from cosmos_ray.data import stream
from cosmos_ray.data.order import Order
from cosmos_ray.errors import Fault, RunError, UserError
from cosmos_ray.models import build_encoder
from cosmos_ray.parallel.world import World
from cosmos_ray.protocols.roles import RewardSpec
from tests import support, vision
from tests.workers.test_reward import completions

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


class Puppet:
    def __init__(self, member):
        self.member = member

    def host(self):
        self.world = World(self.member.rank, self.member.size, torch.device("cpu"))
        return self.world.host(self.member.address) if self.member.rank == 0 else None

    def add_up(self, rendezvous):
        self.world.join(rendezvous)
        total = torch.tensor([self.member.rank + 1])
        torch.distributed.all_reduce(total)
        return total.item()

    def act(self, how):
        if how == "die":
            os._exit(1)
        if how == "hang":
            time.sleep(3600)
        return self.member.rank, self.member.size, self.member.on_node


@contextmanager
def started(worker_class, *args, workers=2, cpus=0.1, **settings):
    from cosmos_ray.cluster.placement import reserve

    layout = lay_out([Demand("puppet", workers, cpus, on_gpu=False)])
    with reserve(layout, ClusterSettings(**settings)) as reservation:
        reservation.wait(progress := support.Transcriber(), progress.stop)
        group = reservation.new_group("puppet", worker_class)
        group.start(*args)()
        yield group


def test_dead_ranks_are_one_fault_without_waiting_for_the_others():
    import ray

    with started(f"{__file__}:Puppet", workers=3) as group:
        assert group.call("act", [("",)] * 3) == [(0, 3, 3), (1, 3, 3), (2, 3, 3)]
        assert {name[:8] for name in ray.util.list_named_actors()} >= {"puppet-0", "puppet-1"}
        with pytest.raises(Fault, match=r"puppet rank [12], in `act`, died.*[12] failed") as caught:
            group.call("act", [("hang",), ("die",), ("die",)])
        assert caught.value.ranks == (1, 2)


def test_ranks_meet_by_address_as_they_do_across_nodes():
    with started(f"{__file__}:Puppet") as group:
        rendezvous, _ = group.call("host", [(), ()])
        assert rendezvous.port and group.call("add_up", [(rendezvous,)] * 2) == [3, 3]


def test_a_stuck_rank_hits_the_deadline():
    with started(f"{__file__}:Puppet") as group, pytest.raises(RunError, match="puppet rank 0 did"):
        group._timeout_s = 2
        group.call("act", [("hang",), ("",)])


def test_pitfall_27_an_oversized_run_fails_at_once(recipe):
    with pytest.raises(UserError, match=r"short of [\d.]+ CPU(.|\n)*trainer: 9000 workers"):
        cosmos_ray.train(recipe, ["trainer.workers=9000", "cluster.placement_timeout_s=3600"])


def test_a_busy_cluster_is_waited_for_only_so_long():
    import ray

    cores = int(ray.cluster_resources()["CPU"])
    busy = pytest.raises(UserError, match=r"placement_timeout_s=1\. The cluster is busy")
    with started(f"{__file__}:Puppet", workers=1), busy:
        started("unused", workers=1, cpus=cores, placement_timeout_s=1).__enter__()


def test_pitfall_31_and_32_rewards_inside_a_real_actor():
    functions = ["math", f"{support.REWARDS}:with_alarm", f"{support.REWARDS}:endless_on_loop"]
    spec = RewardSpec(RewardSettings(timeout_s=8), tuple(RewardTerm(function=f) for f in functions))
    with started("cosmos_ray.workers.reward:RewardWorker", spec, 9, workers=1) as group:

        def score(text):
            (scores,) = group.call("score", [(completions(text, reference="0.5"), 1, set())])
            return scores[0]

        assert score("loop").timed_out
        assert score(r"\boxed{\frac{1}{2}}").terms == dict.fromkeys(
            ["math", "with_alarm", "endless_on_loop"], 1.0
        )


@pytest.mark.slow
def test_ray_data_decodes_the_same_steps_in_order_and_a_bad_file_waits_for_its_own(
    vlm, tmp_path, monkeypatch
):
    chats = vision.chats(tmp_path)
    rows = [{"messages": chat} for chat in [chats[5], *chats[:5] * 3]]  # first, the only video
    recipe = support.write_recipe(tmp_path, vlm("qwen3_vl"), rows, "sft")
    loaded = load_recipe(recipe)
    training = make_plan(loaded, tmp_path / "spool", support.Transcriber()).data.training
    encoder = partial(build_encoder, loaded.model, loaded.data)
    steps = stream.Stream(training, Order(len(rows), 0, False), 3, encoder)

    def contents(batch):
        rows = batch.fetch(batch.rows).values()
        pixels = [f["media"].tensors["pixel_values"] for f in rows if "media" in f]
        return batch.rows, [each.tobytes() for each in pixels + [f["prompt_ids"] for f in rows]]

    expected = list(map(contents, steps.read(1, 5)))
    (tmp_path / "d.mp4").write_bytes(b"no video")
    monkeypatch.setattr(stream, "WINDOW_STEPS", 4)
    unpack, threads = stream._unpacked, set()
    monkeypatch.setattr(
        stream, "_unpacked", lambda row: threads.add(threading.current_thread()) or unpack(row)
    )
    ahead = steps.prefetch(1, 8, workers=2, timeout_s=300, num_cpus=0)
    assert [contents(next(ahead)) for _ in range(5)] == expected
    assert threads == {threading.current_thread()}  # another would race this one's imports
    with pytest.raises(UserError, match=r"rows\.jsonl.*cannot decode the video"):
        next(ahead)


@pytest.mark.slow
def test_the_command_joins_an_existing_cluster_and_leaves_it_running(recipe, tmp_path):
    import ray

    address, jobs = ray.get_runtime_context().gcs_address, len(ray._private.state.jobs())
    command = [sys.executable, "-m", "cosmos_ray", "train", recipe, f"cluster.address={address}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "step    3/3" in done.stdout, done.stderr
    assert len(ray._private.state.jobs()) == jobs + 1
    assert (tmp_path / "run" / "export" / "model.safetensors").is_file()
