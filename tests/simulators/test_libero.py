import importlib.util
import json
import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest

from cosmos_ray import hub
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.protocols.simulator import Case, Step
from cosmos_ray.simulators import SUITES
from cosmos_ray.simulators.libero import assets, graphics
from cosmos_ray.simulators.libero.simulator import OBJECTS, STATE, Libero
from cosmos_ray.simulators.libero.tasks import tasks_of
from tests.libero_support import libero_assets

LIBERO = [name for name in SUITES if name.startswith("libero")]
SIDE = 96
PEER = os.path.join(os.path.dirname(__file__), "..", "benchmarks", "peer_libero.py")


def libero(suite, **args):
    return closing(Libero(suite, libero_assets(), **args))


@pytest.fixture(scope="module")
def spatial():
    with libero("libero_spatial") as simulator:
        yield simulator


@contextmanager
def stock_episode(suite, case):
    """A new stock environment, and its first observation."""
    from tests.benchmarks.peer_libero import Stock

    task = tasks_of(suite)[case.task]
    stock = Stock(str(task.problem), SIDE)
    with closing(stock.env):
        try:
            yield stock.env, stock.reset(case.start, task.starts()[case.start])
        finally:
            stock.env.sim._render_context_offscreen.gl_ctx.make_current()


def assert_as_stock(simulator, suite, case, commands, filmed):
    """Compares the numbers after every command, and the pixels after those in `filmed`."""
    from tests.benchmarks.peer_libero import view_of

    def look(number):
        cameras = simulator.cameras if number in filmed else ()
        return simulator.observe([*cameras, OBJECTS], SIDE)

    simulator.reset(case)
    views, successes = [look(0)], []
    for number, command in enumerate(commands, 1):
        successes.append(simulator.step(command).success)
        views.append(look(number))
    with stock_episode(suite, case) as (env, seen):
        for number, view in enumerate(views):
            if number:
                seen, _, success, _ = env.step(commands[number - 1].tolist())
                assert success == successes[number - 1]
            poses = [
                seen[f"{name}_{of}"] for name in env.env.objects_dict for of in ("pos", "quat")
            ]
            expected = view_of(seen) | {OBJECTS: np.concatenate(poses).astype(np.float32)}
            for key in view.keys() - {"prompt"}:
                np.testing.assert_array_equal(view[key], expected[key], f"{key} at {number}")
        assert simulator._scene.data.qpos.tolist() == env.sim.data.qpos.tolist()


def wander(steps, seed=0):
    """Commands that keep a direction for a while, some of them out of bounds."""
    moves = np.random.default_rng(seed).uniform(-1.2, 1.2, (steps, 7)) * [1, 1, 1, 0.4, 0.4, 0.4, 1]
    return moves.astype(np.float32).repeat(4, axis=0)[:steps]


def demonstration(simulator, case, limit=220):
    """The commands, or None if they did not reach the goal."""
    simulator.reset(case)
    commands = []
    while len(commands) < limit:
        commands.append(simulator.demonstrate())
        if (step := simulator.step(commands[-1])) != Step():
            assert step == Step(1.0, success=True, ended=True)
            return commands
    return None


@pytest.mark.parametrize("suite", LIBERO)
def test_the_catalogue_counts_liberos_files(suite):
    libero_assets()
    tasks = tasks_of(suite)
    assert len(tasks) == SUITES[suite].tasks and all(task.problem.is_file() for task in tasks)
    assert len(tasks[-1].starts()) == SUITES[suite].starts


def test_a_prompt_leaves_out_the_scene():
    libero_assets()
    assert tasks_of("libero_10")[2].language == "turn on the stove and put the moka pot on it"
    assert tasks_of("libero_90")[0].language == "close the top drawer of the cabinet"
    with pytest.raises(UserError, match="Did you mean libero_goal"):
        Libero("libero_gaol")


def test_a_missing_libero_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"\[libero\]"):
        Libero("libero_spatial")


def test_assets_come_from_the_argument_then_the_variable_then_the_hub(monkeypatch, tmp_path):
    folder = libero_assets()
    (tmp_path / "assets").symlink_to(folder)
    monkeypatch.setenv(assets.VARIABLE, str(tmp_path))
    assert (assets.find_assets(folder), assets.find_assets(None)) == (folder, tmp_path / "assets")
    with pytest.raises(UserError, match=r"simulator\.args\.assets: .*scenes does not hold"):
        assets.find_assets(folder / "scenes")

    def download(name, key, **selection):
        raise UserError(f"{name} is no {selection['repo_type']} here.")

    monkeypatch.delenv(assets.VARIABLE)
    monkeypatch.setattr(hub, "download", download)
    with pytest.raises(UserError, match=f"lerobot/libero-assets is no dataset.*{assets.VARIABLE}"):
        Libero("libero_spatial")


@pytest.mark.parametrize(
    ("named", "card", "chosen"),
    [("", False, "osmesa"), ("", True, "egl"), ("OSMesa", True, "osmesa"), ("egl", False, "egl")],
)
def test_the_backend_follows_the_card(monkeypatch, named, card, chosen):
    monkeypatch.setenv("MUJOCO_GL", named)
    monkeypatch.delenv("PYOPENGL_PLATFORM", raising=False)
    monkeypatch.setattr(graphics, "_CARD", "/dev/null" if card else "/dev/null/none")
    monkeypatch.setattr(graphics, "_loads", lambda file: True)
    assert graphics.backend() == chosen


@pytest.mark.parametrize(("backend", "package"), [("osmesa", "libosmesa6"), ("egl", "libegl1")])
def test_a_missing_library_names_its_package(monkeypatch, backend, package):
    monkeypatch.setattr(graphics, "_loads", lambda file: False)
    with pytest.raises(UserError, match=f"apt-get install {package}"):
        graphics.require(backend)


@pytest.mark.runs
def test_after_another_task_and_episode_states_and_pixels_are_stocks(spatial):
    for case in (Case(0, 1), Case(4, 1)):  # task 4 draws how far its drawer is open
        spatial.reset(case)
        spatial.step(np.ones(7))
    assert_as_stock(spatial, "libero_spatial", Case(4, 3), wander(6), filmed={0, 3, 6})


@pytest.mark.runs
def test_the_script_puts_the_bowl_on_the_plate(spatial):
    spatial.reset(Case(0, 2))
    first = spatial.observe(spatial.cameras, 64)
    np.random.seed(1)
    assert demonstration(spatial, Case(0, 2))
    assert np.random.random() == np.random.RandomState(1).random()
    last = spatial.observe([spatial.cameras[1], OBJECTS], 64)
    assert last.keys() == {"prompt", STATE, OBJECTS, "observation/wrist_image"}
    assert last["prompt"].startswith("pick up the black bowl between the plate and the ramekin")
    bowl, *_, plate = last[OBJECTS].reshape(-1, 7)[:, :3]
    assert np.linalg.norm(bowl - plate) < 0.04
    picture = last["observation/wrist_image"]
    assert (picture.shape, picture.dtype, picture.flags.c_contiguous) == ((64, 64, 3), "u1", True)
    assert (picture != first["observation/wrist_image"]).mean() > 0.5
    spatial.reset(Case(0, 2))
    np.testing.assert_equal(spatial.observe(spatial.cameras, 64), first)


@pytest.mark.runs
def test_an_instability_raises_and_the_next_episode_is_sound(spatial, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    spatial.reset(Case(0, 0))
    first = spatial.observe([OBJECTS], SIDE)
    spatial._scene.data.qfrc_applied[-1] = 1e30
    with pytest.raises(FloatingPointError, match="unstable"):
        spatial.step(np.zeros(7))
    spatial.reset(Case(0, 0))
    np.testing.assert_equal(spatial.observe([OBJECTS], SIDE), first)
    assert not list(tmp_path.iterdir())


@pytest.mark.runs
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda simulator: simulator.reset(Case(10, 0)), "no task 10: choose from 0 to 9"),
        (lambda simulator: simulator.reset(Case(-1, 0)), "no task -1"),
        (lambda simulator: simulator.reset(Case(0, 50)), "no start 50: choose from 0 to 49"),
        (lambda simulator: simulator.step(np.zeros(8)), r"7 numbers.*\[8\]"),
        (lambda simulator: simulator.step(np.full(7, np.nan)), "not finite"),
    ],
)
def test_mistakes_are_named(spatial, mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(spatial)


@pytest.mark.slow
def test_tasks_and_starts_are_the_benchmarks(spatial, monkeypatch, tmp_path):
    import libero.libero as package
    from libero.libero import benchmark

    (tmp_path / "config").write_text(json.dumps(package.get_default_path_dict()))
    monkeypatch.setattr(package, "config_file", tmp_path / "config")
    for name in LIBERO:
        suite = benchmark.get_benchmark(name)()
        for number, task in enumerate(tasks_of(name)):
            assert task.language == suite.get_task(number).language
            assert task.problem.samefile(suite.get_task_bddl_file_path(number))
            np.testing.assert_array_equal(task.starts(), suite.get_task_init_states(number))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "task"),
    [
        ("libero_object", 3),
        ("libero_goal", 7),
        ("libero_10", 2),
        ("libero_10", 5),
        ("libero_90", 50),
    ],
)
def test_every_suite_is_as_stock(suite, task):
    with libero(suite) as simulator:
        simulator.reset(Case(task, 0))
        for command in wander(20, seed=1):
            simulator.step(command)
        assert_as_stock(simulator, suite, Case(task, 49), wander(24), filmed=range(25))


@pytest.mark.slow
def test_a_whole_demonstration_is_as_stock(spatial):
    commands = demonstration(spatial, Case(0, 5))
    assert_as_stock(spatial, "libero_spatial", Case(0, 5), commands, filmed=range(220))


@pytest.mark.slow
def test_a_lit_stove_is_out_in_the_next_episode():
    with libero("libero_goal") as simulator:
        simulator.reset(Case(7, 0))
        first = simulator.observe(simulator.cameras, SIDE)
        simulator._scene.data.joint("flat_stove_1_button").qpos = 1.0
        assert all(simulator.step(np.zeros(7)).success for _ in range(2))
        red = simulator.observe(simulator.cameras, SIDE)["observation/image"].astype(int)
        assert (red[..., 0] - first["observation/image"][..., 0]).max() > 50
        simulator.reset(Case(7, 0))
        np.testing.assert_equal(simulator.observe(simulator.cameras, SIDE), first)
        with pytest.raises(UserError, match="no scripted controller for task 7 of libero_goal"):
            simulator.demonstrate()


@pytest.mark.slow
def test_simulators_in_one_process_leave_each_other_alone(spatial):
    spatial.reset(Case(0, 0))
    alone = spatial.observe(spatial.cameras, SIDE)
    with libero("libero_object") as other:
        other.reset(Case(0, 0))
        assert other.observe(other.cameras, 700)["observation/image"][:50, :50].any()
        np.testing.assert_equal(spatial.observe(spatial.cameras, SIDE), alone)
    np.testing.assert_equal(spatial.observe(spatial.cameras, SIDE), alone)


@pytest.mark.slow
def test_without_reflections_only_the_stove_differs(spatial):
    with libero("libero_spatial", reflections=False) as matt:
        for simulator in (spatial, matt):
            simulator.reset(Case(0, 0))
        one, other = (s.observe(s.cameras, 256)["observation/image"] for s in (spatial, matt))
    assert 0 < (one != other).any(axis=2).mean() < 0.03


@pytest.mark.slow
def test_changing_tasks_leaks_no_memory(spatial):
    sizes = []
    for task in range(8):
        spatial.reset(Case(task, 0))
        spatial.observe(spatial.cameras, SIDE)
        sizes.append(psutil.Process().memory_info().rss)
    assert min(sizes[-2:]) - max(sizes[:3]) < 200e6  # a scene takes over 700 MB


@pytest.mark.slow
def test_an_episode_may_outlast_robosuites_horizon(spatial):
    spatial.reset(Case(0, 0))
    assert {spatial.step(np.zeros(7)) for _ in range(1010)} == {Step()}


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["libero_spatial", "libero_object"])
def test_the_script_solves_nearly_every_case(suite):
    with libero(suite) as simulator:
        cases = [Case(task, start) for task in range(10) for start in (10, 11)]
        assert sum(bool(demonstration(simulator, case)) for case in cases) >= 18


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["osmesa", "egl", "missing"])
def test_a_new_process_is_silent_and_light_and_leaves_the_home_alone(tmp_path, backend):
    if backend == "egl" and not graphics.is_installed("egl"):
        pytest.skip("needs libegl1")
    stale = tmp_path / ".libero" / "config.yaml"
    stale.parent.mkdir()
    stale.write_text("bddl_files: /nowhere\nassets: /nowhere\n")
    code = """if True:
        import sys
        from cosmos_ray.simulators.libero import graphics
        from cosmos_ray.simulators.libero.simulator import Case, Libero, UserError
        if sys.argv[1] == "missing":
            graphics._loads = lambda file: False
        simulator = Libero("libero_object")
        simulator.reset(Case(0, 0))
        try:
            print(simulator.observe(simulator.cameras, 32)["observation/image"].std() > 10)
        except UserError as error:
            print("libosmesa6" in str(error) and "OpenGL" not in sys.modules)
        print(sorted({"torch", "pydantic", "ray"} & set(sys.modules)))
    """
    variables = {
        "HOME": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
        "MUJOCO_GL": backend.replace("missing", ""),
        assets.VARIABLE: str(libero_assets()),
    }
    options = {"env": variables, "cwd": tmp_path, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", code, backend], **options)
    assert (result.stdout, result.stderr) == ("True\n[]\n", "")
    assert set(tmp_path.rglob("*")) == {stale.parent, stale}


@pytest.mark.slow
def test_the_peer_sends_what_the_simulator_shows(spatial):
    from openpi_client import msgpack_numpy
    from websockets.sync.server import serve

    commands, requests = wander(5), []

    def answer(socket):
        socket.send(msgpack_numpy.packb({}))
        for message in socket:
            requests.append(msgpack_numpy.unpackb(message))
            socket.send(msgpack_numpy.packb({"actions": commands}))

    with serve(answer, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        options = f"--task 4 --starts 0 1 --replan 2 --max-steps 4 --side {SIDE}".split()
        words = [sys.executable, PEER, address, *options, "--assets", libero_assets()]
        lines = subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    assert json.loads(lines[1]) == {"task": 4, "start": 1, "success": False, "steps": 4}
    spatial.reset(Case(4, 1))
    for command in commands[:2]:
        spatial.step(command)
    view = spatial.observe(spatial.cameras, SIDE)
    np.testing.assert_equal(requests[3], view | {"seed": seed_for(0, "decision", 4, 1, 1)})
