import asyncio
import site
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cosmos_ray.cluster.group import LocalGroup
from cosmos_ray.cluster.layout import lay_out
from cosmos_ray.config.sections import ClusterSettings
from cosmos_ray.config.simulator import SimulatorSettings
from cosmos_ray.errors import RunError, UserError
from cosmos_ray.protocols.episodes import Answer, Order, Pilot, Sight, Staging, views_of
from cosmos_ray.protocols.simulator import Case
from cosmos_ray.simulators.arena import Arena
from cosmos_ray.simulators.cases import SIMULATOR, demand_of
from tests.policies import COUNTER
from tests.support import Transcriber
from tests.user_simulators import noted

STATE, IMAGE = "observation/state", "observation/image"


class Steady(Pilot):
    """Two steps for each look, at a pace that follows from the episode."""

    def __init__(self, pace=lambda episode: 1.0):
        self.pace, self.batches = pace, []

    async def decide(self, cohort, looks):
        self.batches.append((cohort, [(look.episode, look.turn) for look in looks]))
        seen = [float(view[STATE].ravel()[-1]) for view in views_of(looks)]
        paces = [self.pace(look.episode) for look in looks]
        return [Answer(np.full((2, 1), pace), own) for pace, own in zip(paces, seen, strict=True)]


class Several:
    """Workers in this process, whose answers arrive after as many turns of the loop as `delays`."""

    def __init__(self, size, staging, delays=(0,)):
        self.size, self._delays, self._calls = size, delays, 0
        self._groups = [LocalGroup(SIMULATOR) for _ in range(size)]
        for group in self._groups:
            group.start(staging)

    async def ask(self, rank, method, args, timeout_s=None):
        self._calls += 1
        for _ in range(self._delays[self._calls % len(self._delays)]):
            await asyncio.sleep(0)
        return await self._groups[rank].ask(0, method, args)


def staging(log, keys=(STATE,), kind=COUNTER, history=1, **args):
    return Staging(kind, {"log": str(log), **args}, 12, Sight(keys[1:], keys[:1], 16, history))


def orders_for(tasks, starts, **more):
    cases = [Case(task, start) for start in range(starts) for task in range(tasks)]
    return [Order(at, case, 0, **more) for at, case in enumerate(cases)]


def played(group, orders, pilot=None, batch_size=0, progress=None, **simulator):
    arena = Arena(group, SimulatorSettings(name=COUNTER, **simulator), progress or Transcriber())
    done = []
    lost = arena.play(orders, pilot or Steady(), batch_size, done.append)
    return sorted(done, key=lambda episode: episode.order.id), lost


@settings(max_examples=25)
@given(
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(0, 5),
    st.lists(st.sampled_from([-3.0, 0.0, 0.5, 1.0, 9.0]), min_size=1, max_size=5),
)
def test_pitfall_38_any_policy_and_worker_count_visits_the_same_cases_once_each(
    tmp_path_factory, workers, lanes, batch_size, paces
):
    log, orders = tmp_path_factory.mktemp("arena") / "log", orders_for(2, 5)
    pilot = Steady(lambda episode: paces[episode % len(paces)])
    done, lost = played(Several(workers, staging(log)), orders, pilot, batch_size, lanes=lanes)
    assert Counter(noted(log, "reset")) == {(t, s): 1 for t in range(2) for s in range(5)}
    assert [episode.order for episode in done] == orders and not lost
    for episode in done:
        pace, needed = pilot.pace(episode.order.id), 3 + episode.order.case.start
        steps = min(np.ceil(needed / pace), 12) if pace > 0 else 2 if pace else 12
        assert (episode.last.steps, episode.last.success) == (steps, pace * steps >= needed)


def test_who_shares_a_batch_does_not_depend_on_which_simulator_is_quicker(tmp_path):
    def batches(delays):
        group, pilot = Several(3, staging(tmp_path / "log"), delays), Steady()
        played(group, orders_for(2, 7), pilot, lanes=2)
        return pilot.batches

    even, uneven = batches((0,)), batches((0, 40, 0, 0, 7))
    assert even != uneven and sorted(even) == sorted(uneven)
    assert max(len(looks) for _, looks in even) == 3


def test_simulators_step_while_the_policy_thinks_about_other_episodes(tmp_path):
    class Brooding(Steady):
        async def decide(self, cohort, looks):
            while cohort == 0 and (3, 2) not in [x for _, each in self.batches for x in each]:
                await asyncio.sleep(0)
            return await super().decide(cohort, looks)

    pilot = Brooding()
    done, _ = played(Several(1, staging(tmp_path / "log")), orders_for(1, 4), pilot, lanes=4)
    assert [cohort for cohort, _ in pilot.batches[:4]] == [1, 1, 1, 0] and len(done) == 4


@pytest.mark.parametrize(("keys", "renders"), [((STATE,), 0), ((STATE, IMAGE), 2)])
def test_a_camera_is_drawn_only_when_the_policy_looks(tmp_path, keys, renders):
    log = tmp_path / "log"
    (episode,), _ = played(Several(1, staging(log, keys)), orders_for(1, 1))
    assert (episode.last.steps, len(noted(log, "render"))) == (3, renders)


def test_a_film_reuses_the_policys_pictures_and_adds_the_last(tmp_path):
    log = tmp_path / "log"
    (episode,), _ = played(Several(1, staging(log, (STATE, IMAGE))), orders_for(1, 1, filmed=True))
    assert episode.kept("film")[:, 0, 0, 0].tolist() == [0, 40, 60]
    assert len(noted(log, "render")) == 3


@pytest.mark.parametrize(
    ("pace", "limit", "values", "truncated"),
    [
        (1.0, None, [0, 2], False),
        (-3.0, None, [0], False),
        (0.125, None, [0, 0.25, 0.5, 0.75, 1, 1.25, 1.5], True),
        (0.5, 3, [0, 1, 1.5], True),
        (1.0, 3, [0, 2, 3], True),
    ],
    ids=["success", "failure", "our limit", "its limit", "success that is judged at its limit"],
)
def test_only_a_time_limit_earns_a_last_look(tmp_path, pace, limit, values, truncated):
    group = Several(1, staging(tmp_path / "log", limit=limit))
    (episode,), _ = played(group, orders_for(1, 1, looks_last=True), Steady(lambda _: pace))
    assert (episode.values, episode.last.truncated) == (values, truncated)
    assert len(episode.rewards) == len(values) - truncated


def test_a_policy_with_a_history_sees_the_steps_between_its_looks(tmp_path):
    class Remembering(Steady):
        async def decide(self, cohort, looks):
            seen.append(views_of(looks)[0][STATE].ravel().tolist())
            return await super().decide(cohort, looks)

    seen, orders = [], [Order(0, Case(0, 2), 0), Order(1, Case(0, 0), 0)]
    played(Several(1, staging(tmp_path / "log", history=3)), orders, Remembering())
    assert seen == [[0], [0, 1, 2], [2, 3, 4], [0], [0, 1, 2]]


@pytest.mark.parametrize("fault", ["raise", "nan"])
def test_an_error_costs_its_own_episode_a_second_try_and_is_no_failure(tmp_path, fault):
    group = Several(1, staging(log := tmp_path / "log", faults={"1": fault}))
    done, lost = played(group, orders_for(1, 3), lanes=3)
    assert [(each.last.success, each.last.steps) for each in done] == [(True, n) for n in (3, 4, 5)]
    assert not lost and noted(log, "reset") == [(0, 0), (0, 1), (0, 2), (0, 1)]


def test_a_case_that_always_errs_is_given_up_and_told_apart(tmp_path):
    group = Several(2, staging(log := tmp_path / "log", faults={"1": "raise"}, once=False))
    done, (lost,) = played(group, orders_for(1, 3), retries=3)
    assert [each.order.id for each in done] == [0, 2] and len(noted(log, "strike")) == 4
    assert lost.order.case == Case(0, 1) and "OSError: the physics broke" in lost.last.error


def test_a_simulator_that_never_finishes_an_episode_ends_the_run_early(tmp_path):
    faults = dict.fromkeys(map(str, range(100)), "raise")
    group = Several(1, staging(log := tmp_path / "log", faults=faults))
    with pytest.raises(RunError, match=r"lost 7 episodes running: OSError: the physics broke"):
        played(group, orders_for(1, 100))
    assert len(noted(log, "reset")) == 7


def test_a_key_that_the_simulator_lacks_is_the_users_mistake(tmp_path):
    with pytest.raises(UserError, match=r"no observation/stat\. Did you mean observation/state"):
        played(Several(1, staging(tmp_path / "log", ("observation/stat",))), orders_for(1, 1))


@contextmanager
def actors(stage, **simulator):
    from cosmos_ray.cluster.placement import reserve

    layout = lay_out([demand_of(SimulatorSettings(name=COUNTER, **simulator))])
    with (
        reserve(layout, ClusterSettings()) as reservation,
        closing(reservation.new_group("simulator", SIMULATOR)) as group,
    ):
        group.start(stage)()
        yield group


@pytest.mark.ray
def test_a_killed_or_hung_simulator_is_replaced_and_loses_no_case(cluster, tmp_path):
    stage = staging(log := tmp_path / "log", faults={"1": "crash", "6": "hang"})
    with actors(stage) as group:
        done, lost = played(
            group, orders_for(1, 9), None, 0, said := Transcriber(), lanes=2, timeout_s=6
        )
    assert [(each.last.success, each.last.steps) for each in done] == [
        (True, 3 + n) for n in range(9)
    ]
    assert not lost and sorted(noted(log, "strike")) == [(0, 1), (0, 6)]
    assert "died" in said.text and "did not answer within 6 s" in said.text


@pytest.mark.ray
@pytest.mark.slow
def test_a_case_that_always_crashes_takes_no_other_with_it(cluster, tmp_path):
    with actors(staging(tmp_path / "log", faults={"1": "crash"}, once=False), workers=1) as group:
        done, lost = played(group, orders_for(1, 4), lanes=4)
    assert [[each.order.id for each in own] for own in (done, lost)] == [[0, 2, 3], [1]]


@pytest.mark.ray
def test_a_simulator_runs_in_a_python_environment_of_its_own(cluster, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "own"], check=True)
    (packages,) = (tmp_path / "own/lib").glob("python*/site-packages")
    (packages / "ray_and_numpy.pth").write_text(site.getsitepackages()[0])
    (packages / "only_over_there.py").write_text("FPS = 7")
    for heavy in ("torch", "pydantic", "s3fs", "transformers"):
        (packages / f"{heavy}.py").write_text("raise ImportError('not in this environment')")
    stage = staging(tmp_path / "log", kind=COUNTER.replace("Counter", "Isolated"))
    with pytest.raises(UserError, match="No module named 'only_over_there'"):
        Arena(Several(1, stage), SimulatorSettings(name=COUNTER), Transcriber()).describe()
    own = {"py_executable": str(tmp_path / "own/bin/python")}
    with actors(stage, workers=1, runtime_env=own) as group:
        assert Arena(group, SimulatorSettings(name=COUNTER), Transcriber()).describe().fps == 7
        assert [each.last.steps for each in played(group, orders_for(1, 2))[0]] == [3, 4]
    (packages / "ray.py").write_text("raise ImportError('no Ray here')")
    with pytest.raises(UserError, match="cannot run the actors: ImportError: no Ray here"):
        actors(stage, workers=1, runtime_env=own).__enter__()
