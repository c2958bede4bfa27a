"""`--device auto` keeps short work on the CPU."""

import pytest
import torch

from engine.settings import TrainSettings
from engine.strategy import PlanSettings
from engine.workload import estimate_planning_seconds, estimate_training_seconds, select_device


@pytest.mark.parametrize(
    ("model", "settings", "episode_count", "expected"),
    [
        ("keypoint", {}, 216, "cpu"),
        ("keypoint", {}, 21_600, "auto"),
        ("simulator", {}, 1, "cpu"),
        ("spatial-ts10", {"measure": "code"}, 1, "cpu"),
        ("spatial-ts10", {"measure": "code"}, 72, "auto"),
        ("spatial-ts10", {"measure": "code", "planner": "cem"}, 1, "auto"),
    ],
)
def test_planning_device_follows_the_work(model, settings, episode_count, expected):
    seconds = estimate_planning_seconds(model, PlanSettings.parse(settings), episode_count)
    assert select_device("auto", seconds) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "auto"),
        ({"steps": 100}, "cpu"),
        ({"model": "keypoint"}, "cpu"),
        ({"steps": 100, "clips": 512}, "auto"),
        ({"steps": 100, "model": "vector", "image_size": 224}, "auto"),
        ({"steps": 1, "model": "mine.py:Model"}, "auto"),
    ],
)
def test_training_device_follows_the_work(settings, expected):
    assert select_device("auto", estimate_training_seconds(TrainSettings.parse(settings))) == expected


def test_named_device_is_kept():
    assert select_device("cuda:1", 0) == "cuda:1"


@pytest.mark.parametrize("command_line", ["eval --doors 0.5 --trips 1", "field --size 4", "plan"])
def test_short_command_does_not_query_cuda(lab, monkeypatch, command_line):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: pytest.fail("CUDA was queried"))
    assert lab.json(*command_line.split(), "keypoint")["device"] == "cpu"
