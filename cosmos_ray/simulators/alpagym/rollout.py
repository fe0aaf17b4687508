"""One rollout, in which the runtime calls the driver. Here that becomes asking and waiting."""

import threading
import uuid
from typing import Any

import grpc

from cosmos_ray.errors import UserError
from cosmos_ray.simulators.alpagym import wire
from cosmos_ray.simulators.alpagym.senses import Senses
from cosmos_ray.simulators.alpagym.settings import Settings
from cosmos_ray.simulators.alpagym.wire import messages

GRACE_S = 5  # for the runtime to wind up a rollout that is ended early
_CHANNEL = {
    "grpc.max_receive_message_length": wire.MAX_MESSAGE_BYTES,
    "grpc.use_local_subchannel_pool": 1,  # or it inherits the back-off of an earlier failure
    "grpc.enable_http_proxy": 0,
}


class Rollout:
    def __init__(self, settings: Settings) -> None:
        self.session, self.senses = str(uuid.uuid4()), Senses(settings)
        self._settings, self._changed = settings, threading.Condition()
        self._started = self._done = self._ending = False
        self._fault: str | None = None
        self._question: Any = None  # the `drive` call that waits
        self._answer: Any = None

    def begin(self, scene: str, seed: int, driver: tuple[str, int]) -> None:
        spec = {"scenario_id": scene, "scene": {"source": {"clip": {"clip_id": scene}}}}
        request = messages.SimulationRequest(
            available_drivers=[{"ip": driver[0], "port": driver[1]}],
            rollout_specs=[
                dict(spec, nr_rollouts=1, session_uuids=[self.session], random_seed=seed)
            ],
            n_concurrent_per_driver=1,
        )
        self._channel = grpc.insecure_channel(
            f"dns:///{self._settings.runtime}", [*_CHANNEL.items()]
        )
        simulate = self._channel.unary_unary(f"/{wire.RUNTIME}/simulate")
        self._call = simulate.future(request.SerializeToString())
        self._call.add_done_callback(self._finish)

    def turn(self, answer: Any = None) -> Any:
        """Answers the `drive` call that waits. Gives the next one, or None once it has returned."""
        with self._changed:
            if answer is not None:
                self._question, self._answer = None, answer
                self._changed.notify_all()
            if not self._changed.wait_for(
                lambda: self._question or self._done or self._fault, self._settings.timeout_s
            ):
                self._fault = (
                    f"it neither asked for a trajectory nor ended in {self._settings.timeout_s} s "
                    "(simulator.args.timeout_s)"
                )
            if self._fault:
                raise self.failure(self._fault)
            return None if self._done else self._question

    def metrics(self) -> dict[str, float]:
        """Of a rollout that has returned. It raises if the rollout failed."""
        if (code := self._call.code()) == grpc.StatusCode.INVALID_ARGUMENT:
            raise UserError(f"simulator.args.scenes: AlpaSim refuses: {self._call.details():.500}")
        if code != grpc.StatusCode.OK:
            raise self.failure(f"{code.name}: {self._call.details()}")
        returns = messages.SimulationReturn.FromString(self._call.result()).rollout_returns
        if len(returns) != 1:
            raise self.failure(f"it returned {len(returns)} rollouts for one")
        if not returns[0].success:
            raise self.failure(f"the rollout failed: {returns[0].error}")
        return {each.key: each.value for each in returns[0].aggregated_metrics}

    def failure(self, reason: str) -> RuntimeError:
        return RuntimeError(f"AlpaSim at {self._settings.runtime}: {reason:.1000}")

    def end(self) -> None:
        """Any `drive` is now told to end the session. A runtime that lingers is hung up on."""
        with self._changed:
            self._ending = True
            self._changed.notify_all()
            grace = 0 if self._fault else min(GRACE_S, self._settings.timeout_s)
            self._changed.wait_for(lambda: self._done, grace)
        self._channel.close()

    def handle(self, method: str, request: Any) -> Any:
        """A call from the runtime, on a thread of its own. `ValueError` refuses it."""
        with self._changed:
            try:
                return self._handle(method, request)
            except ValueError as error:
                self._fault = self._fault or str(error)
                raise
            finally:
                self._changed.notify_all()

    def _handle(self, method: str, request: Any) -> Any:
        if method == "start_session":
            if self._started:  # a runtime may retry, but the policy has seen the first attempt
                raise ValueError("it began the rollout again")
            self._started = True
        elif method == "drive":
            return self._drive(request)
        elif method != "close_session":
            getattr(self.senses, method)(request)
        return messages.Empty()

    def _drive(self, request: Any) -> Any:
        if self._question:
            raise ValueError("it asked for two trajectories at once")
        if self.senses.driven.times[-1] < request.time_now_us:
            raise ValueError("it asked for a trajectory without telling where the car is")
        self._question, self._answer = request, None
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._answer or self._ending)
        return self._answer or messages.DriveResponse(terminate_session=True)

    def _finish(self, _: Any) -> None:
        with self._changed:
            self._done = True
            self._changed.notify_all()
