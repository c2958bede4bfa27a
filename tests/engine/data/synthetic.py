"""Small recordings of worlds that share no code with the engine, each with traits that users' data has."""

import io

import numpy as np
from PIL import Image

from engine.data.readers import open_dataset
from engine.data.sample import read_sample
from engine.data.segments import cut_segments, get_episode_ranges


def sample_actions(seed, episode_count=60, step_count=12, correlation=0.0, size=2):
    """Actions in [-1, 1], of which the fraction `correlation` is constant within an episode."""
    rng = np.random.default_rng(seed)
    constant = rng.uniform(-1, 1, (episode_count, 1, size))
    return correlation * constant + (1 - correlation) * rng.uniform(-1, 1, (episode_count, step_count, size))


def is_wall(positions):
    return (abs(positions[..., 0] - 0.5) < 0.05) & (abs(positions[..., 1] - 0.5) > 0.12)


def sample_positions(rng, count):
    positions = rng.uniform(0.06, 0.94, (count, 2))
    return np.where(is_wall(positions)[:, None], positions - [0.15, 0], positions)


def simulate_point(actions, speed=0.05, momentum=0.0, delay=0.0, reset_step=None, policy=None, seed=7):
    """Positions in the unit square. `delay` is the part of a velocity change that takes effect one step later.

    `policy(positions, velocities)` is added to `actions` in place.
    """
    rng = np.random.default_rng(seed)
    trajectory = [sample_positions(rng, len(actions))]
    velocities = np.zeros((len(actions), 2))
    for step in range(actions.shape[1]):
        positions = trajectory[-1]
        if policy:
            actions[:, step] += policy(positions, velocities)
        next_velocities = momentum * velocities + (1 - momentum) * speed * actions[:, step].clip(-1, 1)
        displacements = delay * velocities + (1 - delay) * next_velocities
        for axis in np.eye(2):
            moved = positions + axis * displacements
            is_blocked = (is_wall(moved) | (abs(moved - 0.5) > 0.45).any(1))[:, None]
            positions = np.where(is_blocked, positions, moved)
            next_velocities = np.where(is_blocked, next_velocities * (1 - axis), next_velocities)
        velocities = next_velocities
        trajectory.append(sample_positions(rng, len(actions)) if step == reset_step else positions)
    return np.stack(trajectory, 1)


def render_points(positions, size=48, radius=0.055, color=(220, 30, 30), wall=30, floor=240, background=None):
    centers = (np.stack(np.meshgrid(np.arange(size), np.arange(size)), -1) + 0.5) / size
    if background is None:
        background = np.where(is_wall(centers)[..., None], wall, floor)
    x, y = (np.float32(centers[..., axis]) - np.float32(positions[..., axis, None, None]) for axis in (0, 1))
    alpha = (size * (radius - np.hypot(x, y)) + 0.5).clip(0, 1)[..., None]
    background = np.float32(background)
    return (background + alpha * (np.float32(color) - background)).round().astype(np.uint8)


def record_pendulum(torques, seed=7, time_step=0.1):
    """Frames of a rod under gravity, for `torques` [episodes, steps, 1]."""
    rng = np.random.default_rng(seed)
    angles = [rng.uniform(-np.pi, np.pi, len(torques))]
    velocities = rng.uniform(-1, 1, len(torques))
    for torque in torques[..., 0].T:
        velocities = (velocities + time_step * (15 * np.sin(angles[-1]) + 3 * torque)).clip(-8, 8)
        angles.append(angles[-1] + time_step * velocities)
    directions = np.stack([np.sin(angles), -np.cos(angles)], -1).swapaxes(0, 1)
    frames = 255
    for length in (0.08, 0.16, 0.24, 0.32):
        frames = render_points(0.5 + length * directions, size=32, background=frames)
    return frames


def compress_frames(frames, quality=75):
    def compress_frame(frame):
        buffer = io.BytesIO()
        Image.fromarray(frame).save(buffer, "JPEG", quality=quality)
        return np.asarray(Image.open(buffer))

    return np.array([[compress_frame(frame) for frame in episode] for episode in frames])


def add_noise(frames, std=8):
    noise = np.random.default_rng(0).standard_normal(frames.shape, np.float32)
    return (frames + std * noise).clip(0, 255).astype(np.uint8)


def save_and_sample(directory, frames, actions):
    np.savez(directory / "recording.npz", frames=frames, actions=actions)
    dataset = open_dataset(directory / "recording.npz")
    return read_sample(dataset, cut_segments(dataset, get_episode_ranges(dataset), 1))
