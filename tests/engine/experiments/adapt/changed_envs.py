"""Environments for the adaptation tests."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import tomli_w
from gymnasium.spaces import Box


def write_config(path, function, **arguments):
    """Write the TOML file of the environment that `function` of this module makes."""
    Path(path).write_text(tomli_w.dumps({"env": f"{__file__}:{function}", "arguments": arguments}))
    return path


class PointEnv(gymnasium.Env):
    """A red disc in a 24 px frame. A third action value has no effect.

    While `crash_file` exists, the process dies at the 40th step of an episode.
    """

    def __init__(self, gain=1.0, action_size=3, episode_steps=1000, crash_file="", side=24):
        self.gain = gain
        self.episode_steps = episode_steps
        self.crash_file = crash_file
        self.side = side
        self.action_space = Box(-2, 2, (action_size,), np.float32)
        self.observation_space = Box(0, 255, (side, side, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.position = self.np_random.uniform(3, 21, 2)
        return self._render_frame(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.step_count += 1
        if self.step_count == 40 and Path(self.crash_file).is_file():
            os._exit(3)
        self.position = (self.position + 0.5 * self.gain * action[:2]).clip(3, 21)
        return self._render_frame(), 0.0, False, self.step_count >= self.episode_steps, {}

    def _render_frame(self):
        rows, columns = np.mgrid[: self.side, : self.side]
        frame = np.full((self.side, self.side, 3), 20, np.uint8)
        frame[..., 0] += (220 * (3 - np.hypot(columns - self.position[0], rows - self.position[1])).clip(0, 1)).astype(
            np.uint8
        )
        return frame


def make_changed_room(colors=((1, 0), (0, 1)), floor=(0, 0), axes=((1, 0), (0, 1))):
    """The standard room. Its channels are mixed by `colors` and added to `floor`, and its actions mapped by `axes`."""
    from engine.world.gym import TwoRooms

    def recolor(frame):
        return (np.einsum("ij,jhw->ihw", colors, frame) + np.reshape(floor, (2, 1, 1))).clip(0, 1).astype(np.float32)

    class ChangedRoom(TwoRooms):
        def reset(self, **arguments):
            frame, info = super().reset(**arguments)
            return recolor(frame), {"goal": recolor(info["goal"])}

        def step(self, action):
            frame, reward, is_success, _, _ = super().step(action @ np.array(axes))
            return recolor(frame), reward, is_success, False, {}

    return ChangedRoom()
