"""The `experience` cost function: shortest paths in a graph of landmark latents from an exploration trajectory."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from engine.actions import clip_actions
from engine.models.base import View, WorldModel
from engine.planning.measures import TableCost
from engine.planning.nearest_neighbors import NearestNeighborIndex

MIN_LANDMARKS = 20
MAX_LANDMARKS = 400
VISITS_PER_LANDMARK = 10  # with fewer, the graph has no shortcuts and is only the trajectory itself
MAX_CANDIDATES = 5000  # a longer trajectory is subsampled before landmarks are selected


def generate_random_actions(rng: np.random.Generator, action_dim: int = 2) -> Iterator[Tensor]:
    """Yield open-loop exploration actions [action_dim] without end.

    Each random heading is held for 4 to 15 steps, which covers a room much sooner than independent actions do.
    """
    while True:
        if action_dim == 2:
            angle = rng.uniform(0, 2 * math.pi)
            heading = np.array([math.cos(angle), math.sin(angle)])
        else:
            heading = rng.normal(size=action_dim)
            heading /= np.linalg.norm(heading)
        noise = rng.normal(size=(rng.integers(4, 16), action_dim))
        yield from clip_actions(torch.from_numpy(heading + 0.3 * noise).float())


class LandmarkGraph:
    """All-pairs shortest paths between landmarks. An edge's length is the smallest action norm that traversed it."""

    def __init__(self, latents: Tensor, actions: Tensor) -> None:
        """`latents` [steps + 1, *latent] and `actions` [steps, action_dim] are one continuous trajectory."""
        from scipy.sparse.csgraph import shortest_path

        landmark_count = min(MAX_LANDMARKS, max(MIN_LANDMARKS, len(latents) // VISITS_PER_LANDMARK))
        candidates = latents[:: math.ceil(len(latents) / (MAX_CANDIDATES + 1))]
        landmarks = _sample_farthest_points(candidates, landmark_count)
        self.landmark_index = NearestNeighborIndex(landmarks)

        visited = self.landmark_index.find_nearest(latents).cpu().numpy()
        edge_lengths = np.full((len(landmarks), len(landmarks)), np.inf)
        action_norms = actions.norm(dim=1).cpu().numpy() + 1e-6  # SciPy reads a length of 0 as no edge
        np.minimum.at(edge_lengths, (visited[:-1], visited[1:]), action_norms)
        distances = shortest_path(edge_lengths, directed=False)
        self.distances = torch.from_numpy(np.nan_to_num(distances, posinf=len(landmarks))).to(latents)

    def make_cost_function(self, model: WorldModel, goal: View) -> TableCost:
        """The graph distance from a latent's nearest landmark to the landmark nearest to `goal`."""
        goal_landmarks = self.landmark_index.find_nearest(goal.code)
        return TableCost(model, goal, self.landmark_index, self.distances[goal_landmarks])


def _sample_farthest_points(latents: Tensor, count: int) -> Tensor:
    """Select up to `count` of `latents` [n, *latent] by farthest point sampling."""
    points = latents.flatten(1) - latents.flatten(1).mean(0)
    squared_norms = points.square().sum(1)
    min_squared_distances = torch.full_like(squared_norms, torch.inf)
    selected = [squared_norms.argmax()]
    for _ in range(min(count, len(latents)) - 1):
        squared_distances = squared_norms + squared_norms[selected[-1]] - 2 * points @ points[selected[-1]]
        min_squared_distances = min_squared_distances.minimum(squared_distances)
        selected.append(min_squared_distances.argmax())
    return latents[torch.stack(selected).unique()]
