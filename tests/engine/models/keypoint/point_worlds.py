"""Small NumPy worlds for the keypoint model. They share no code with the engine. Lengths are in pixels."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class PointWorld:
    """A disc among rectangular walls: `velocity = momentum * velocity + gain * action @ axes`."""

    width: int = 40
    height: int = 32
    walls: tuple = ((18, 0, 21, 11), (18, 20, 21, 32))  # x0, y0, x1, y1
    glass: tuple = ()  # walls that are not drawn
    radius: float = 1.6
    momentum: float = 0.0
    gain: float = 1.5
    axes: tuple = ((1.0, 0.0), (0.0, 1.0))
    floor_color: tuple = (230, 225, 210)
    wall_color: tuple = (60, 60, 90)
    agent_color: tuple = (220, 40, 40)
    marker_color: tuple | None = None  # of the goal, drawn in every frame
    distractor_color: tuple | None = None  # of a disc that moves by itself
    noise_std: float = 0.0
    jpeg_quality: int | None = None

    def is_free(self, positions):
        x, y = np.moveaxis(positions, -1, 0)
        margin = self.radius
        is_free = (x > margin) & (x < self.width - margin) & (y > margin) & (y < self.height - margin)
        for x0, y0, x1, y1 in self.walls + self.glass:
            is_free &= np.hypot(x - np.clip(x, x0, x1), y - np.clip(y, y0, y1)) > margin
        return is_free

    def sample_positions(self, rng, count, x_range=(0.0, 1.0)):
        low, high = (x_range[0] * self.width, 0), (x_range[1] * self.width, self.height)
        candidates = rng.uniform(low, high, (20 * count + 100, 2))
        return candidates[self.is_free(candidates)][:count]

    def step(self, positions, velocities, actions):
        velocities = self.momentum * velocities + self.gain * np.clip(actions, -1, 1) @ np.array(self.axes)
        for _ in range(8):
            for axis in np.eye(2):
                moved = positions + velocities * axis / 8
                is_free = self.is_free(moved)[:, None]
                positions = np.where(is_free, moved, positions)
                velocities = np.where(is_free, velocities, velocities * (1 - axis))
        return positions, velocities

    def get_distractor_positions(self, phases, time):
        """Each distractor bounces between the borders at a constant speed."""
        travel = phases[:, :2] * 200 + time * 1.2 * np.stack([np.cos(7 * phases[:, 2]), np.sin(7 * phases[:, 2])], 1)
        span = np.array([self.width, self.height]) - 4
        return 2 + np.abs(travel % (2 * span) - span)

    def render(self, rng, positions, goals, distractors):
        """Frames [n, height, width, 3] as uint8."""
        x, y = np.arange(self.width, dtype=np.float32) + 0.5, np.arange(self.height, dtype=np.float32)[:, None] + 0.5
        coverage = np.zeros((self.height, self.width), np.float32)
        for x0, y0, x1, y1 in self.walls:
            along_x = np.clip(np.minimum(x + 0.5, x1) - np.maximum(x - 0.5, x0), 0, 1)
            coverage += along_x * np.clip(np.minimum(y + 0.5, y1) - np.maximum(y - 0.5, y0), 0, 1)
        floor, wall = np.float32(self.floor_color), np.float32(self.wall_color)
        frames = np.tile(floor + np.minimum(coverage, 1)[..., None] * (wall - floor), (len(positions), 1, 1, 1))
        discs = ((goals, self.marker_color), (distractors, self.distractor_color), (positions, self.agent_color))
        for centers, color in discs:
            if color is not None:
                center_x, center_y = centers.astype(np.float32).T[..., None, None]
                alpha = np.clip(self.radius + 0.5 - np.hypot(x - center_x, y - center_y), 0, 1)
                frames += alpha[..., None] * (np.float32(color) - frames)
        if self.noise_std:
            frames += self.noise_std * rng.standard_normal(frames.shape, np.float32)
        frames = frames.round().clip(0, 255).astype(np.uint8)
        return np.stack([self._compress(frame) for frame in frames]) if self.jpeg_quality else frames

    def collect(self, episode_count, length, seed=0):
        """Random walks: frames [episodes, length, height, width, 3], actions and positions [episodes, length, 2]."""
        rng = np.random.default_rng(seed)
        positions, goals = (self.sample_positions(rng, episode_count) for _ in range(2))
        velocities, headings = np.zeros((2, episode_count, 2))
        phases = rng.random((episode_count, 3))
        rows = []
        for time in range(length):
            is_turning = (rng.random((episode_count, 1)) < 0.15) | (time == 0)
            headings = np.where(is_turning, rng.uniform(-1, 1, headings.shape), headings)
            actions = np.clip(headings + 0.3 * rng.normal(size=headings.shape), -1, 1).astype(np.float32)
            frames = self.render(rng, positions, goals, self.get_distractor_positions(phases, time))
            rows.append((frames, actions, positions))
            positions, velocities = self.step(positions, velocities, actions)
        return tuple(np.stack(column, 1) for column in zip(*rows, strict=True))

    def _compress(self, frame):
        buffer = io.BytesIO()
        Image.fromarray(frame).save(buffer, "JPEG", quality=self.jpeg_quality)
        return np.asarray(Image.open(buffer))


def save_dataset(path, frames, actions):
    """Write the episodes that `PointWorld.collect` returns as an .npz dataset."""
    np.savez(path, frames=frames, actions=actions[:, :-1])
    return str(path)


def run_episodes(agent, world, episode_count, max_steps, tolerance=1.5):
    """Drive a BatchAgent from the left of `world` to its right. Returns each episode's success and step count."""
    rng = np.random.default_rng(1)
    positions = world.sample_positions(rng, episode_count, (0, 0.25))
    goals = world.sample_positions(rng, episode_count, (0.75, 1))
    velocities = np.zeros_like(positions)
    phases = rng.random((episode_count, 3))
    step_counts = np.zeros(episode_count, int)
    active = np.arange(episode_count)
    agent.reset(world.render(rng, goals, goals, world.get_distractor_positions(phases, -50)))
    for time in range(max_steps):
        distractors = world.get_distractor_positions(phases[active], time)
        actions = agent.act(world.render(rng, positions[active], goals[active], distractors), active)
        positions[active], velocities[active] = world.step(positions[active], velocities[active], actions)
        step_counts[active] += 1
        active = active[np.linalg.norm(positions[active] - goals[active], axis=1) > tolerance]
        if not len(active):
            break
    return ~np.isin(np.arange(episode_count), active), step_counts
