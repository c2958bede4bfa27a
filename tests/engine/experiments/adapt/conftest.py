import pytest

from engine.experiments.adapt import finetuning, plain_learner, replay
from engine.experiments.train import validation


@pytest.fixture
def short_updates(monkeypatch):
    for module in (finetuning, plain_learner):
        monkeypatch.setattr(module, "ANNEALING_UPDATES", 2)
        monkeypatch.setattr(module, "UPDATES_PER_PHASE", 2)
    monkeypatch.setattr(replay, "MAX_REPLAY_BYTES", 4 << 20)
    monkeypatch.setattr(validation, "FRAME_COUNT", 900)
    monkeypatch.setattr("engine.models.locator.Locator.fit_steps", 10)
