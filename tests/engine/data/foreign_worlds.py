"""Two Rooms as other people write it. These share no code, units or conventions with the engine's world."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class World:
    """In pixels, with y downwards. A move that would touch the wall is blocked, first along x and then along y."""

    size: int = 64
    speed: float = 2.5  # pixels moved by an action of `max_action`
    max_action: float = 2.5
    wall_half_width: float = 2
    door_half_height: float = 7
    radius: float = 2.5  # of the agent as rendered
    collision_radius: float = 0
    border_width: int = 0
    agent_color: tuple = (220, 30, 30)
    wall_color: tuple = (40, 40, 50)
    floor_color: tuple = (255, 255, 255)
    action_correlation: float = 0.7  # the weight of the part of a recorded action that is constant in its episode

    def is_free(self, positions, door):
        x, y = np.moveaxis(positions, -1, 0)
        margin = self.border_width + max(self.collision_radius, self.radius)
        is_in_wall = abs(x - self.size / 2) < self.wall_half_width + self.collision_radius
        is_in_wall &= abs(y - door * self.size) > self.door_half_height - self.collision_radius
        return ~is_in_wall & (positions >= margin).all(-1) & (positions <= self.size - margin).all(-1)

    def step(self, positions, actions, door):
        displacements = np.clip(actions, -self.max_action, self.max_action) * self.speed / self.max_action
        for axis in np.eye(2):
            for _ in range(4):
                moved = positions + axis * displacements / 4
                positions = np.where(self.is_free(moved, door)[..., None], moved, positions)
        return positions

    def render(self, positions, door):
        y, x = np.mgrid[: self.size, : self.size] + 0.5
        center = self.size / 2
        is_wall = (abs(x - center) < self.wall_half_width) & (abs(y - door * self.size) > self.door_half_height)
        is_wall |= np.maximum(abs(x - center), abs(y - center)) > center - self.border_width
        background = np.where(is_wall[..., None], self.wall_color, self.floor_color)
        distances = np.hypot(x - positions[..., 0, None, None], y - positions[..., 1, None, None])
        alpha = np.clip(self.radius + 0.5 - distances, 0, 1)[..., None]
        return (background + alpha * (self.agent_color - background)).round().astype(np.uint8)

    def sample_position(self, rng, door, low=(0, 0), high=(1, 1)):
        while not self.is_free(position := self.size * rng.uniform(low, high), door):
            pass
        return position

    def record(self, episode_count, step_count, doors=(0.5,), seed=0):
        rng = np.random.default_rng(seed)
        frames = []
        actions = []
        for episode_index in range(episode_count):
            door = doors[episode_index % len(doors)]
            constant_part = self.action_correlation * rng.uniform(-1, 1, 2)
            random_part = (1 - self.action_correlation / 2) * rng.uniform(-1, 1, (step_count, 2))
            actions.append(self.max_action * np.clip(constant_part + random_part, -1, 1))
            positions = [self.sample_position(rng, door)]
            for action in actions[-1]:
                positions.append(self.step(positions[-1], action, door))
            frames.append(self.render(np.array(positions), door))
        return {"frames": np.array(frames), "actions": np.array(actions, np.float32)}

    def run_episode(self, agent, door, seed):
        """Whether the agent, given frames alone, comes within 5% of the room's width of a goal beyond the wall."""
        rng = np.random.default_rng([seed, round(100 * door)])
        position = self.sample_position(rng, door, (0.1, 0.1), (0.4, 0.9))
        goal = self.sample_position(rng, door, (0.6, 0.1), (0.9, 0.9))
        agent.reset(self.render(goal, door))
        for _ in range(round(5 * self.size / self.speed)):  # five widths of the room, as in the protocol
            position = self.step(position, agent.act(self.render(position, door)), door)
            if np.linalg.norm(position - goal) < 0.05 * self.size:
                return True
        return False


WORLDS = {
    "white": World(),
    # Large and slow, with a border, a solid agent and uncorrelated actions.
    "large": World(
        size=224,
        speed=5,
        max_action=1,
        wall_half_width=5,
        door_half_height=21,
        radius=7,
        collision_radius=7,
        border_width=14,
        wall_color=(0, 0, 0),
        action_correlation=0,
    ),
    # The agent and the wall differ in shape alone.
    "gray": World(
        size=48,
        speed=3,
        max_action=10,
        door_half_height=5,
        radius=2,
        agent_color=(255,),
        wall_color=(255,),
        floor_color=(0,),
    ),
}
