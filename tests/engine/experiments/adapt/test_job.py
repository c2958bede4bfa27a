"""What a saved state belongs to, and the clean-up after it."""

from contextlib import closing
from pathlib import Path

import pytest

from engine.card import find_checkpoint
from engine.experiments.adapt import Adaptation, job
from engine.models.checkpoint import load_checkpoint
from engine.runs.lock import is_locked
from engine.settings import AdaptSettings
from engine.world.room import standard_room

pytestmark = pytest.mark.usefixtures("short_updates")


def run_one_phase(model, output_path):
    adaptation = Adaptation(load_checkpoint(model), standard_room(0.8), AdaptSettings(steps=50, replay=False))
    with closing(job.run_adaptation_job(adaptation, output_path)) as phases:
        return next(phases).step


def test_edited_plugin_does_not_resume_old_state(tmp_path):
    plugin_path = tmp_path / "plugin.py"
    source = "from engine.models.vector import VectorModel\nclass Model(VectorModel):\n    latent_scale = {}\n"
    model = f"{find_checkpoint('vector')}@{plugin_path}:Model"
    plugin_path.write_text(source.format(1.0))
    assert [run_one_phase(model, tmp_path / "out") for _ in range(2)] == [10, 20]
    plugin_path.write_text(source.format(0.25))
    assert run_one_phase(model, tmp_path / "out") == 10


def test_lock_is_released_before_its_file_is_deleted(tmp_path, monkeypatch):
    lock_states = []
    unlink = Path.unlink

    def record_unlink(path, **arguments):
        if path.name == job.LOCK_FILE:
            lock_states.append(is_locked(path.parent))
        unlink(path, **arguments)

    monkeypatch.setattr(Path, "unlink", record_unlink)
    adaptation = Adaptation(load_checkpoint("vector"), standard_room(0.8), AdaptSettings(steps=10, replay=False))
    list(job.run_adaptation_job(adaptation, tmp_path / "out"))
    assert lock_states == [False]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
