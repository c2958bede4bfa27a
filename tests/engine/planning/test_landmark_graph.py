from itertools import islice

import numpy as np
import pytest
import torch

from engine.planning.landmark_graph import LandmarkGraph, generate_random_actions


def test_distance_follows_trajectory_not_latent_distance():
    hairpin = torch.tensor([(x, 0.0) for x in range(10)] + [(x, 1.0) for x in reversed(range(10))])
    graph = LandmarkGraph(hairpin, hairpin.diff(dim=0))
    landmarks = graph.landmark_index.find_nearest(hairpin)
    torch.testing.assert_close(graph.distances[landmarks[0], landmarks], torch.arange(20.0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("action_dim", [1, 2, 3, 7])
def test_random_actions_are_bounded_unbiased_and_correlated(action_dim):
    actions = torch.stack(list(islice(generate_random_actions(np.random.default_rng(0), action_dim), 5000)))
    assert actions.shape == (5000, action_dim)
    assert actions.abs().max() <= 1 + 1e-6
    assert actions.mean(0).abs().max() < 0.15
    assert torch.cosine_similarity(actions[1:], actions[:-1]).mean() > 0.5
