"""What the runtime has told the driver of one rollout, and what a policy sees of it."""

import io
from typing import Any

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from cosmos_ray.errors import UserError
from cosmos_ray.simulators.alpagym.settings import DISTANCE, Settings
from cosmos_ray.simulators.alpagym.track import Track

MAX_PIXELS, MAX_POSES, MAX_CAMERAS = 2**25, 2**16, 64


class Senses:
    """A method that is named as one of the protocol's takes its request."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pictures: dict[str, dict[int, bytes]] = {}  # by camera and time
        self._poses: list[Any] = []
        self._driven: Track | None = None
        self._route: Any = None
        self._recorded: Any = None

    def submit_image_observation(self, request: Any) -> None:
        image = request.camera_image
        kept = self._pictures.setdefault(image.logical_id[:256], {})
        if len(self._pictures) > MAX_CAMERAS:
            raise ValueError(f"it has over {MAX_CAMERAS} cameras")
        if image.logical_id in self._settings.cameras:
            kept[image.frame_end_us] = image.image_bytes
            if len(kept) > self._settings.frames:
                del kept[min(kept)]

    def submit_egomotion_observation(self, request: Any) -> None:
        if len(self._poses) + len(request.trajectory.poses) > MAX_POSES:
            raise ValueError(f"it has over {MAX_POSES} poses")
        self._poses += request.trajectory.poses
        self._driven = None

    def submit_route(self, request: Any) -> None:
        self._route = request.route

    def submit_recording_ground_truth(self, request: Any) -> None:
        self._recorded = request.ground_truth

    @property
    def driven(self) -> Track:
        self._driven = self._driven or Track.of(self._poses)
        return self._driven

    def picture(self, camera: str, age: int, side: int) -> np.ndarray:
        """`age` frames before the newest, or the oldest that there is."""
        if not (kept := self._pictures.get(camera)):
            raise UserError(
                f"simulator.args.cameras: the runtime sent no picture from {camera}, only from "
                f"{sorted(self._pictures)}."
            )
        data = kept[sorted(kept)[max(len(kept) - 1 - age, 0)]]
        with Image.open(io.BytesIO(data), formats=("JPEG", "PNG")) as image:
            size = max(round(image.width * side / image.height), 1), side
            if max(image.width * image.height, size[0] * side) > MAX_PIXELS:
                raise ValueError(f"a picture from {camera} is over {MAX_PIXELS} pixels")
            return np.array(image.convert("RGB").resize(size, Image.Resampling.BILINEAR))

    def history(self, now_us: int) -> Track:
        """Evenly spaced, oldest first, in the frame of the last."""
        ages = np.arange(self._settings.history)[::-1] * 10**6 // self._settings.fps
        return self.driven.at(now_us - ages).seen_from(self.driven.at([now_us]))

    def route(self, now_us: int) -> tuple[np.ndarray, np.ndarray]:
        """Waypoints [N, 2] in the car's frame, and which are real. The last real one repeats."""
        if self._route is None:
            raise UserError("AlpaSim sent no route. Give its runtime a route_generator_type.")
        count = self._settings.route
        points = np.array([(at.x, at.y, at.z) for at in self._route.waypoints]).reshape(-1, 3)
        points = points[np.isfinite(points).all(1)][:count]  # the runtime pads a short one with NaN
        real = np.arange(count) < len(points)
        if not len(points):
            return np.zeros((count, 2)), real
        points = np.pad(points, [(0, count - len(points)), (0, 0)], "edge")
        then, now = (self.driven.at([time]) for time in (self._route.timestamp_us, now_us))
        route = Track(np.zeros(count), points, Rotation.identity(count))
        return route.placed_at(then).seen_from(now).places[:, :2], real

    def distance_to_recording(self) -> float:
        """The root mean square, in xy, between the car and the recorded one at the same times."""
        if self._recorded is None:
            raise UserError(
                f"simulator.args.reward: {DISTANCE} needs the recorded drive. Start AlpaSim with "
                "runtime.simulation_config.send_recording_ground_truth=true."
            )
        car, times = self.driven.at([self._recorded.timestamp_us]), self.driven.times
        recorded = Track.of(self._recorded.trajectory.poses).placed_at(car)
        if not (both := (recorded.times[0] <= times) & (times <= recorded.times[-1])).any():
            raise ValueError("the recorded drive covers no moment of the rollout")
        gaps = (recorded.at(times).places - self.driven.places)[both, :2]
        return float(np.sqrt((gaps**2).sum(1).mean()))
