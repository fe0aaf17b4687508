"""Any Gymnasium environment as a `Simulator`. A case's start is the seed."""

from collections.abc import Collection
from typing import Any

import numpy as np

from cosmos_ray import extras
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.simulator import Case, Step, View

IMAGE, STATE = "observation/image", "observation/state"


class Gym:
    def __init__(
        self, id: str, prompt: str = "", success_return: float | None = None, **args: Any
    ) -> None:
        """`args` go to `gymnasium.make`.

        Where `info` does not tell of success, an episode succeeds if it ends with a return of at
        least `success_return`, by default the environment's `reward_threshold`.
        """
        if not isinstance(success_return, int | float | None):
            raise UserError(f"simulator.args.success_return: {success_return!r:.40} is no number.")
        self._id, self._prompt, self._env = id, prompt, _make(id, args)
        from gymnasium import spaces

        env = self._env
        if not isinstance(env.action_space, spaces.Box | spaces.Discrete):
            raise UserError(
                f"{id} takes actions of {env.action_space}. Wrap it to take a Box or a Discrete."
            )
        self._discrete = isinstance(env.action_space, spaces.Discrete)
        self._width = spaces.flatdim(env.action_space)
        self._enough = env.spec.reward_threshold if success_return is None else success_return
        self.fps = max(1, round(env.metadata.get("render_fps") or 30))

        self._is_dict = isinstance(env.observation_space, spaces.Dict)
        parts = self._parts(env.observation_space)
        self._pictures = {f"observation/{n}": n for n, space in parts.items() if _is_picture(space)}
        self._numbers = {name: space for name, space in parts.items() if not _is_picture(space)}
        if odd := [space for space in self._numbers.values() if not space.is_np_flattenable]:
            raise UserError(f"{id} observes {odd[0]}, which has no fixed size. Wrap it in a Box.")
        self._renders = IMAGE not in self._pictures and _can_render(env, args)
        self.cameras = (IMAGE,) * self._renders + tuple(self._pictures)
        self.sensors = (STATE,) if self._numbers else ()
        if hasattr(env.unwrapped, "demonstrate"):
            self.demonstrate = self._demonstrate

    def reset(self, case: Case) -> None:
        if case.task != 0 or case.start < 0:
            raise UserError(f"{self._id} has no {case}: its task is 0, and a start is a seed.")
        self._seen, _ = self._env.reset(seed=int(case.start))
        self._return = 0.0

    def observe(self, keys: Collection[str], side: int) -> View:
        from gymnasium.spaces import flatten

        parts = self._parts(self._seen)
        view: View = {key: _rgb(parts[n]) for key, n in self._pictures.items() if key in keys}
        if self._renders and IMAGE in keys:
            view[IMAGE] = _rgb(self._env.render())
        if self._numbers:
            numbers = [flatten(space, parts[name]) for name, space in self._numbers.items()]
            view[STATE] = np.concatenate(numbers).astype(np.float32)
        return view | {"prompt": self._prompt}

    def step(self, command: np.ndarray) -> Step:
        self._seen, reward, ended, truncated, info = self._env.step(self._action(command))
        self._return += float(reward)
        success = info.get("success", info.get("is_success"))
        if success is None:  # judged at the end, as a return can fall again
            over = ended or truncated
            success = over and self._enough is not None and self._return >= self._enough
        return Step(float(reward), bool(success), bool(ended), bool(truncated))

    def close(self) -> None:
        self._env.close()

    def _action(self, command: np.ndarray) -> Any:
        space, command = self._env.action_space, np.asarray(command)
        if command.shape != (self._width,):
            raise UserError(
                f"{self._id} takes commands of {self._width} numbers, for {space}, but this one "
                f"has the shape {list(command.shape)}. Use a policy with that many."
            )
        if not np.isfinite(command).all():
            raise UserError(f"The command {command.tolist()} is not finite. Check the policy.")
        if self._discrete:
            return int(space.start + command.argmax())
        action = command.reshape(space.shape).clip(space.low, space.high)
        return (action if space.dtype.kind == "f" else action.round()).astype(space.dtype)

    def _demonstrate(self) -> np.ndarray:
        """The environment's method gives one of its own actions."""
        from gymnasium.spaces import flatten

        action = self._env.unwrapped.demonstrate()
        return flatten(self._env.action_space, action).astype(np.float32)

    def _parts(self, whole: Any) -> dict[str, Any]:
        return dict(whole.items()) if self._is_dict else {"image": whole}


def _make(id: str, args: dict[str, Any]) -> Any:
    try:
        import gymnasium
    except ImportError as error:
        raise UserError(extras.missing("gym", "A Gymnasium environment")) from error
    spec = id
    if ".py:" in id:
        from cosmos_ray.plugins import load_object

        entry = load_object(id, "simulator")
        spec = gymnasium.envs.registration.EnvSpec(id.rpartition(":")[2], entry)
    try:
        return gymnasium.make(spec, **{"disable_env_checker": True} | args)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise UserError(
            f"simulator: Gymnasium cannot make {id!r:.200}: {str(error).rstrip('.')}. Check the "
            "id and simulator.args. Write MODULE:ID for an id that a module registers."
        ) from error


def _can_render(env: Any, args: dict[str, Any]) -> bool:
    """Only trying shows whether a library or a display is missing."""
    if args.get("render_mode", "rgb_array") != "rgb_array":
        return False
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        return False
    env.unwrapped.render_mode = "rgb_array"  # not every constructor takes it
    env.reset(seed=0)
    try:
        return np.ndim(env.render()) == 3
    except Exception:
        if "render_mode" in args:  # whoever asks for it wants the reason
            raise
        return False


def _is_picture(space: Any) -> bool:
    """Bytes of [H, W], [H, W, C] or [C, H, W], with one or three channels."""
    shape: tuple[int, ...] = space.shape or ()
    if (
        space.dtype != np.uint8
        or len(shape) not in (2, 3)
        or np.max(getattr(space, "high", 0)) < 255
    ):
        return False
    return len(shape) == 2 or shape[2] in (1, 3) or shape[0] in (1, 3)


def _rgb(picture: np.ndarray) -> np.ndarray:
    picture = np.atleast_3d(picture)
    if picture.shape[2] not in (1, 3):
        picture = np.moveaxis(picture, 0, 2)
    return np.broadcast_to(picture, (*picture.shape[:2], 3)).astype(np.uint8, order="C")
