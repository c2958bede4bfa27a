"""The keypoint world model. Its prior is that one thing moves, in a plane, under a fixed camera.

The latent has 7 values: the position and the velocity, in pixels of the downsampled frame; the novelty, which is 1
for a frame that looks unlike the training frames; and the width and height of a pixel as fractions of the frame.
The scene is [2, height, width]: obstacle probabilities and the free-space map.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from engine.card import Design
from engine.models.base import Predictor, View, WorldModel
from engine.models.keypoint.detector import KeypointDetector
from engine.models.keypoint.predictor import PatchPredictor
from engine.models.keypoint.sampling import get_squared_distances
from engine.models.keypoint.scene import SceneEncoder
from engine.models.locator import Locator

LATENT_SIZE = 7
POSITION = slice(0, 2)
VELOCITY = slice(2, 4)
STATE = slice(0, 4)
NOVELTY = 4
PIXEL_SIZE = slice(5, 7)
OBSTACLES = slice(0, 1)
FREE_SPACE = slice(1, 2)

MAX_NOVEL_FRACTION = 0.02  # of a familiar frame's pixels
MIN_CHANGE = 0.6  # of the free-space map at a pixel
MIN_CHANGED_PIXELS = 3  # that flip between free and blocked when the scene changes
LOOKAHEAD_DISTANCE = 2.8  # pixels that the default planner looks ahead from rest
MAX_STEPS_PER_EDGE = 12


class KeypointLocator(Locator):
    """Reads the position from the latent. There is nothing to fit."""

    step_count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("step_count", torch.tensor(1))

    @property
    def steps_per_edge(self) -> int:
        """Half of the default planning horizon."""
        return int(self.step_count)

    def forward(self, latents: Tensor) -> Tensor:
        return latents[..., POSITION]


class KeypointModel(WorldModel):
    """A keypoint detector, a scene encoder and a patch predictor. It takes frames of any size."""

    locator: KeypointLocator
    downsampling: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.action_size = design.action_size
        self.detector = KeypointDetector(design.planes)
        self.scene_encoder = SceneEncoder(design.planes)
        self.dynamics = PatchPredictor(design.action_size, design.width)
        self.locator = KeypointLocator()
        self.register_buffer("downsampling", torch.tensor(1))  # frame pixels along the side of a model pixel

    def downsample(self, frames: Tensor) -> Tensor:
        """`frames` [n, channels, height, width] at the model's resolution."""
        factor = int(self.downsampling)
        return frames if factor == 1 else avg_pool2d(frames, factor, ceil_mode=True)

    def encode(self, observations: Tensor) -> View:
        """Encode `observations` [n, channels, height, width]. One frame shows no velocity, so it is 0."""
        frames = self.downsample(observations)
        positions, peak_logits = self.detector.detect(frames)
        has_novel_colors = self.scene_encoder.compute_novel_fraction(frames) > MAX_NOVEL_FRACTION
        novelty = has_novel_colors | (peak_logits < self.detector.min_peak_logit)
        pixel_size = self.downsampling / positions.new_tensor(observations.shape[:1:-1])
        latents = torch.cat(
            [positions, torch.zeros_like(positions), novelty[:, None], pixel_size.expand_as(positions)], 1
        )
        return View(latents, self.build_scene(self.scene_encoder(frames)))

    def build_scene(self, obstacles: Tensor) -> Tensor:
        """The scene [n, 2, height, width] of obstacle probabilities [n, 1, height, width]."""
        return torch.cat([obstacles, self.scene_encoder.compute_free_space(obstacles)], 1)

    def predictor(self, scene: Tensor) -> Predictor:
        """The step function. Its latents [k, 7] are split evenly, in order, among the scenes."""
        free_space = scene[:, FREE_SPACE]

        def predict(latents: Tensor, actions: Tensor) -> Tensor:
            groups = (len(scene), -1)
            states = self.dynamics(free_space, latents[:, STATE].unflatten(0, groups), actions.unflatten(0, groups))
            return torch.cat([pad(states.flatten(0, 1), (0, 1)), latents[:, PIXEL_SIZE]], 1)

        return predict

    def rollout(self, view: View, actions: Tensor) -> Tensor:
        """The latents [n, samples, steps, 7] after each of `actions` [n, samples, steps, action_size]."""
        predict = self.predictor(view.scene)
        latents = [view.code.repeat_interleave(actions.shape[1], 0)]
        for step_actions in actions.flatten(0, 1).unbind(1):
            latents.append(predict(latents[-1], step_actions))
        return torch.stack(latents[1:], 1).unflatten(0, actions.shape[:2])

    def initialize_state(self, encoded: View, goal: View) -> View:
        """Take the part of the scene that the agent covers from the goal frame."""
        if goal.scene.shape != encoded.scene.shape:
            return encoded
        is_hidden = self._get_agent_mask(encoded) & ~self._get_agent_mask(goal)
        return View(encoded.code, self._fill_scene(encoded.scene, goal.scene, is_hidden))

    def update_state(self, previous: View, actions: Tensor, predicted_latents: Tensor, encoded: View) -> View:
        """Filter the velocity, and keep the part of the previous scene that the agent now covers."""
        position_errors = encoded.code[:, POSITION] - predicted_latents[:, POSITION]
        motion = self.dynamics.motion
        velocities = motion.correct_velocity(predicted_latents[:, VELOCITY], position_errors)
        latents = encoded.code.clone()
        # A teleported or misdetected agent must not leave a velocity that no step can have.
        latents[:, VELOCITY] = velocities / (velocities.norm(dim=1, keepdim=True) / (3 * motion.speed)).clamp(min=1)
        return View(latents, self._fill_scene(encoded.scene, previous.scene, self._get_agent_mask(encoded)))

    def detect_context_change(self, old: View, new: View) -> Tensor:
        """Whether an obstacle has appeared or disappeared, [n]."""
        has_flipped = (new.scene[:, FREE_SPACE] - old.scene[:, FREE_SPACE]).abs() > MIN_CHANGE
        return has_flipped.flatten(1).sum(1) >= MIN_CHANGED_PIXELS

    def compute_prediction_error(self, predicted_latents: Tensor, encoded: View) -> Tensor:
        """The position error [n] in units of a typical move, plus 1 for a frame that looks unfamiliar."""
        position_errors = torch.linalg.vector_norm((encoded.code - predicted_latents)[:, POSITION], dim=1)
        return position_errors / self.dynamics.motion.speed + encoded.code[:, NOVELTY]

    def get_image_positions(self, latents: Tensor) -> Tensor:
        """The positions [..., 2] as fractions of the size of the frame that each latent was encoded from."""
        return (latents[..., POSITION] + 0.5) * latents[..., PIXEL_SIZE]

    def set_planning_horizon(self) -> None:
        """Make the default horizon long enough to cover `LOOKAHEAD_DISTANCE` from rest and to brake from full speed."""
        motion = self.dynamics.motion
        acceleration = max(motion.get_acceleration(), 1e-6)
        move = distance = 0.0
        step_count = 0
        while distance < LOOKAHEAD_DISTANCE and step_count < 2 * MAX_STEPS_PER_EDGE:
            move = float(motion.momentum) * move + acceleration
            distance += move
            step_count += 1
        braking_step_count = 1.5 * float(motion.momentum * motion.speed) / acceleration
        self.locator.step_count.fill_(min(math.ceil(max(step_count, braking_step_count) / 2), MAX_STEPS_PER_EDGE))

    def _get_agent_mask(self, view: View) -> Tensor:
        squared_distances = get_squared_distances(view.code[:, POSITION], *view.scene.shape[2:])
        return squared_distances[:, None] < self.detector.get_cover_radius().square()

    def _fill_scene(self, scene: Tensor, source: Tensor, mask: Tensor) -> Tensor:
        return self.build_scene(torch.where(mask, source[:, OBSTACLES], scene[:, OBSTACLES]))
