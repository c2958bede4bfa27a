"""Compares today's behavior with values recorded from release 0.1.0.

These tests use only the command line and the names shown in the user docs, so no refactoring needs to edit them.
The expected values come from the release itself. To add a case, run it with a checkout of the release:

    RECORD_PINNED=1 PYTHONPATH=RELEASE python -P -m pytest -o pythonpath= tests/pinned -k NEW_CASE
"""

import hashlib
import json
import os
import shutil
from functools import cache
from pathlib import Path

import pytest

RELEASED_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "released"
IS_RECORDING = bool(os.environ.get("RECORD_PINNED"))


def find_differences(actual, expected, tolerance, path=""):
    """Yield one line for each difference. `actual` may have more keys than `expected`, but not fewer."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from find_differences(actual[key], value, tolerance, f"{path}.{key}")
            else:
                yield f"{path}.{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            yield from find_differences(actual_item, expected_item, tolerance, f"{path}[{index}]")
    elif actual != (pytest.approx(expected, rel=tolerance, abs=tolerance) if type(expected) is float else expected):
        yield f"{path} is {actual!r:.200}, expected {expected!r:.200}"


@cache
def compute_rounding_fingerprint():
    """A hash that is equal on machines that round float32 arithmetic in the same way."""
    import torch

    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(256, 256, generator=generator)
    weights = torch.randn(8, 4, 3, 3, generator=generator)
    tensors = [matrix @ matrix, matrix.exp().sum(1), torch.conv2d(matrix.view(64, 4, 16, 16), weights)]
    content = b"".join(tensor.numpy().tobytes() for tensor in tensors)
    return f"{torch.backends.cpu.get_cpu_capability()} {hashlib.sha256(content).hexdigest()[:16]}"


class PinnedValues:
    """The recorded values of one test module."""

    def __init__(self, path):
        self.path = path
        self.values = json.loads(path.read_text()) if path.exists() else {}

    def get_expected(self, name, actual):
        """Return the value recorded as `name`. When recording, `actual` is stored first."""
        if IS_RECORDING:
            self.values[name] = json.loads(json.dumps(actual))
            lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(self.values.items())]
            self.path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return self.values[name]

    def assert_matches(self, name, actual, tolerance=1e-9):
        """Compare recursively. Floats may differ by `tolerance`, and dictionaries may have gained keys."""
        differences = list(find_differences(json.loads(json.dumps(actual)), self.get_expected(name, actual), tolerance))
        assert not differences, "\n".join(differences[:20])

    def has_recorded_rounding(self):
        """Whether this machine rounds as the one that recorded the values did."""
        return compute_rounding_fingerprint() == self.get_expected("rounding", compute_rounding_fingerprint())


@pytest.fixture
def pinned(request):
    return PinnedValues(RELEASED_DIRECTORY / "expected" / f"{request.path.stem.removeprefix('test_')}.json")


@pytest.fixture
def released_directory():
    return RELEASED_DIRECTORY


@pytest.fixture
def run_json(lab):
    """Run a command line with --json, in a directory that holds the release's examples and stored files."""
    shutil.copytree(RELEASED_DIRECTORY / "stored", Path(), dirs_exist_ok=True)
    shutil.copytree(RELEASED_DIRECTORY / "examples", "examples")

    def run_command(command):
        process = lab(*command.split(), "--json")
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    return run_command
