import torch

from engine.runs.gpus import Gpu


def test_doctor_reports_the_machine(lab, monkeypatch):
    monkeypatch.setattr("engine.runs.gpus.list_gpus", lambda: [Gpu(0, "GPU-0", "Card", 7, 3 * 2**30, 8 * 2**30)])
    system_info = lab.json("doctor", "--device", "cpu")
    evaluation = lab.json("eval", "--doors", 0.5, "--trips", 1, "--device", "cpu")
    assert system_info["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert system_info["fast_path"]["spatial"] == evaluation["path"]
    assert "Card: 7% busy, 3.0 of 8 GiB free" in lab.text("doctor")
