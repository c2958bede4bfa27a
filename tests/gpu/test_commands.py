"""Every command on a CUDA device, and the device that `--device auto` selects."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from lab_console.bench.workloads import WORKLOADS

pytestmark = pytest.mark.gpu
SMALL_WORKLOADS = {
    workload.command: workload for workload in reversed(WORKLOADS) if "{device}" in workload.command_line
}
REPORTS_DEVICE = ("plan", "field", "eval", "diagnose", "train", "adapt", "doctor")


@pytest.mark.parametrize("command", SMALL_WORKLOADS)
def test_command_runs_on_device(lab, device, command):
    workload = SMALL_WORKLOADS[command]
    if not find_spec(workload.required_module):
        pytest.skip(f"needs {workload.required_module}")
    workload.write_inputs()
    output = lab.json(*workload.get_arguments(device, worker_count=1))
    assert not output.get("failed")
    if command in REPORTS_DEVICE:
        assert output["device"] == str(device)
    elif command == "compare":
        assert (output["a"]["device"], output["b"]["device"]) == (str(device), str(device))


@pytest.mark.parametrize("model_name", ["keypoint", "spatial"])
def test_trained_model_reaches_goals_and_adapts(lab, device, model_name):
    assert lab.json("train", model_name, "--out", "run", "--device", device)["state"] == "done"
    result = lab.json("eval", "run", "--trips", 4, "--seed", 0, "--device", device)
    assert result["reached"] >= 33
    assert lab.json("adapt", "run", "--door", 0.8, "--steps", 20, "--device", device)["failure"] is None
    assert lab.json("plan", "run", "--seed", 0, "--device", "cpu")["reached"]


def test_vector_model_passes_validation(lab, device):
    record = lab.json("train", "vector", "--device", device)
    assert record["state"] == "done"
    assert bool(record["gpu_memory_bytes"]) == (device.type == "cuda")


def test_detached_job_stops_and_resumes(lab, device):
    lab.json("train", "vector", "--steps", 300, "--out", "run", "--detach", "--device", device)
    lab.json("runs", "stop", "run")
    record = lab.json("runs", "resume", "run")
    assert (record["step"], record["device"]) == (300, str(device))


@pytest.mark.parametrize(
    ("options", "expected_device"),
    [("--trips 2", "cpu"), ("--trips 2 --measure code --planner cem", "cuda:0")],
    ids=["short", "long"],
)
def test_auto_selects_device_silently(require_cuda, options, expected_device):
    command = (sys.executable, "-m", "lab_console", "eval", "spatial-ts10", "--doors", "0.2", "--json")
    process = subprocess.run([*command, *options.split()], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert json.loads(process.stdout)["device"] == expected_device
