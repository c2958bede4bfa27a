import pytest


@pytest.fixture
def short_validation(monkeypatch):
    """Validate on few observations, for tests that do not look at the verdict."""
    monkeypatch.setattr("engine.experiments.train.validation.FRAME_COUNT", 100)
