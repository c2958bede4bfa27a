"""The peer is stable-worldmodel's own solver, with a model of LeWorldModel's published size."""

import pytest
import torch

from lab_console.bench import timing

pytest.importorskip("stable_worldmodel")
from lab_console.bench import peer

CPU = torch.device("cpu")


def test_model_has_the_published_size():
    with torch.device("meta"):
        model = peer.build_lewm()
    # ViT-Tiny has 5.5 million parameters, and the paper gives about 10 million for the predictor.
    assert sum(parameter.numel() for parameter in model.encoder.parameters()) == pytest.approx(5.5e6, rel=0.01)
    assert sum(parameter.numel() for parameter in model.predictor.parameters()) == pytest.approx(10e6, rel=0.1)


@pytest.mark.slow
def test_section_compares_solved_episodes(monkeypatch):
    monkeypatch.setattr(timing, "TIME_BUDGET_SECONDS", 1e-9)
    measurements = list(peer.run_benchmarks(CPU, episode_count=2, iteration_counts=(1,)))
    assert ["2 of 2 solved" in measurement.note for measurement in measurements] == [True, True]
