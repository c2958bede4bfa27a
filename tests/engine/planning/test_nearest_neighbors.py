import pytest
import torch

from engine.planning import nearest_neighbors
from engine.planning.nearest_neighbors import NearestNeighborIndex


@pytest.mark.parametrize("latent_shape", [(3,), (2, 5, 5)])
@pytest.mark.parametrize("max_scores", [1, 10**6])
def test_search_matches_brute_force_far_from_origin(latent_shape, max_scores, monkeypatch):
    monkeypatch.setattr(nearest_neighbors, "MAX_CHUNK_SCORES", {"cpu": max_scores})
    generator = torch.Generator().manual_seed(0)
    keys = 1000 + torch.randn(50, *latent_shape, generator=generator)
    queries = 1000 + torch.randn(4, 6, *latent_shape, generator=generator)
    expected = (queries[:, :, None] - keys).flatten(3).norm(dim=3).argmin(2)
    assert torch.equal(NearestNeighborIndex(keys).find_nearest(queries), expected)
