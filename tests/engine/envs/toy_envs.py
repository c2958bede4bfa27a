"""Small Gymnasium environments that the tests load as `toy_envs.py:Name`."""

import ctypes
import os
import sys
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

HEIGHT = 12
WIDTH = 16


def draw_frame(position):
    frame = np.full((HEIGHT, WIDTH, 3), 40, np.uint8)
    frame[round(position[1]), round(position[0])] = (255, 128, 0)
    return frame


FORMATS = {
    "channels_last": lambda frame: frame,
    "channels_first": lambda frame: frame.transpose(2, 0, 1),
    "gray": lambda frame: frame[..., 0],
    "float": lambda frame: frame.astype(np.float32) / 255,
    "uint16": lambda frame: frame.astype(np.uint16) * 257,
    "stacked": lambda frame: np.stack([frame * 0, frame]),
}


class DotEnv(gymnasium.Env):
    """One pixel moves by the action. It is a success within 1 of the goal."""

    def __init__(self, image_format="channels_last", global_noise=0.0):
        self.convert = FORMATS[image_format]
        self.global_noise = global_noise
        self.action_space = Box(-1.0, 1.0, (2,), np.float32)
        self.observation_space = Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reset_seed = seed
        self.position = self.np_random.uniform((0, 0), (4, HEIGHT - 1))
        self.goal = np.array((options or {}).get("goal", self.np_random.uniform((10, 0), (WIDTH - 1, HEIGHT - 1))))
        return self.observe(), {"goal": self.convert(draw_frame(self.goal)), "position": self.position}

    def step(self, action):
        assert self.action_space.contains(action)
        displacement = action + self.global_noise * np.random.normal(size=2)
        self.position = np.clip(self.position + displacement, 0, (WIDTH - 1, HEIGHT - 1))
        success = bool(np.linalg.norm(self.position - self.goal) < 1)
        return self.observe(), 0.0, success, False, {"position": self.position}

    def observe(self):
        return self.convert(draw_frame(self.position))


class StateEnv(DotEnv):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def observe(self):
        return self.position

    def render(self):
        return draw_frame(self.position) if self.render_mode == "rgb_array" else None


class NoImageEnv(DotEnv):
    def observe(self):
        return self.position


class DictEnv(DotEnv):
    def __init__(self, cameras=("top",)):
        super().__init__()
        self.cameras = cameras

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {}

    def observe(self):
        images = {camera: draw_frame(self.position) // (index + 1) for index, camera in enumerate(self.cameras)}
        return {"cameras": images, "desired_goal": draw_frame(self.goal), "xy": self.position}


class NoGoalEnv(DotEnv):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"level": 1}


class DiscreteEnv(DotEnv):
    def __init__(self):
        super().__init__()
        self.action_space = Discrete(4)


class TrapEnv(DotEnv):
    """Terminates without success at the first step."""

    def step(self, action):
        return self.observe(), 0.0, True, False, {"success": False}


class CountingEnv(DotEnv):
    """Truncates by its own count, which no attribute of a usual name reveals."""

    def __init__(self, duration):
        super().__init__()
        self.duration = duration

    def reset(self, **arguments):
        self.count = 0
        return super().reset(**arguments)

    def step(self, action):
        self.count += 1
        return self.observe(), 0.0, False, self.count >= self.duration, {}


class BoxEnv(DotEnv):
    """Keeps the last action, in a `Box` of the given bounds."""

    def __init__(self, low, high, dtype):
        super().__init__()
        self.action_space = Box(np.array(low, float).astype(dtype), np.array(high, float).astype(dtype), dtype=dtype)

    def step(self, action):
        self.last_action = action
        return self.observe(), 0.0, False, False, {}


class FailingEnv(DotEnv):
    """Prints at every step. Fails in the episode of `failing_seed`, unless `repair_marker` exists."""

    def __init__(self, failure, failing_seed, repair_marker="/nonexistent"):
        super().__init__()
        self.failure = failure
        self.failing_seed = failing_seed
        self.repair_marker = Path(repair_marker)

    def step(self, action):
        print("stepping", flush=True)
        if self.reset_seed == self.failing_seed and not self.repair_marker.exists():
            if self.failure == "exception":
                raise RuntimeError("motor\noverheated")
            if self.failure == "exit":
                sys.exit(3)
            if self.failure == "signal":
                os.kill(os.getpid(), 9)
            Path("hanging.pid").write_text(f"{os.getpid()}\n")
            ctypes.PyDLL(None).sleep(600)  # holds the interpreter lock
        return super().step(action)


class ModuleCheckEnv(DotEnv):
    def step(self, action):
        assert "torch" not in sys.modules
        return super().step(action)


class TexturedMujocoEnv(gymnasium.Env):
    """Builds a new Gymnasium MuJoCo renderer in each episode, showing a texture whose color depends on the seed."""

    action_space = Box(-1.0, 1.0, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        import mujoco
        from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

        super().reset(seed=seed)
        color = " ".join(map(str, self.np_random.uniform(size=3)))
        model = mujoco.MjModel.from_xml_string(
            f"""<mujoco><visual><quality shadowsize="0"/></visual><asset>
            <texture name="t" type="2d" builtin="flat" rgb1="{color}" rgb2="{color}" width="4" height="4"/>
            <material name="m" texture="t"/></asset>
            <worldbody><geom type="plane" size="5 5 1" material="m"/></worldbody></mujoco>"""
        )
        data = mujoco.MjData(model)
        mujoco.mj_forward(model, data)
        self.renderer = MujocoRenderer(model, data, width=16, height=16)
        frame = self.renderer.render("rgb_array")
        return frame, {"goal": frame}

    def step(self, action):
        return self.renderer.render("rgb_array"), 0.0, False, False, {}


def make_time_limited():
    return gymnasium.wrappers.TimeLimit(DotEnv(), 300)


def make_nothing():
    return None


class RightwardPolicy:
    def __init__(self, action_space, rng):
        assert action_space.size == 2

    def act(self, frame):
        assert frame.shape == (HEIGHT, WIDTH, 3)
        return [5.0, 0.5]
