import numpy as np
import pytest

from engine.data.readers import open_dataset
from engine.data.summary import summarize_dataset
from lab_console.bench import datasets

pytest.importorskip("h5py")


def test_synthetic_dataset_is_valid(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "DISTINCT_EPISODE_COUNT", 4)
    dataset = open_dataset(datasets.write_dataset(tmp_path / "a.h5", 300))
    summary = summarize_dataset(dataset)
    assert (summary.frames, summary.frame_shape) == (300, (224, 224, 3))
    assert {check.status for check in summary.checks} == {"passed"}
    np.testing.assert_array_equal(*dataset.read_frames(np.array([7, 207])))


@pytest.mark.slow
def test_a_million_frames_train_in_bounded_memory():
    memory_rows = [row for row in datasets.run_benchmarks("cpu", steps=100) if row.unit == "GB"]
    assert [row.met for row in memory_rows] == [True, True]
