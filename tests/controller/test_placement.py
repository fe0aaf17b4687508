"""Engines apart from the trainer, which get its weights by a broadcast, and split ones."""

import os
import signal
import threading
import time
from dataclasses import replace

import psutil
import pytest
import torch
import torch.distributed as dist

from cosmos_ray.config.sampling import RolloutSettings
from cosmos_ray.controller.driver import dry_run
from cosmos_ray.controller.plan import layout_for, load_recipe
from cosmos_ray.errors import UserError
from cosmos_ray.parallel.world import Rendezvous, World
from cosmos_ray.workers import weight_sync
from cosmos_ray.workers.channel import Channel, Invitation
from cosmos_ray.workers.publisher import Publisher
from tests import support, world
from tests.controller.test_recovery import contents, pids
from tests.policies import practise
from tests.support import Transcriber, in_actors, train

SEPARATE = "rollout.placement=separate"


@pytest.mark.runs
@pytest.mark.parametrize(
    "engine", ["token", *(pytest.param(e, marks=pytest.mark.slow) for e in ("flow", "policy"))]
)
def test_a_broadcast_trains_to_the_same_bits(engine, tmp_path, monkeypatch, request):
    def run(name, *more):
        fixture = request.getfixturevalue
        if engine == "policy":
            return practise(fixture("pusher"), tmp_path / name, *more)
        if engine == "token":
            recipe, own = fixture("recipe"), "rl.staleness=1"
        else:
            recipe = world.write_world_recipe(tmp_path, fixture("cosmos3")("edge"), "nft")
            own = "rl.old.update_every=1"
        return train(recipe, own, f"job.output_dir={tmp_path / name}", *more).output_dir

    monkeypatch.setattr(weight_sync, "BUCKET_BYTES", 40_000)
    shared = run("shared")
    monkeypatch.delattr(Publisher, "weight_bucket")
    assert support.recorded(run("separate", SEPARATE)) == support.recorded(shared)


def move_weights(team, algorithm, rows):
    """Returns the gap that an engine would show, had it missed this."""
    batch, _ = algorithm.collect(team, rows, 1)
    algorithm.update(team, batch, 1)
    return support.sampler_gap(team, batch)


def in_small_buckets(worker):
    weight_sync.BUCKET_BYTES = 40_000
    worker._senders.clear()


def strike_at_a_bucket(worker, pid, number):
    """When the trainer and the other engines are in the broadcast of the third."""
    expect, calls = worker.expect_bucket, []

    def struck(*arguments):
        calls.append(None)
        if len(calls) < 3:
            return expect(*arguments)
        worker.channel_outcome = lambda *_: (time.sleep(0.2), os.kill(pid, number))

    if os.getpid() == pid:
        worker.expect_bucket = struck


@pytest.fixture(scope="module")
def apart(cluster, tiny_model, tmp_path_factory):
    recipe = support.write_recipe(tmp_path_factory.mktemp("apart"), tiny_model, rows=2)
    overrides = [SEPARATE, "rollout.workers=2", "cluster.max_restarts=9", "rl.optimizer.lr=0.001"]
    with support.started_team(recipe, *overrides, on_ray=True) as (team, algorithm):
        in_actors(team.trainer(), in_small_buckets)
        yield team, algorithm, support.encoded(recipe)


@pytest.mark.ray
@pytest.mark.parametrize(
    ("when", "number"),
    [
        ("during", signal.SIGKILL),
        pytest.param("before", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("before it connects", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("before sampling", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("during", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
def test_pitfall_26_a_lost_engine_costs_a_new_one_and_a_new_broadcast(apart, when, number):
    team, algorithm, rows = apart
    engines, trainer = team.rollout(), pids(team.trainer())
    (victim, other), before = pids(engines), team._link.restarts.by_role.total()
    assert move_weights(team, algorithm, rows) > 0.01
    if when == "before sampling":
        team.publish(1)
    if when == "before it connects":
        engines.delivery.reset()
        in_actors(engines, lambda worker: die_when_expecting(worker, victim))
    elif when == "during":
        in_actors(engines, lambda worker: strike_at_a_bucket(worker, victim, number))
    else:
        os.kill(victim, number)
    if number == signal.SIGSTOP:  # a short deadline, but not for the new engine's start
        wait = engines.group._wait

        def impatient(method, references):
            engines.group._timeout_s = 5 if method == "channel_outcome" else 300
            return wait(method, references)

        engines.group._wait = impatient
    if when != "before sampling":
        team.publish(1)
    batch, _ = algorithm.collect(team, rows, 2)
    new, survivor = pids(engines)
    assert survivor == other and new != victim and pids(team.trainer()) == trainer
    assert team._link.restarts.by_role.total() == before + 1
    assert {row.engine for row in batch.rows} == {0, 1} and support.sampler_gap(team, batch) < 1e-4
    for role in (engines, team.trainer()):
        for sockets in in_actors(role, lambda _: psutil.Process().net_connections()):
            assert {s.laddr.ip for s in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    if number == signal.SIGSTOP:
        assert not psutil.pid_exists(victim) or psutil.Process(victim).status() == "zombie"


def die_when_expecting(worker, pid):
    if os.getpid() == pid:
        worker.expect_bucket = lambda *_: os.kill(pid, signal.SIGKILL)


@pytest.mark.ray
@pytest.mark.slow
def test_a_split_engine_gets_each_prompt_once_and_is_replaced_whole(cluster, tiny_model, tmp_path):
    class Unrefused(RolloutSettings):
        """Transformers' engine splits nothing, but runs on a CPU."""

        def engine_on(self, device):
            return "transformers"

    path = support.write_recipe(tmp_path, tiny_model, rows=3)
    rows, recipe = support.encoded(path), load_recipe(path)
    with support.started_team(recipe) as (team, algorithm):
        whole, _ = algorithm.collect(team, rows, 1)
    split = {"workers": 4, "tensor_parallel_size": 2, "placement": "separate", "cpus": 0.05}
    recipe = recipe.model_copy(update={"rollout": Unrefused(**recipe.rollout.model_dump() | split)})

    def partners(_):
        dist.all_gather_object(found := [None, None], os.getpid())
        return found

    with support.started_team(recipe, on_ray=True) as (team, algorithm):
        before = pids(team.rollout())
        os.kill(before[3], signal.SIGKILL)
        batch, _ = algorithm.collect(team, rows, 1)
        after = pids(team.rollout())
        assert after[:2] == before[:2] and not {*after[2:]} & {*before}
        assert in_actors(team.rollout(), partners) == [after[:2]] * 2 + [after[2:]] * 2
        assert [group[0].engine for group in batch.groups()] == [0, 2, 0]
        assert [(replace(row, engine=0), ids) for row, ids in contents(batch)] == contents(whole)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cluster.device=cpu rollout.tensor_parallel_size=2", "needs vLLM on GPUs"),
        ("rollout.engine=transformers rollout.tensor_parallel_size=2", "needs vLLM on GPUs"),
        (f"{SEPARATE} rollout.workers=3 rollout.tensor_parallel_size=2", "a multiple of"),
        (f"{SEPARATE} rollout.workers=3 rollout.tensor_parallel_size=3", "cannot be split 3 ways"),
        ("rollout.workers=3", "Or set rollout.placement=separate"),
    ],
)
def test_a_dry_run_refuses(recipe, overrides, message):
    loaded = load_recipe(recipe, ["cluster.device=cuda", *overrides.split()])
    with pytest.raises(UserError, match=message):
        dry_run(loaded, Transcriber(), config_only=False)


@pytest.mark.gpu
def test_nccl_connects_broadcasts_and_aborts():
    card, others = torch.device("cuda", 0), set(threading.enumerate())
    channel = Channel(World(0, 1, card), Invitation(Rendezvous(file="unused"), 1, "nccl", 60))
    for _ in range(2):
        channel.broadcast(torch.ones(2**20, dtype=torch.uint8, device=card))
        assert channel.outcome(60) is True
    channel.close()
    for thread in set(threading.enumerate()) - others:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.gpu
@pytest.mark.parametrize(("engine", "ways"), [("native", 1), ("vllm", 1), ("vllm", 2)])
def test_an_engine_takes_a_broadcast_on_one_card(cluster, tmp_path, engine, ways):
    """Over gloo, since NCCL refuses two ranks on a card. Then one of its ranks is killed."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    model = support.write_model(tmp_path / "model", **shape)
    path = support.write_recipe(tmp_path, model, rows=2)
    overrides = ["cluster.device=cuda", "trainer.compile=false", "rl.optimizer.lr=0.002"]
    overrides += ["rollout.gpu_memory_utilization=0.06", f"rollout.engine={engine}"]
    layout = layout_for(load_recipe(path, overrides), "cuda")
    gloo = {"env_vars": {"COSMOS_RAY_GPU_BACKEND": "gloo"}}
    for role, count in (("trainer", 1), ("rollout", ways)):
        slot = replace(layout.slots[role][0], cpus=0.1, gpus=0.25, runtime_env=gloo)
        layout.slots[role] = [slot] * count
    overrides += [SEPARATE, f"rollout.workers={ways}", f"rollout.tensor_parallel_size={ways}"]
    with support.started_team(path, *overrides, on_ray=True, layout=layout) as (team, algorithm):
        rows = support.encoded(path)
        for step in (1, 2):
            stale_gap = move_weights(team, algorithm, rows)
            if step == 2:
                os.kill(pids(team.rollout())[-1], signal.SIGKILL)
            team.publish(step)
            assert support.sampler_gap(team, algorithm.collect(team, rows, 2)[0]) < stale_gap / 4
