"""The table of presets and the schemas of their arguments. Importing this loads no environment package."""

import sys
from ctypes.util import find_library
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.schema import IntField, Schema, Seed

MAX_TRAIN_LAYOUTS = 1000
Split = Literal["train", "test"]
ColorChannel = Annotated[IntField, Field(ge=0, le=255)]
Color = tuple[ColorChannel, ColorChannel, ColorChannel] | Literal["random"]

# By top-level module. These name the packages of the extras, since `.[extra]` would work only in a checkout.
# ogbench declares dm_control, which does not install on current Pythons; its mazes never use it.
INSTALL_COMMANDS = {
    "gymnasium": "pip install gymnasium",
    "pygame": "pip install gymnasium pygame-ce",
    "stable_worldmodel": "pip install stable-worldmodel opencv-python-headless imageio",
    "mujoco": "pip install mujoco gymnasium-robotics tqdm",
    "gymnasium_robotics": "pip install mujoco gymnasium-robotics tqdm",
    "ogbench": "pip install mujoco gymnasium-robotics tqdm && pip install --no-deps ogbench",
}
RENDERER_INSTALL_COMMAND = "apt-get install libosmesa6"


def has_renderer_library() -> bool:
    """Whether a library for rendering MuJoCo without a screen is installed. This does not load it."""
    return sys.platform != "linux" or any(find_library(name) for name in ("OSMesa", "EGL"))


class NoArguments(Schema):
    """The arguments of a preset that takes none."""


class TwoRoomArguments(Schema):
    """The colors of stable-worldmodel's TwoRoom. `color_seed` fixes the random ones for all episodes."""

    agent_color: Color = (255, 0, 0)
    floor_color: Color = (255, 255, 255)
    wall_color: Color = (0, 0, 0)
    color_seed: Seed = 0


class DiverseMazeArguments(Schema):
    """The layouts and goals of Diverse Maze."""

    layout_file: str | None = None  # test episodes, and training layouts unless `train_layout_file` is set
    train_layout_file: str | None = None
    train_layouts: Annotated[IntField, Field(ge=1, le=MAX_TRAIN_LAYOUTS)] | None = None  # default: 5, or a whole file
    band: tuple[IntField, IntField] | None = None  # inclusive range of the start-to-goal distance, in cells

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if self.band is not None and not 1 <= self.band[0] <= self.band[1]:
            raise ValueError(f"band must be [minimum, maximum] with 1 <= minimum <= maximum, got {list(self.band)}")
        return self


FILE_ARGUMENTS = ("layout_file", "train_layout_file")


@dataclass(frozen=True)
class Preset:
    """One benchmark: how to construct it, its protocol, and the default size of a training set."""

    description: str
    entry_point: str  # `module:callable` in this package, called with `split`, `arguments` and `parameters`
    modules: tuple[str, ...]  # top-level modules that must be installed, the most specific first
    max_steps: int
    action_repeat: int  # simulator steps per agent step
    collect_episodes: int
    collect_steps: int
    arguments_schema: type[Schema] = NoArguments
    parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_renderer(self) -> bool:
        return "mujoco" in self.modules

    @property
    def install_command(self) -> str:
        return INSTALL_COMMANDS[self.modules[0]]

    def find_missing_modules(self) -> list[str]:
        """The required modules that are not installed. Imports none of them."""
        return [module for module in self.modules if find_spec(module) is None]


def _make_tworoom_preset(description: str, *, max_steps: int, hard: bool) -> Preset:
    return Preset(
        description=description,
        entry_point="tworoom:TwoRoomTask",
        modules=("stable_worldmodel", "gymnasium"),
        max_steps=max_steps,
        action_repeat=1,
        collect_episodes=200,
        collect_steps=49,
        arguments_schema=TwoRoomArguments,
        parameters={"hard": hard},
    )


def _make_pointmaze_preset(env_id: str, *, simulator_steps: int) -> Preset:
    return Preset(
        description=f"{env_id} from above; random start and goal; within 0.5",
        entry_point="pointmaze:FixedMazeTask",
        modules=("gymnasium_robotics", "mujoco", "gymnasium"),
        max_steps=simulator_steps // 4,
        action_repeat=4,
        collect_episodes=200,
        collect_steps=49,
        parameters={"env_id": env_id},
    )


def _make_diverse_maze_preset(description: str, *, max_steps: int, size: int) -> Preset:
    return Preset(
        description=description,
        entry_point="pointmaze:DiverseMazeTask",
        modules=("gymnasium_robotics", "mujoco", "gymnasium"),
        max_steps=max_steps,
        action_repeat=4,
        collect_episodes=200,
        collect_steps=49,
        arguments_schema=DiverseMazeArguments,
        parameters={"size": size},
    )


def _make_ogbench_preset(maze: str) -> Preset:
    return Preset(
        description=f"OGBench's five tasks in pointmaze-{maze}, from above; within 1.0",
        entry_point="ogbench_maze:OGBenchMazeTask",
        modules=("ogbench", "mujoco", "gymnasium"),
        max_steps=200,
        action_repeat=5,
        collect_episodes=200,
        collect_steps=49,
        parameters={"env_id": f"pointmaze-{maze}-v0"},
    )


def _make_point_rooms_preset(description: str, **parameters: Any) -> Preset:
    return Preset(
        description=description,
        entry_point="point_rooms:PointRoomsTask",
        modules=("gymnasium",),
        max_steps=100,
        action_repeat=1,
        collect_episodes=200,
        collect_steps=49,
        parameters=parameters,
    )


PRESETS = {
    "swm-tworoom": _make_tworoom_preset(
        "stable-worldmodel's TwoRoom; the goal is 25 expert steps ahead; within 16 px", max_steps=50, hard=False
    ),
    "swm-tworoom-hard": _make_tworoom_preset(
        "TwoRoom with a random door and the goal in the other room; within 8 px", max_steps=150, hard=True
    ),
    "pointmaze-umaze": _make_pointmaze_preset("PointMaze_UMaze-v3", simulator_steps=300),
    "pointmaze-medium": _make_pointmaze_preset("PointMaze_Medium-v3", simulator_steps=600),
    "pointmaze-large": _make_pointmaze_preset("PointMaze_Large-v3", simulator_steps=800),
    "diverse-maze": _make_diverse_maze_preset(
        "PointMaze on unseen 6×6 layouts; goals 5 or more cells away; within 0.5", max_steps=200, size=6
    ),
    "diverse-maze-large": _make_diverse_maze_preset(
        "PointMaze on unseen 10×10 layouts; goals 5-8, 9-12 and 13-16 cells away; within 0.5", max_steps=500, size=10
    ),
    "ogbench-pointmaze-medium": _make_ogbench_preset("medium"),
    "ogbench-pointmaze-large": _make_ogbench_preset("large"),
    "ogbench-pointmaze-giant": _make_ogbench_preset("giant"),
    "point-jpeg": _make_point_rooms_preset(
        "Two rooms through noise and JPEG 75, with a goal marker; within 2 px",
        jpeg_quality=75,
        noise_std=8,
        has_marker=True,
    ),
    "point-distractor": _make_point_rooms_preset(
        "Two rooms with a second disc that moves by itself; within 2 px", has_distractor=True
    ),
    "pendulum": Preset(
        description="Pendulum-v1; swing from rest to the angle in the goal image; within 0.15 rad",
        entry_point="pendulum:PendulumTask",
        modules=("pygame", "gymnasium"),
        max_steps=30,
        action_repeat=3,
        collect_episodes=400,
        collect_steps=49,
    ),
}
