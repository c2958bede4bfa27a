"""The built-in world as a batched environment. It runs in NumPy, whose calls cost less than PyTorch's."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.action_space import ActionSpace
from engine.envs.protocol import ResetResult, StepResult
from engine.seeding import derive_seed
from engine.tensors import apply_by_group
from engine.world.camera import render, render_agents, render_walls
from engine.world.episodes import EpisodeSpec, sample_episode
from engine.world.geometry import compute_pairwise_walking_distances, walking_distance
from engine.world.room import Room
from engine.world.rules import compute_path_ratio, has_reached_goal
from engine.world.simulator import FloatArray, move_agents, stack_walls

type Camera = Callable[[Room, Tensor], Tensor]  # positions [n, 2] in a room to observations [n, ...]


class TwoRoomsEnv:
    """Implements `BatchEnv` and `StateOracle`. One step takes the same array operations for any number of `rooms`."""

    action_space = ActionSpace(low=(-1, -1), high=(1, 1))

    def __init__(self, rooms: Sequence[Room], device: torch.device | str = "cpu", camera: Camera = render) -> None:
        self.device = torch.device(device)
        self.camera = camera
        self._set_rooms(rooms)

    @property
    def oracle(self) -> "TwoRoomsEnv":
        return self

    @property
    def positions(self) -> Tensor:
        """Each agent's position [batch, 2]. A later step does not change the result."""
        return torch.tensor(self._positions, device=self.device)

    @property
    def goals(self) -> Tensor:
        """Each episode's goal [batch, 2]."""
        return torch.tensor(self._goals, device=self.device)

    @property
    def step_counts(self) -> Tensor:
        """The steps [batch] that each episode has taken."""
        return torch.tensor(self._step_counts)

    def reset(self, seed: int, episode_indices: Sequence[int]) -> ResetResult:
        """Start the protocol's episodes `episode_indices` of `seed`. Episode `i` is in `rooms[i % len(rooms)]`."""
        rooms = [self.rooms[index % len(self.rooms)] for index in episode_indices]
        episodes = [sample_episode(room, seed, index) for room, index in zip(rooms, episode_indices, strict=True)]
        return self.start(seed, episodes)

    def start(
        self, seed: int, episodes: Sequence[EpisodeSpec], room_indices: Sequence[int] | None = None
    ) -> ResetResult:
        """Start `episodes`, whose starts and goals are given. Without `room_indices`, rooms alternate as in `reset`."""
        self.episodes = list(episodes)
        self._positions = np.array([episode.start for episode in episodes], np.float32)
        self._goals = np.array([episode.goal for episode in episodes], np.float32)
        self._step_counts = np.zeros(len(episodes), np.int64)
        self._assign_rooms(room_indices or [episode.index % len(self.rooms) for episode in episodes])
        rows = np.arange(len(episodes))
        seeds = [
            derive_seed("search", self.get_room(env_index).walls, seed, episode.index)
            for env_index, episode in enumerate(episodes)
        ]
        return ResetResult(self._render(rows, self._positions), self._render(rows, self._goals), seeds)

    def step(self, actions: Tensor, env_indices: Tensor) -> StepResult:
        """Apply `actions` [n, 2], which are clipped to length 1."""
        rows = env_indices.numpy(force=True)
        walls = self._walls if len(self.rooms) == 1 else self._walls[..., self._room_indices[rows]]
        positions = move_agents(walls, self._positions[rows], actions.numpy(force=True).astype(np.float32))
        self._positions[rows] = positions
        self._step_counts[rows] += 1
        success = has_reached_goal(positions, self._goals[rows])
        done = success | (self._step_counts >= self._step_limits)[rows]
        flags = (torch.from_numpy(flag).to(self.device) for flag in (success, done))
        return StepResult(self._render(rows, positions), *flags)

    def observe(self, env_indices: Tensor) -> Tensor:
        """The present observations [n, ...]."""
        rows = env_indices.numpy(force=True)
        return self._render(rows, self._positions[rows])

    def get_room(self, env_index: int) -> Room:
        """The room of one episode of the batch."""
        return self.rooms[self._room_indices[env_index]]

    def set_room(self, room: Room) -> None:
        """Replace every episode's room in mid-episode."""
        for (x, y), episode in zip(self._positions.tolist(), self.episodes, strict=True):
            room.check_point((x, y), "dot")
            room.check_point(episode.goal, "goal")
        self.camera(room, self.positions[:1])  # a camera may refuse the room, which must leave the state as it is
        self._set_rooms([room])
        self._assign_rooms([0] * len(self.episodes))

    def close(self) -> None:
        """It holds no resources."""

    def compute_distance_to_goal(self, env_index: int) -> float:
        """The exact walking distance from the agent to its goal."""
        position = np.array([self._positions[env_index].tolist()])
        return float(walking_distance(self.get_room(env_index), position, self.episodes[env_index].goal)[0])

    def compute_path_ratio(self, env_index: int) -> float | None:
        """The steps taken so far over those of the shortest path from the start."""
        if np.isnan(self._shortest_distances[env_index]):  # all episodes of a room cost little more than one
            rows = np.flatnonzero(self._room_indices == self._room_indices[env_index])
            starts = np.array([self.episodes[row].start for row in rows])
            goals = np.array([self.episodes[row].goal for row in rows])
            self._shortest_distances[rows] = compute_pairwise_walking_distances(self.get_room(env_index), starts, goals)
        return compute_path_ratio(int(self._step_counts[env_index]), float(self._shortest_distances[env_index]))

    def _set_rooms(self, rooms: Sequence[Room]) -> None:
        self.rooms = list(rooms)
        self.name = ", ".join(room.name for room in rooms)
        self.max_steps = max(room.max_steps for room in rooms)
        self._walls = stack_walls(rooms)
        wall_images = np.array([render_walls(room, torch.device("cpu")).numpy() for room in rooms])
        self._backgrounds = np.stack([np.zeros_like(wall_images), wall_images], 1)  # observations with no agent

    def _assign_rooms(self, room_indices: Sequence[int]) -> None:
        self._room_indices = np.array(room_indices, np.int64)
        self._step_limits = np.array([self.rooms[index].max_steps for index in room_indices])
        self._shortest_distances = np.full(len(room_indices), np.nan)

    def _render(self, rows: NDArray[np.int64], positions: FloatArray) -> Tensor:
        room_indices = self._room_indices[rows]
        if self.camera is render:
            observations = self._backgrounds[room_indices]
            observations[:, 0] = render_agents(positions)
            return torch.from_numpy(observations).to(self.device)
        points = torch.tensor(positions, device=self.device)
        groups = torch.from_numpy(room_indices).to(self.device)
        return apply_by_group(groups, lambda index, group_rows: self.camera(self.rooms[index], points[group_rows]))
