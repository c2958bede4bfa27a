import numpy as np
from scipy.ndimage import label

from engine.world.episodes import sample_episode
from engine.world.geometry import rasterize_walls, walking_distance
from engine.world.maze import generate_maze


def test_maze_depends_only_on_seed():
    assert generate_maze(7) == generate_maze(7)
    assert len({generate_maze(seed).walls for seed in range(200)}) == 200


def test_maze_has_two_to_six_divisions():
    assert {len(generate_maze(seed).walls) // 2 for seed in range(200)} == {2, 3, 4, 5, 6}


def test_every_episode_is_solvable():
    for room in map(generate_maze, range(200)):
        episode = sample_episode(room, 0, 0)
        assert np.isfinite(walking_distance(room, np.array([episode.start]), episode.goal)).all(), room.name


def test_all_chambers_connect_through_minimum_gap():
    for room in map(generate_maze, range(100)):
        is_free = (rasterize_walls(room, 256) < 1 - 1e-9)[8:-8, 8:-8]
        # The positions at which a square of side 0.14 (35.84 cells) fits must form one connected component.
        square_fits = np.lib.stride_tricks.sliding_window_view(is_free, 36, 0).all(-1)
        square_fits = np.lib.stride_tricks.sliding_window_view(square_fits, 36, 1).all(-1)
        assert label(square_fits)[1] == 1, room.name
