"""Any Gymnasium environment as a `BatchEnv`, with its instances in worker processes."""

from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.envs.adapter import TimeStep
from engine.envs.frames import convert_to_rgb
from engine.envs.maze_editing import Cell, Maze
from engine.envs.presets.catalog import Split
from engine.envs.protocol import ResetResult, StepResult
from engine.envs.spec import EnvSpec, resolve_env
from engine.envs.worker import Worker
from engine.envs.worker_pool import WorkerPool
from engine.seeding import derive_seed

MAX_BATCH_FRAME_BYTES = 32 * 2**20


class GymnasiumEnv:
    """A batch of episodes. Environment `i` of the batch lives in worker `i % worker_count`.

    Observations are CPU tensors [n, height, width, channels] in the environment's dtype. The "train" split has no
    goal (`goal_observations` repeats the first observation), never reports success, and ends an episode only when
    the environment truncates it or terminates it without success.

    For an environment that declares no step limit, `max_steps` rises from 200 if it proves to truncate later.
    """

    oracle = None

    def __init__(self, spec: EnvSpec, workers: int | None = None, split: Split = "test") -> None:
        self.spec = spec
        self.name = spec.name
        self.split = split
        self._pool = WorkerPool(spec, split, workers)
        description = self._pool.description
        self.action_space = description.action_space
        self.max_steps = description.max_steps
        self.frame_shape = description.frame_shape
        self.frame_dtype = np.dtype(description.frame_dtype)
        frame_bytes = prod(self.frame_shape) * self.frame_dtype.itemsize
        instance_limit = self._pool.worker_count * spec.envs_per_worker
        self.batch_size = max(1, min(instance_limit, MAX_BATCH_FRAME_BYTES // frame_bytes))
        self.step_counts = torch.zeros(0, dtype=torch.long)
        self._time_steps: list[TimeStep] = []
        self._goal_frames: list[NDArray[Any]] = []

    def reset(self, seed: int, episode_indices: Sequence[int]) -> ResetResult:
        """Start the given episodes of `seed`. Environment `i` of the batch runs `episode_indices[i]`."""
        episodes = [int(index) for index in episode_indices]
        rows_by_worker = self._group_by_worker(range(len(episodes)))
        for worker_index, rows in rows_by_worker.items():
            self._pool.submit(worker_index, Worker.reset, seed, rows, [episodes[row] for row in rows])
        self._time_steps = self._gather(rows_by_worker)
        self._goal_frames = [step.frame if step.goal_frame is None else step.goal_frame for step in self._time_steps]
        self.step_counts = torch.zeros(len(episodes), dtype=torch.long)
        return ResetResult(
            observations=torch.from_numpy(self._stack([step.frame for step in self._time_steps])),
            goal_observations=torch.from_numpy(self._stack(self._goal_frames)),
            planner_seeds=[derive_seed("env planner", seed, index) for index in episodes],
        )

    def step(self, actions: Tensor, env_indices: Tensor) -> StepResult:
        """Apply `actions` [n, action_size], clipped to the action space, to the environments `env_indices` [n]."""
        indices = env_indices.tolist()
        action_array = actions.detach().cpu().double().numpy()
        rows_by_worker = self._group_by_worker(indices)
        for worker_index, rows in rows_by_worker.items():
            self._pool.submit(worker_index, Worker.step, [indices[row] for row in rows], action_array[rows])
        time_steps = self._gather(rows_by_worker)
        for index, time_step in zip(indices, time_steps, strict=True):
            self._time_steps[index] = time_step
            self.max_steps = max(self.max_steps, time_step.max_steps)
        self.step_counts[indices] += 1
        return StepResult(
            observations=torch.from_numpy(self._stack([step.frame for step in time_steps])),
            success=torch.tensor([step.success for step in time_steps], dtype=torch.bool),
            done=torch.tensor([step.done for step in time_steps], dtype=torch.bool),
        )

    def get_maze(self, env_index: int) -> Maze | None:
        """The cells of environment `env_index`, or `None` unless it is a maze preset. For drawing and editing only."""
        return self._call_worker(Worker.get_maze, env_index)

    def set_walls(self, env_index: int, walls: frozenset[Cell]) -> Tensor:
        """Replace a maze's walls until the next `reset`, and return its observation [1, height, width, channels]."""
        frame = self._call_worker(Worker.set_walls, env_index, walls)
        self._time_steps[env_index] = self._time_steps[env_index]._replace(frame=frame)
        return torch.from_numpy(self._stack([frame]))

    def get_positions(self) -> Tensor | None:
        """The latest `info["position"]` of the whole batch [n, d], or `None`. For drawing and probes only."""
        positions = [step.position for step in self._time_steps if step.position is not None]
        if not positions or len(positions) < len(self._time_steps):
            return None
        return torch.from_numpy(np.stack(positions))

    def render(self) -> NDArray[np.uint8]:
        """The latest frames of the whole batch as RGB [n, height, width, 3]."""
        return self.convert_to_rgb(self._stack([step.frame for step in self._time_steps]))

    def render_goals(self) -> NDArray[np.uint8]:
        """The goal frames of the whole batch as RGB [n, height, width, 3]."""
        return self.convert_to_rgb(self._stack(self._goal_frames))

    def convert_to_rgb(self, observations: Tensor | NDArray[Any]) -> NDArray[np.uint8]:
        """Convert this environment's observations [..., height, width, channels] to RGB for display."""
        return convert_to_rgb(np.asarray(observations), self._pool.description.value_range)

    def close(self) -> None:
        """Stop the worker processes."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call_worker(self, function: Callable[..., Any], env_index: int, *arguments: object) -> Any:
        (worker_index,) = self._group_by_worker([env_index])
        self._pool.submit(worker_index, function, env_index, *arguments)
        return self._pool.receive_all()[worker_index]

    def _group_by_worker(self, env_indices: Sequence[int]) -> dict[int, list[int]]:
        """For each worker, the rows of `env_indices` that it owns."""
        if self._pool.has_pending_requests:  # left by an interrupted call
            self._pool.receive_all()
        rows_by_worker: dict[int, list[int]] = {}
        for row, env_index in enumerate(env_indices):
            rows_by_worker.setdefault(env_index % self._pool.worker_count, []).append(row)
        return rows_by_worker

    def _gather(self, rows_by_worker: dict[int, list[int]]) -> list[TimeStep]:
        time_steps: dict[int, TimeStep] = {}
        for worker_index, reply in self._pool.receive_all().items():
            time_steps.update(zip(rows_by_worker[worker_index], reply, strict=True))
        return [time_steps[row] for row in range(len(time_steps))]

    def _stack(self, frames: list[NDArray[Any]]) -> NDArray[Any]:
        return np.stack(frames) if frames else np.empty((0, *self.frame_shape), self.frame_dtype)


def open_env(env: str | Path | EnvSpec, workers: int | None = None, split: Split = "test") -> GymnasiumEnv:
    """Start `workers` processes (default: one a core, at most 8) for anything that `--env` takes."""
    return GymnasiumEnv(resolve_env(env), workers, split)
