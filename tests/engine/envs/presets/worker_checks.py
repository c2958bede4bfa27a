"""Checks against the real packages. They run in a worker process, since OSMesa must not load beside Triton."""

from pathlib import Path

import numpy as np

from engine.envs.frames import downsample_by_two


def check_pointmaze_dynamics(worker):
    """Interleaved episodes on the shared model follow those of a PointMaze compiled for each layout."""
    from gymnasium_robotics.envs.maze.point_maze import PointMazeEnv

    rng = np.random.default_rng(0)
    adapters = [worker.get_adapter(index) for index in range(2)]
    references = []
    for index, adapter in enumerate(adapters):
        start = adapter.reset(0, index).position
        reference = PointMazeEnv(maze_map=[[int(cell == "#") for cell in row] for row in adapter.env.episode.layout])
        Path(reference.tmp_xml_file_path).unlink()
        reference.reset(seed=0)
        reference.point_env.set_state(start, np.zeros(2))
        start_cell = reference.maze.cell_xy_to_rowcol(start)
        assert start_cell.tolist() == np.rint(adapter.env.episode.start).tolist()
        references.append(reference)
    assert adapters[0].env.episode.layout != adapters[1].env.episode.layout
    contact_count = 0
    for step in range(400):
        if step % 40 == 0:
            action = rng.uniform(-1, 1, 2).astype(np.float32)
        for adapter, reference in zip(adapters, references, strict=True):
            expected = reference.step(action)[0]["observation"]
            np.testing.assert_allclose(adapter.env.step(action)[0], expected, atol=1e-3)
            contact_count += reference.data.ncon
    assert contact_count > 20


def check_merged_frames(worker):
    """Drawing the agent over a cached background gives the pixels of drawing the whole scene."""
    import mujoco

    adapter = worker.get_adapter(0)
    task = adapter.env
    for episode_index in range(4):
        adapter.reset(0, episode_index)
        for _ in range(12):
            frame = adapter.step([(-1) ** episode_index, 0.6]).frame
        if hasattr(task, "episode"):
            image, _ = task._simulator.renderer.draw(task._data, mujoco.mjtCatBit.mjCAT_ALL)
        else:
            image, _ = task._renderer.draw(task.env.data, mujoco.mjtCatBit.mjCAT_ALL)
        np.testing.assert_array_equal(frame, downsample_by_two(image)[::-1])


def get_maze_episodes(worker, episode_count):
    adapter = worker.get_adapter(0)
    episodes = []
    for episode_index in range(episode_count):
        adapter.reset(0, episode_index)
        episodes.append(adapter.env.episode)
    return episodes


def reset_task(worker, seed, episode_index=0):
    """The task's own `reset`, whose info has the goal's position, and its first frame."""
    task = worker.get_adapter(0).env
    return task.reset(seed=seed, options={"episode_index": episode_index})[1], task.render()


def follow_ogbench_oracle(worker, episode_index):
    """The task id, and the distance to the goal at each step until the episode ends, with its success."""
    adapter = worker.get_adapter(0)
    env = adapter.env.env
    time_step = adapter.reset(0, episode_index)
    distances = []
    while not time_step.done:
        target = env.cur_goal_xy
        if env.xy_to_ij(time_step.position) != env.xy_to_ij(target):
            target = env.get_oracle_subgoal(time_step.position, target)[0]
        time_step = adapter.step(np.subtract(target, time_step.position))
        distances.append(np.linalg.norm(time_step.position - env.cur_goal_xy))
    return env.cur_task_id, distances, time_step.success
