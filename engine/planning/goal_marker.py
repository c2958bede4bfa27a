"""Finding a marker that is drawn on the goal, which a keypoint model's map may hold as an obstacle.

Training takes a marker for an obstacle if episodes end on reaching it, because its color is then never visited. The
goal frame shows the agent there, so it cannot be one.
"""

import torch
from torch import Tensor

MAX_MARKER_RADIUS = 8.0  # pixels
MAX_FACE_DEPTH = 1.25  # from a point on a wall's face to the nearest free pixel
MARKER_MARGIN = 1.5  # around a marker's radius, for its blurred edge


def find_goal_markers(obstacles: Tensor, goal_distances: Tensor) -> Tensor | None:
    """The mask of each map's marker, empty where it has none; or None if no goal lies in an obstacle.

    `obstacles`, each pixel's distance to its goal and the mask are [n, height, width].
    """
    distances = goal_distances.flatten(1)
    is_obstacle = obstacles.flatten(1) > 0.5
    is_covered = is_obstacle.gather(1, distances.argmin(1, keepdim=True))
    if not is_covered.any():
        return None
    radii = distances.masked_fill(is_obstacle, torch.inf).amin(1, keepdim=True)
    is_inside = distances <= radii + MARKER_MARGIN
    # A goal on the face of a wall may lie in one of its pixels, but not deep, and the wall goes on beyond it.
    is_isolated = ~(is_obstacle & ~is_inside & (distances < radii + 2 * MARKER_MARGIN)).any(1, keepdim=True)
    has_marker = is_covered & (radii <= MAX_MARKER_RADIUS) & (is_isolated | (radii > MAX_FACE_DEPTH))
    return (has_marker & is_inside).view_as(obstacles)
