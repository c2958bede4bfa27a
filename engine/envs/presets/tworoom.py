"""stable-worldmodel's TwoRoom with a goal image, under its published protocol or a harder one."""

from itertools import combinations
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray
from stable_worldmodel.envs.two_room import ExpertPolicy, TwoRoomEnv

from engine.envs.presets.catalog import Split, TwoRoomArguments
from engine.seeding import derive_seed

GOAL_OFFSET_STEPS = 25
EXPERT_EPISODE_STEPS = 100
EXPERT_ACTION_NOISE = 2.0
EXPERT_REPEAT_PROBABILITY = 0.05
SUCCESS_RADIUS = 16.0
HARD_SUCCESS_RADIUS = 8.0

# In pixels. The agent's radius of 7 keeps its center this far from the border and from the middle of the wall.
POSITION_RANGE = (21.0, 203.0)
WALL_CLEARANCE = 12.5
DEFAULT_DOOR = 49
TRAIN_DOORS = tuple(range(28, 197, 12))
TEST_DOORS = tuple(door for door in range(28, 197) if door not in TRAIN_DOORS)
MIN_COLOR_DISTANCE = 64.0


def choose_colors(arguments: TwoRoomArguments) -> list[NDArray[np.uint8]]:
    """The agent, floor and wall colors. A random color is at least `MIN_COLOR_DISTANCE` from the other two in RGB."""
    rng = np.random.default_rng(derive_seed("tworoom colors", arguments.color_seed))
    settings = (arguments.agent_color, arguments.floor_color, arguments.wall_color)
    pairs = [(i, j) for i, j in combinations(range(3), 2) if "random" in (settings[i], settings[j])]
    while True:
        colors = [rng.integers(256, size=3) if setting == "random" else np.array(setting) for setting in settings]
        if all(np.linalg.norm(colors[i] - colors[j]) >= MIN_COLOR_DISTANCE for i, j in pairs):
            return [color.astype(np.uint8) for color in colors]


class TwoRoomTask(gymnasium.Env):
    """Goal reaching in `swm/TwoRoom-v1`."""

    def __init__(self, split: Split, arguments: TwoRoomArguments, hard: bool) -> None:
        self.split = split
        self.hard = hard
        self.env = TwoRoomEnv()
        self.action_space = self.env.action_space
        self.observation_space = self.env.observation_space
        agent_color, floor_color, wall_color = choose_colors(arguments)
        self._colors = {
            "agent.color": agent_color,
            "background.color": floor_color,
            "door.color": floor_color,
            "wall.color": wall_color,
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        door = DEFAULT_DOOR
        if self.hard:
            door = int(self.np_random.choice(TRAIN_DOORS if self.split == "train" else TEST_DOORS))
        if self.hard or self.split == "train":
            start_side = int(self.np_random.choice([-1, 1]))
            start = self._sample_position(start_side)
            goal = self._sample_position(-start_side)
        else:
            start, goal = self._sample_expert_segment()
        variation_values = {**self._colors, "door.position": np.full(TwoRoomEnv.MAX_DOOR, door)}
        reset_options = {"variation": (), "variation_values": variation_values, "target_state": goal}
        self.env.reset(seed=seed, options={**reset_options, "state": goal})
        goal_frame = self.env.render()
        state, _ = self.env.reset(seed=seed, options={**reset_options, "state": start})
        return state, {"goal": goal_frame, "position": start, "goal_position": goal}

    def step(self, action: NDArray[Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state, _, _, _, info = self.env.step(action)
        success = info["distance_to_target"] < (HARD_SUCCESS_RADIUS if self.hard else SUCCESS_RADIUS)
        return state, float(success), success, False, {"position": info["state"]}

    def render(self) -> Any:
        return self.env.render()

    def _sample_position(self, side: int) -> NDArray[np.float32]:
        """A uniform position in the left (`side` -1) or the right (1) room."""
        offset = self.np_random.uniform(WALL_CLEARANCE, POSITION_RANGE[1] - TwoRoomEnv.WALL_CENTER)
        return np.array([TwoRoomEnv.WALL_CENTER + side * offset, self.np_random.uniform(*POSITION_RANGE)], np.float32)

    def _sample_expert_segment(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Two states `GOAL_OFFSET_STEPS` apart, uniform over the segments of the noisy expert's episodes.

        Rejection sampling discards an episode that ends before the segment does, and a start that is already a success.
        """
        while True:
            episode_seed = int(self.np_random.integers(2**31))
            start_step = int(self.np_random.integers(1, EXPERT_EPISODE_STEPS - GOAL_OFFSET_STEPS + 1))
            expert = ExpertPolicy(
                action_noise=EXPERT_ACTION_NOISE, action_repeat_prob=EXPERT_REPEAT_PROBABILITY, seed=episode_seed
            )
            expert.set_env(self.env)
            _, info = self.env.reset(seed=episode_seed)
            positions = [info["state"]]
            terminated = False
            while len(positions) <= start_step + GOAL_OFFSET_STEPS and not terminated:
                _, _, terminated, _, info = self.env.step(expert.get_action(info))
                positions.append(info["state"])
            if len(positions) > start_step + GOAL_OFFSET_STEPS:
                start = positions[start_step]
                if np.linalg.norm(positions[-1] - start) >= SUCCESS_RADIUS:
                    return start, positions[-1]
