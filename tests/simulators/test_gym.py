import sys

import numpy as np
import pytest

from cosmos_ray.errors import UserError
from cosmos_ray.protocols.simulator import Case, Step
from cosmos_ray.simulators.gym import IMAGE, STATE, Gym

gymnasium = pytest.importorskip("gymnasium")

TOYS = """
import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(
        at=spaces.Box(-9, 9, (1, 1)),
        eye=spaces.Box(0, 255, (3, 4, 5), np.uint8),
        lamp=spaces.Discrete(2),
    )

    def __init__(self, goal=2, flag="is_success", screen=True):
        self.goal, self.flag, self.screen, self.frames = goal, flag, screen, 0

    def reset(self, seed=None, options=None):
        self.at = 0
        return self.look(), {}

    def step(self, action):
        self.at += action
        there = self.at == self.goal
        return self.look(), action, there, False, {self.flag: there}

    def look(self):
        eye = np.arange(60, dtype=np.uint8).reshape(3, 4, 5)
        return {"lamp": 1, "eye": eye, "at": np.float32([[self.at]])}

    def render(self):
        if not self.screen:
            raise gymnasium.error.DependencyNotInstalled("no screen")
        self.frames += 1
        return np.full((2, 2, 3), self.frames, np.uint8)

    def demonstrate(self):
        return int(np.sign(self.goal - self.at))


class Echo(gymnasium.Env):
    action_space = spaces.Box(np.float32([[0, -1]]), np.float32([[1, 5]]))
    observation_space = spaces.Box(-9, 9, (1, 2))

    def reset(self, seed=None, options=None):
        return np.zeros((1, 2)), {}

    def step(self, action):
        assert action in self.action_space
        return action, 0, False, False, {}


class Grey(Echo):
    observation_space = spaces.Box(0, 255, (2, 4), np.uint8)

    def reset(self, seed=None, options=None):
        return np.arange(8, dtype=np.uint8).reshape(2, 4), {}


class Keys(Echo):
    action_space = spaces.MultiBinary(3)
"""


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    file = tmp_path_factory.mktemp("gym") / "toys.py"
    file.write_text(TOYS)
    return file


def started(id, start=0, **args):
    simulator = Gym(id, **args)
    simulator.reset(Case(0, start))
    return simulator


def play(simulator, command):
    steps = [simulator.step(command)]
    while not (steps[-1].ended or steps[-1].truncated):
        steps.append(simulator.step(command))
    return steps


def test_an_episode_is_gymnasiums_own_whatever_came_before():
    simulator, stock = started("CartPole-v1", prompt="balance"), gymnasium.make("CartPole-v1")
    play(simulator, np.array([1, 0]))
    simulator.reset(Case(0, 7))
    seen, ended = stock.reset(seed=7)[0], False
    while not ended:
        view = simulator.observe([STATE], 64)
        assert view.keys() == {"prompt", STATE} and view["prompt"] == "balance"
        assert view[STATE].tolist() == seen.tolist()
        seen, reward, ended, _, _ = stock.step(1)
        assert simulator.step(np.array([-0.2, 0.1])) == Step(reward, False, ended, False)
    assert not hasattr(simulator, "demonstrate")


@pytest.mark.parametrize(("enough", "success"), [(None, False), (-1000, True), (-0.001, False)])
def test_a_return_is_judged_at_the_end(enough, success):
    simulator = started("Pendulum-v1", max_episode_steps=3, success_return=enough)
    outcomes = [(step.success, step.ended, step.truncated) for step in play(simulator, np.zeros(1))]
    assert outcomes == [(False, False, False)] * 2 + [(success, False, True)]


@pytest.mark.parametrize(("steps", "success"), [(110, True), (111, False)])
def test_the_registered_threshold_is_the_default(steps, success):
    simulator = started("MountainCar-v0", max_episode_steps=steps)  # -1 a step; -110 is enough
    assert play(simulator, np.array([0, 1, 0]))[-1].success == success


@pytest.mark.parametrize("flag", ["success", "is_success"])
def test_a_class_in_a_file_demonstrates_and_tells_of_success(toys, flag):
    simulator = started(f"{toys}:Walk", goal=-2, flag=flag, success_return=100)
    assert simulator.demonstrate().tolist() == [1, 0, 0] and simulator.fps == 5
    steps = [simulator.step(simulator.demonstrate()) for _ in range(2)]
    assert steps == [Step(-1.0), Step(-1.0, success=True, ended=True)]


def test_a_dict_becomes_cameras_and_a_state(toys):
    simulator = started(f"{toys}:Walk")
    assert (simulator.cameras, simulator.sensors) == ((IMAGE, "observation/eye"), (STATE,))
    before = simulator.observe([IMAGE], 64)[IMAGE]
    simulator.step(np.array([0, 0, 1]))
    view = simulator.observe(["observation/eye", STATE], 64)
    assert view[STATE].tolist() == [1, 0, 1] and view[STATE].dtype == np.float32
    assert view["observation/eye"].shape == (4, 5, 3)
    assert view["observation/eye"][1, 2].tolist() == [7, 27, 47]
    assert (simulator.observe([IMAGE], 64)[IMAGE] == before + 1).all()  # no frame in between


def test_a_lone_picture_is_the_camera(toys):
    simulator = started(f"{toys}:Grey")
    assert (simulator.cameras, simulator.sensors) == ((IMAGE,), ())
    assert simulator.observe([IMAGE], 64)[IMAGE][1, 2].tolist() == [6, 6, 6]


def test_what_cannot_render_has_no_such_camera(toys):
    assert Gym(f"{toys}:Walk", screen=False).cameras == ("observation/eye",)
    assert Gym(f"{toys}:Echo").cameras == Gym("CartPole-v1", render_mode=None).cameras == ()


def test_commands_are_clipped(toys):
    simulator = started(f"{toys}:Echo")
    simulator.step(np.array([3.0, -4.0]))
    assert simulator.observe([STATE], 64)[STATE].tolist() == [1, -1]


def test_a_module_may_register_the_id():
    simulator = started("gymnasium.envs.toy_text:FrozenLake-v1", render_mode=None)
    assert simulator.observe([STATE], 64)[STATE].tolist() == [1] + [0] * 15


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda toys: Gym("CartPol-v1"), "CartPole"),
        (lambda toys: Gym("no_such_module:Toy-v0"), "no_such_module"),
        (lambda toys: Gym("CartPole-v1", colour=1), "colour"),
        (lambda toys: Gym("CartPole-v1", success_return="high"), "success_return"),
        (lambda toys: Gym(f"{toys}:Wal"), "Did you mean Walk"),
        (lambda toys: Gym(f"{toys}:Keys"), "a Box or a Discrete"),
        (lambda toys: Gym("CartPole-v1").reset(Case(1, 0)), "its task is 0"),
        (lambda toys: started("CartPole-v1").step(np.zeros(7)), r"2 numbers.*\[7\]"),
        (lambda toys: started("CartPole-v1").step(np.array([0, np.nan])), "not finite"),
    ],
)
def test_mistakes_are_named(toys, mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(toys)


def test_a_missing_gymnasium_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(UserError, match=r"\[gym\]"):
        Gym("CartPole-v1")
