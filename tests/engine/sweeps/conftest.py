from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def export_sample_tasks(monkeypatch):
    """Lets workers import sample_tasks.py."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
