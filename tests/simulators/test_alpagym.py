"""The adapter against a runtime on loopback, whose car and road are worked out another way."""

import io
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import grpc
import numpy as np
import pytest
from PIL import Image

from cosmos_ray.errors import UserError
from cosmos_ray.protocols.simulator import Case, Step
from cosmos_ray.simulators.alpagym import senses, wire
from cosmos_ray.simulators.alpagym.simulator import PLACES, ROUTE, ROUTE_VALID, TURNS, AlpaGym
from cosmos_ray.simulators.alpagym.track import planned
from cosmos_ray.simulators.alpagym.wire import messages
from tests import alpagym
from tests.alpagym import CAMERAS, SCENES, colour, follow_the_route

FRONT, TELE = (f"observation/{name}" for name in CAMERAS)
AHEAD, CASE = np.array([[0.5, 0], [1, 0]]), Case(1, 3)
_POSE = {"vec": {"x": 1, "y": 2, "z": 3}, "quat": {"w": 4, "x": 5, "y": 6, "z": 7}}
_SPEC = {"nr_rollouts": 1, "session_uuids": ["s"], "random_seed": 3}
# From classes that protoc made of AlpaSim's definitions. Some hold fields that are not read here.
GOLDEN = {
    "Session": ("0a0173110300000000000000", {}),
    "ImageRequest": (
        "0a01731a181101000000000000001902000000000000002201692a0163",
        {"camera_image": {"frame_end_us": 2, "image_bytes": b"i", "logical_id": "c"}},
    ),
    "EgomotionRequest": (
        "0a01731a340a320a270a0f0d0000803f15000000401d0000404012140d00008040150000a0401d0000c040"
        "250000e0401109000000000000002a00",
        {"trajectory": {"poses": [{"timestamp_us": 9, "pose": _POSE}]}},
    ),
    "RouteRequest": (
        "0a01731a100a050d0000803f110900000000000000",
        {"route": {"timestamp_us": 9, "waypoints": [{"x": 1}]}},
    ),
    "GroundTruthRequest": (
        "0a0173120d0a020a00110900000000000000",
        {"ground_truth": {"timestamp_us": 9, "trajectory": {"poses": [{}]}}},
    ),
    "DriveRequest": (
        "0a01731901000000000000002102000000000000002a0172",
        {"time_now_us": 1, "time_query_us": 2},
    ),
    "DriveResponse": ("12020a002001", {"trajectory": {"poses": [{}]}, "terminate_session": True}),
    "Version": ("0a0176120167", {"version_id": "v", "git_hash": "g"}),
    "RolloutSpec": ("0a01631001", {"scenario_id": "c", "nr_rollouts": 1}),
    "SimulationRequest": (
        "0a050a01681050121710011a0173290300000000000000320722050a030a01631802",
        {
            "available_drivers": [{"ip": "h", "port": 80}],
            "rollout_specs": [_SPEC | {"scene": {"source": {"clip": {"clip_id": "c"}}}}],
            "n_concurrent_per_driver": 2,
        },
    ),
    "SimulationReturn": (
        "321610011a0175220165320c0a016d11000000000000e03f",
        {
            "rollout_returns": [
                {"success": True, "error": "e", "aggregated_metrics": [{"key": "m", "value": 0.5}]}
            ]
        },
    ),
}


@pytest.fixture
def runtime():
    with alpagym.serving(ticks=2, cameras=CAMERAS[:1]) as served:
        yield served


@pytest.fixture
def gym(runtime):
    with ExitStack() as stack:
        yield lambda **args: stack.enter_context(closing(AlpaGym(**runtime.args(**args))))


def play(simulator, case=CASE, policy=follow_the_route):
    simulator.reset(case)
    while not (step := simulator.step(policy(simulator.observe([ROUTE], 8)))).ended:
        assert step == Step()
    return step


def as_complex(numbers, width):
    return numbers.reshape(-1, width)[:, :2] @ (1, 1j)


@pytest.mark.parametrize("name", GOLDEN)
def test_messages_have_the_wire_format_of_alpasim(name):
    kind, (text, fields) = getattr(messages, name), GOLDEN[name]
    read, session = kind.FromString(bytes.fromhex(text)), {"session_uuid": "s"}
    read.DiscardUnknownFields()
    assert read == kind(**fields, **session if hasattr(read, "session_uuid") else {})


def test_a_rollout_is_asked_for_in_the_ways_of_both_old_and_new_runtimes(runtime, gym):
    play(gym())
    (spec,) = runtime.played[0].request.rollout_specs
    assert spec.scenario_id == spec.scene.source.clip.clip_id == "north-west"
    assert spec.nr_rollouts == 1 and runtime.played[0].outcome == "finished"


def test_the_policy_sees_from_the_car_and_its_waypoints_land_in_the_scene(runtime, gym):
    runtime.cameras = CAMERAS
    simulator = gym(cameras=CAMERAS, frames=2, history=9, route=4)
    simulator.reset(CASE)
    simulator.step(command := np.array([[0.6, 0.2], [1.2, 0.4], [1.2, 1.0]]))
    (run,), view = runtime.played, simulator.observe((*simulator.cameras, *simulator.sensors), 16)
    assert (run.scene, run.seed) == ("north-west", 4)
    assert simulator.cameras == (FRONT, f"{FRONT}_minus_1", TELE, f"{TELE}_minus_1")
    assert view.keys() == {"prompt", *simulator.cameras, *simulator.sensors}
    for key, camera, pose in zip(simulator.cameras, (0, 0, 1, 1), (6, 4, 6, 4), strict=True):
        assert view[key].shape == (16, 24, 3) and view[key].dtype == np.uint8
        assert abs(view[key] - np.array(colour(camera, pose))).max() < 4
    (places, headings), (place, heading) = np.array(run.path[:1] * 2 + run.path).T, run.path[-1]
    np.testing.assert_allclose(as_complex(view[PLACES], 3), (places - place) / heading, atol=1e-4)
    np.testing.assert_allclose(view[TURNS][::9] + 1j * view[TURNS][3::9], headings / heading, 1e-4)
    route = (place.real + np.arange(4) * 80 / 19 - place) / heading
    np.testing.assert_allclose(as_complex(view[ROUTE], 2), route, atol=1e-4)

    (origin, way), (place, heading) = SCENES[run.scene], run.path[4]
    for at, each in enumerate(run.answers[0].trajectory.poses):
        waypoint, turn = (0, *command @ (1, 1j))[at], (1, 3 + 1j, 3 + 1j, 1j)[at]
        vec, quat = each.pose.vec, each.pose.quat
        assert each.timestamp_us == 7_400_000 + at * 100_000
        assert abs(complex(vec.x, vec.y) - origin - way * (place + heading * waypoint)) < 1e-4
        assert abs(complex(quat.w, quat.z) ** 2 - way * heading * turn / abs(turn)) < 1e-4
    assert at == 3


def test_history_is_interpolated_and_a_short_old_route_is_moved_and_padded(runtime, gym):
    def dated(method, request):
        if method == "submit_route":
            request.route.timestamp_us -= 100_000

    runtime.edit = dated
    (simulator := gym(fps=40, history=3, route=5)).reset(Case(2, 0))
    view, (place, heading) = simulator.observe(simulator.sensors, 8), runtime.played[0].path[-1]
    np.testing.assert_allclose(as_complex(view[PLACES], 3), [-0.25, -0.125, 0], atol=1e-5)
    route = (place.real + np.array([0, 1, 2, 2, 2]) * 80 / 19 - place) / heading - 0.5
    np.testing.assert_allclose(as_complex(view[ROUTE], 2), route, atol=1e-4)
    assert view[ROUTE_VALID].tolist() == [1, 1, 1, 0, 0]


def test_a_trajectory_keeps_its_own_rotations_and_standing_or_backing_turns_nothing():
    matrix = [0, 0, 1, 1, 0, 0, 0, 1, 0]
    plan = planned(np.array([[1, 2, 3, *matrix]]), 5, 4)
    assert plan.times.tolist() == [5, 250_005] and plan.places.tolist() == [[0, 0, 0], [1, 2, 3]]
    np.testing.assert_allclose(plan.turns[1].as_matrix().ravel(), matrix, atol=1e-12)
    plan = planned(np.array([[0, 0.001, 0], [-1, 0.001, 0], [-2, -0.999, 0.5]]), 0, 10)
    np.testing.assert_allclose(plan.turns.as_rotvec()[:, 2], [0, 0, 0, np.pi / 4], atol=1e-12)


def test_the_reward_is_that_of_alpagym_and_success_needs_a_clean_drive(runtime, gym):
    simulator = gym()
    for run, command in enumerate((0.5 * AHEAD, np.array([[0, 1.5], [0, 3]]))):
        step, path = (
            play(simulator, policy=lambda _, fixed=command: fixed),
            runtime.played[run].path,
        )
        gaps = [abs(place - 0.5 * (at - 4)) for at, (place, _) in enumerate(path[:7])]
        progress = np.clip(path[-1][0].real / 2, 0, 1)
        reward = progress - 5 * run - 0.01 * np.sqrt(np.mean(np.square(gaps)))
        assert step == Step(pytest.approx(reward, abs=1e-5), success=not run, ended=True)
    assert simulator.observe([FRONT], 8)[FRONT].shape == (8, 12, 3)
    runtime.metrics = lambda _: {"progress": 0.7, "jerk": 3}
    weights = {"jerk": -2, "progress": 10, "offroad": 0}
    for least, success in ((0.6, True), (0.8, False)):
        assert play(gym(reward=weights, failures=[], min_progress=least)) == Step(1, success, True)


@pytest.mark.parametrize(
    ("metrics", "error", "message"),
    [
        ({"progress": 1, "collision_any": 0}, UserError, "reward: AlpaSim gave no metric offroad"),
        ({"progress": np.nan}, RuntimeError, "progress is nan"),
        ({}, RuntimeError, "has no metrics"),
        ({"progress": 1, "collision_any": 0, "offroad": 0}, UserError, "send_recording_ground"),
    ],
)
def test_a_missing_term_is_never_zero(runtime, gym, metrics, error, message):
    runtime.ticks, runtime.ground_truth, runtime.metrics = 1, False, lambda _: metrics
    with pytest.raises(error, match=message):
        play(gym())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("fail", 0), "the rollout failed: the renderer broke"),
        (("fail", 2), "the rollout failed: the renderer broke"),
        (("abort", 1), "INTERNAL: the worker died"),
        (("retry", 1), "began the rollout again"),
        (("quit", 0), "without asking for a trajectory"),
        pytest.param(("stall", 0), "nor ended in 1 s", marks=pytest.mark.runs),
        pytest.param(("stall", 2), "nor ended in 1 s", marks=pytest.mark.runs),
    ],
)
def test_a_broken_rollout_raises_and_can_be_played_again(runtime, gym, fault, message):
    simulator, began = gym(timeout_s=1 if fault[0] == "stall" else 30), time.monotonic()
    runtime.faults.append(fault)
    with pytest.raises(RuntimeError, match=message):
        play(simulator)
    assert time.monotonic() - began < 4
    with pytest.raises(RuntimeError, match="no rollout is under way"):
        simulator.step(AHEAD)
    assert play(simulator).success


def test_a_runtime_that_dies_is_noticed_at_once(runtime, gym):
    (simulator := gym()).reset(CASE)
    runtime.stop().wait()
    with pytest.raises(RuntimeError, match=r"UNAVAILABLE|CANCELLED"):
        simulator.step(AHEAD)


def _huge(request):
    request.camera_image.image_bytes = bytes(wire.MAX_MESSAGE_BYTES)


@pytest.mark.parametrize(
    ("method", "edit", "message"),
    [
        ("submit_route", lambda r: setattr(r, "session_uuid", "other"), "NOT_FOUND"),
        ("start_session", lambda r: setattr(r, "session_uuid", ""), "NOT_FOUND"),
        ("submit_image_observation", _huge, "RESOURCE_EXHAUSTED"),
        ("submit_egomotion_observation", lambda r: r.trajectory.poses.pop(), "where the car is"),
        ("submit_egomotion_observation", lambda r: r.ClearField("trajectory"), "sent no poses"),
    ],
)
def test_calls_that_make_no_sense_are_refused(runtime, gym, monkeypatch, method, edit, message):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 2**14)
    runtime.edit = lambda called, request: called == method and edit(request)
    with pytest.raises(RuntimeError, match=message):
        gym().reset(CASE)


def test_only_pictures_that_are_asked_for_are_decoded_and_within_limits(runtime, gym, monkeypatch):
    (simulator := gym(cameras=CAMERAS)).reset(CASE)
    with pytest.raises(UserError, match=f"no picture from {CAMERAS[1]}, only from .*wide"):
        simulator.observe([TELE], 8)
    monkeypatch.setattr(senses, "MAX_PIXELS", 48 * 32 - 1)
    with pytest.raises(ValueError, match="over 1535 pixels"):
        simulator.observe([FRONT], 8)
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "TIFF")
    runtime.edit = lambda method, request: (
        "image" in method and setattr(request.camera_image, "image_bytes", file.getvalue())
    )
    simulator.step(AHEAD)
    assert simulator.observe([], 8) == {"prompt": "Follow the route."}
    with pytest.raises(OSError, match="cannot identify"):
        simulator.observe([FRONT], 8)


def test_reset_and_close_end_the_rollout_in_hand(runtime, gym):
    (simulator := gym(host="auto")).reset(CASE)
    simulator.reset(CASE)
    assert [run.outcome for run in runtime.played] == ["terminated", "running"]
    old, new = runtime.played
    assert new.driver.startswith("127.0.0.1:")
    with grpc.insecure_channel(new.driver, [("grpc.enable_http_proxy", 0)]) as channel:
        drive = channel.unary_unary("/egodriver.EgodriverService/drive")
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            drive(messages.DriveRequest(session_uuid=old.session).SerializeToString())
    assert simulator.step(AHEAD) == Step()
    simulator.close()
    assert new.outcome == "terminated"


def test_several_simulators_play_at_once_as_each_would_alone(gym):
    simulators, cases = [gym() for _ in range(3)], [Case(at, at) for at in range(3)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(play, simulators, cases))
    assert together == [play(simulators[0], case) for case in cases]
    assert len({step.reward for step in together}) == 3


def test_a_port_is_never_shared_and_the_advertised_host_is_sent(runtime, gym):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    gym(port=[port, port + 1], advertise="localhost").reset(CASE)
    assert runtime.played[0].driver == f"localhost:{port}"
    with pytest.raises(UserError, match=f"cannot listen on 127.0.0.1, ports {port} to {port}"):
        gym(port=port)


def test_wrong_scenes_and_commands_are_the_users(gym):
    simulator = gym(scenes=["east", "nowhere"])
    for task, message in ((1, "AlpaSim refuses: no scene nowhere"), (2, "tasks 0 to 1, and no 2")):
        with pytest.raises(UserError, match=message):
            simulator.reset(Case(task, 0))
    simulator.reset(Case(0, 0))
    for command, message in (
        (np.zeros(2), r"not \[2\]"),
        (np.zeros((4, 7)), r"not \[4, 7\]"),
        (np.zeros((0, 2)), r"not \[0, 2\]"),
        (np.zeros((1, 2)), "do not cover the runtime's step of 0.2 s"),
        (np.zeros((2, 12)), "rotation matrix"),
        (AHEAD * np.nan, "not finite"),
    ):
        with pytest.raises(UserError, match=message):
            simulator.step(command)
    assert simulator.step(AHEAD) == Step()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"runtime": "localhost"}, "runtime: give AlpaSim's runtime as HOST:PORT, not 'localhost'"),
        ({"scenes": "east"}, "scenes: give a list"),
        ({"scenes": []}, "scenes: give a list"),
        ({"scene": ["east"]}, "takes no scene. Did you mean scenes"),
        ({"host": "0.0.0.0"}, "advertise: the runtime cannot call"),
        ({"advertise": "node:80"}, "advertise: give a host without a port"),
        ({"port": [9, 8]}, "port: give"),
        ({"timeout_s": 0}, "timeout_s: give"),
        ({"history": 1.5}, "history: give"),
        ({"reward": {"progress": "1"}}, "reward: give"),
        ({"reward": {}}, "reward: give"),
    ],
)
def test_wrong_args_are_named(runtime, args, message):
    with pytest.raises(UserError, match=message):
        AlpaGym(**runtime.args(**args))


def test_the_runtime_has_no_default_and_a_missing_grpc_names_the_extra(runtime, monkeypatch):
    with pytest.raises(UserError, match=r"simulator\.args\.runtime"):
        AlpaGym(scenes=["east"])
    monkeypatch.setitem(sys.modules, "grpc", None)
    monkeypatch.delitem(sys.modules, "cosmos_ray.simulators.alpagym.driver", raising=False)
    with pytest.raises(UserError, match=r"cosmos-ray\[alpagym\]"):
        AlpaGym(**runtime.args())


@pytest.mark.runs
def test_it_imports_little_and_lets_python_exit_in_the_middle_of_a_rollout(runtime):
    code = f"""
import sys
from cosmos_ray.simulators.alpagym.simulator import AlpaGym, Case
(gym := AlpaGym(**{runtime.args()})).reset(Case(0, 0))
print(sorted({{"torch", "ray", "pydantic", "av", "pyarrow"}} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, len(runtime.played)) == (0, "[]\n", 1), done.stderr
