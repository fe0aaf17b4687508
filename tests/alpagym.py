"""A small runtime that speaks AlpaSim's protocol on loopback, with a car on a straight road.

Places and headings are complex numbers. In the road's own frame, its middle is the real axis.
"""

import cmath
import contextlib
import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
import numpy as np
from PIL import Image

from cosmos_ray.simulators.alpagym import wire
from cosmos_ray.simulators.alpagym.wire import messages

CAMERAS = "camera_front_wide_120fov", "camera_front_tele_30fov"
# Where each road begins, and where it heads. The last one's route ends 10 m ahead.
SCENES = {"east": (0j, 1), "north-west": (40 - 25j, cmath.exp(2j)), "short": (5j, -1j)}
START_US, POSE_US, TICK_US, WARM_UP = 7_000_000, 100_000, 200_000, 4
SPEED, TOP_SPEED, HALF_WIDTH = 5.0, 15.0, 2.0  # the recorded car's m/s, the limit, and metres


@dataclass
class Played:
    scene: str
    seed: int
    session: str
    driver: str
    request: object
    path: list = field(default_factory=list)  # the place and heading on the road, every POSE_US
    answers: list = field(default_factory=list)
    outcome: str = "running"  # or finished, terminated, failed


def colour(camera, pose):
    """Of a camera's picture, which is taken with the pose of that number."""
    return 10 * pose % 250, 200 - 100 * camera, 60


def follow_the_route(view, steps=2, speed=SPEED):
    """A good policy: it heads for the route's second waypoint."""
    goal = complex(*view["observation/route"][2:4])
    moves = goal / abs(goal) * speed * np.arange(1, steps + 1) / 10
    return np.stack([moves.real, moves.imag], 1)


class Runtime:
    """Each rollout takes the first of `faults`, such as ("fail", 2), a kind and its tick.

    The kinds: fail, stall, abort (a gRPC error), retry (a new start of the session), and quit (an
    early return as a success). `edit` may change the request of any call, and `metrics` a result.
    """

    def __init__(self, ticks=6, cameras=CAMERAS, ground_truth=True):
        self.ticks, self.cameras, self.ground_truth = ticks, cameras, ground_truth
        self.played, self.faults = [], []
        self.edit, self.metrics = lambda method, request: None, lambda metrics: metrics

    def args(self, **more):
        """For `simulator.args`."""
        return {"runtime": self.address, "scenes": [*SCENES], "timeout_s": 30} | more

    def simulate(self, request, context):
        (driver,), (spec,) = request.available_drivers, request.rollout_specs
        if spec.scenario_id not in SCENES or not request.n_concurrent_per_driver:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"no scene {spec.scenario_id}")
        address = f"{driver.ip}:{driver.port}"
        run = Played(spec.scenario_id, spec.random_seed, *spec.session_uuids, address, request)
        self.played.append(run)
        fault = self.faults.pop(0) if self.faults else (None, None)
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            context.add_callback(channel.close)  # so that no thread outlives the server

            def call(method, **fields):
                asked, reply = wire.DRIVER_METHODS[method]
                self.edit(method, message := asked(session_uuid=run.session, **fields))
                stub = channel.unary_unary(f"/egodriver.EgodriverService/{method}")
                return reply.FromString(stub(message.SerializeToString()))

            try:
                call("start_session")
                run.outcome = self._play(run, call, fault, context)
                call("close_session")
            except (grpc.RpcError, RuntimeError, ValueError) as error:
                run.outcome = "failed"
                return messages.SimulationReturn(rollout_returns=[{"error": str(error)}])
        places = np.array([place for place, _ in run.path[WARM_UP:]])
        metrics = {
            "progress": np.clip(places[-1].real / (SPEED * self.ticks * TICK_US / 1e6), 0, 1),
            "offroad": float(abs(places.imag).max() > HALF_WIDTH),
            "collision_any": 0.0,
        }
        entries = [{"key": key, "value": value} for key, value in self.metrics(metrics).items()]
        result = {"success": True, "aggregated_metrics": entries}
        return messages.SimulationReturn(rollout_returns=[result])

    def _play(self, run, call, fault, context):
        """The car starts beside the middle and askew, by the seed, and goes where it is told."""
        aside, askew = np.random.default_rng(run.seed).uniform(-1, 1, 2)
        heading, metres = cmath.exp(0.4j * askew), SPEED * POSE_US / 1e6
        run.path += [(aside * 1j + at * metres * heading, heading) for at in range(-WARM_UP, 1)]
        origin, way, told = *SCENES[run.scene], 0
        for tick in range(self.ticks + 1):
            if (tick == fault[1] and self._break(fault[0], call, context)) or tick == self.ticks:
                break
            now = _time(len(run.path) - 1)
            self._tell(run, call, told)
            told = len(run.path)
            answer = call("drive", time_now_us=now, time_query_us=now + TICK_US)
            run.answers.append(answer)
            if answer.terminate_session:
                return "terminated"
            times = [each.timestamp_us for each in answer.trajectory.poses]
            plan = [complex(each.pose.vec.x, each.pose.vec.y) for each in answer.trajectory.poses]
            if not times or times[0] > now or times[-1] < now + TICK_US:
                raise RuntimeError("the trajectory does not cover the step")
            for time in range(now + POSE_US, now + TICK_US + 1, POSE_US):
                place, heading = run.path[-1]
                move = (np.interp(time, times, plan) - origin) / way - place
                move /= max(abs(move) / (TOP_SPEED * POSE_US / 1e6), 1)
                turn = np.clip((move / heading).imag, -0.3, 0.3)  # radians; it also may slide
                run.path.append((place + move, heading * cmath.exp(1j * turn)))
        return "finished"

    def _tell(self, run, call, told):
        """As AlpaSim: new poses in the scene's frame, and the route and recording in the car's."""
        (origin, way), (place, heading), last = SCENES[run.scene], run.path[-1], len(run.path) - 1
        for camera, name in enumerate(self.cameras):
            Image.new("RGB", (48, 32), colour(camera, last)).save(file := io.BytesIO(), "JPEG")
            image = {
                "logical_id": name,
                "frame_end_us": _time(last),
                "image_bytes": file.getvalue(),
            }
            call("submit_image_observation", camera_image=image)
        new = enumerate(run.path[told:], told)
        poses = [_pose(at, origin + way * then, way * turned) for at, (then, turned) in new]
        call("submit_egomotion_observation", trajectory={"poses": poses})
        route = (place.real + np.linspace(0, 80, 20) - place) / heading
        route[3 if run.scene == "short" else 20 :] = complex(math.nan, math.nan)
        waypoints = [{"x": each.real, "y": each.imag} for each in route]
        call("submit_route", route={"timestamp_us": _time(last), "waypoints": waypoints})
        if self.ground_truth:
            ends = {at: SPEED * (at - WARM_UP) * POSE_US / 1e6 for at in (0, 1000)}
            poses = [_pose(at, (x - place) / heading, 1 / heading) for at, x in ends.items()]
            recorded = {"timestamp_us": _time(last), "trajectory": {"poses": poses}}
            call("submit_recording_ground_truth", ground_truth=recorded)

    def _break(self, kind, call, context):
        if kind == "stall":
            if context.add_callback((hung_up := threading.Event()).set):
                hung_up.wait()
        elif kind == "abort":
            context.abort(grpc.StatusCode.INTERNAL, "the worker died")
        elif kind == "retry":
            call("start_session")
        if kind != "quit":
            raise RuntimeError("the renderer broke")
        return True


def _time(pose):
    return START_US + pose * POSE_US


def _pose(number, place, heading):
    half = cmath.sqrt(heading)
    pose = {"vec": {"x": place.real, "y": place.imag}, "quat": {"w": half.real, "z": half.imag}}
    return {"timestamp_us": _time(number), "pose": pose}


@contextlib.contextmanager
def serving(**settings):
    """Gives a `Runtime` that plays up to 32 rollouts at once. Its `stop()` kills it."""
    runtime = Runtime(**settings)
    simulate = grpc.unary_unary_rpc_method_handler(
        runtime.simulate,
        messages.SimulationRequest.FromString,
        messages.SimulationReturn.SerializeToString,
    )
    service = grpc.method_handlers_generic_handler("RuntimeService", {"simulate": simulate})
    server = grpc.server(ThreadPoolExecutor(32), [service])
    runtime.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    runtime.stop = lambda: server.stop(None)
    server.start()
    try:
        yield runtime
    finally:
        runtime.stop()
