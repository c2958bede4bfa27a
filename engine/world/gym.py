"""The built-in world in Gymnasium's interface: `gymnasium.make("engine.world.gym:TwoRooms-v0", door=0.8)`."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import NDArray

from engine.envs.two_rooms import TwoRoomsEnv
from engine.errors import InputError, make_unknown_name_error
from engine.world.camera import IMAGE_SIZE
from engine.world.catalog import find_room
from engine.world.episodes import sample_episode
from engine.world.room import Point, standard_room

type Array = NDArray[np.float32]
RENDER_SCALE = 8  # rendered pixels to a pixel of the observation
RESET_OPTIONS = ("start", "goal")
_ONLY_ENV = torch.zeros(1, dtype=torch.long)


class TwoRooms(gymnasium.Env[Array, Array]):
    """A `TwoRoomsEnv` of one episode at a time. The reward is 1 on reaching the goal, whose image is `info["goal"]`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, door: float | None = None, room: str | None = None, render_mode: str | None = None) -> None:
        if door is not None and room is not None:
            raise InputError(f"give door or room, not both (got door={door}, room={room!r})")
        self.room = standard_room(0.5 if door is None else door) if room is None else find_room(room)
        self.render_mode = render_mode
        self.observation_space = Box(0, 1, (2, IMAGE_SIZE, IMAGE_SIZE), np.float32)
        self.action_space = Box(-1, 1, (2,), np.float32)
        self._env = TwoRoomsEnv([self.room])
        self._episode_index = -1

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """After `reset(seed=S)`, the episodes are those of `lab eval --seed S`. `options` takes `start` and `goal`."""
        points = {name: _parse_point(name, value) for name, value in (options or {}).items()}
        super().reset(seed=seed)
        self._episode_index = self._episode_index + 1 if seed is None else 0
        episode = sample_episode(self.room, self.np_random_seed, self._episode_index, **points)
        self._reset_result = self._env.start(self.np_random_seed, [episode])
        return self._reset_result.observations[0].numpy(), self._get_info()

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        actions = torch.tensor(np.asarray(action, np.float32))[None]
        if actions.shape != (1, 2) or not actions.isfinite().all():
            raise InputError(f"action must be two finite numbers, not {action}")
        observations, success, done = self._env.step(actions, _ONLY_ENV)
        return observations[0].numpy(), float(success), bool(success), bool(done & ~success), self._get_info()

    def render(self) -> Any:
        """The agent in red, the goal in green and the walls in blue, with y upwards."""
        if self.render_mode is None:
            return None
        agent, walls = self._env.observe(_ONLY_ENV)[0]
        colors = np.stack([agent, self._reset_result.goal_observations[0, 0], walls], -1)[::-1]
        return (255 * colors).astype(np.uint8).repeat(RENDER_SCALE, 0).repeat(RENDER_SCALE, 1)

    def _get_info(self) -> dict[str, Any]:
        return {
            "goal": self._reset_result.goal_observations[0].numpy().copy(),
            "position": self._env.positions[0].numpy().copy(),
            "planner_seed": self._reset_result.planner_seeds[0],
        }


def _parse_point(name: str, value: Any) -> Point | None:
    if name not in RESET_OPTIONS:
        raise make_unknown_name_error("reset option", str(name), RESET_OPTIONS)
    if value is None:
        return None
    try:
        x, y = map(float, value)
    except (TypeError, ValueError):
        raise InputError(f"reset option '{name}' must be two numbers, not {value!r}") from None
    return x, y


gymnasium.register("TwoRooms-v0", f"{__name__}:TwoRooms")
