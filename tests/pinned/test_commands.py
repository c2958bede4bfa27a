"""Every released command keeps its options and the keys of its --json output. Both may be added to."""

import pytest
from typer.main import get_command

from lab_console.cli.main import app

EXPLAINERS = ("wave", "mirror", "mppi", "slit", "spider", "eikonal", "packets")
COMMANDS = [
    "",
    *("tui", "plan", "field", "train", "eval", "compare", "diagnose", "adapt", "reproduce", "report", "sweep"),
    *("bench", "doctor", "explain", "runs"),
    *(f"runs {name}" for name in ("list", "show", "watch", "stop", "resume", "export")),
    *(f"explain {name}" for name in EXPLAINERS),
]
JSON_COMMANDS = [
    "plan",
    "plan --versus simulator",
    "plan simulator --measure walking --search --samples 16 --horizon 4 --rounds 2 --elites 2",
    "field --size 8",
    "train vector --steps 10 --width 4 --clips 2",
    "eval --doors 0.5 --trips 1",
    "compare spatial simulator --doors 0.5 --trips 1",
    "diagnose --doors 0.5",
    "diagnose --door 0.5 --trip 0",
    "reproduce oracle --estimate",
    "report oracle",
    "doctor",
    "explain",
    *(f"explain {name}" for name in EXPLAINERS),
    "runs",
    "runs list",
    "runs show finished-run",
    "runs watch stopped-run",
    "runs export finished-run",
    # These train, start a cluster or run benchmarks.
    pytest.param("adapt vector --door 0.8 --steps 10", marks=pytest.mark.slow),
    pytest.param("runs resume stopped-run", marks=pytest.mark.slow),
    pytest.param("sweep sweep.toml --workers 1", marks=pytest.mark.slow),
    pytest.param("reproduce cem-rounds --quick --workers 1", marks=pytest.mark.slow),
    pytest.param("bench wavefront", marks=pytest.mark.slow),
]


def list_key_paths(value, path=""):
    """The path of every key within a JSON value. The items of a list share one path."""
    if isinstance(value, list):
        return {key_path for item in value for key_path in list_key_paths(item, f"{path}[]")}
    if not isinstance(value, dict):
        return set()
    key_paths = {f"{path}.{key}" for key in value}
    return key_paths.union(*(list_key_paths(item, f"{path}.{key}") for key, item in value.items()))


def assert_keys_are_kept(name, output, pinned):
    key_paths = list_key_paths(output)
    expected = pinned.get_expected(f"keys of {name}", sorted(key_paths))
    assert expected
    assert set(expected) - key_paths == set()


@pytest.mark.parametrize("command_line", COMMANDS)
def test_options_are_kept(command_line, pinned):
    command = get_command(app)
    for name in command_line.split():
        command = command.get_command(None, name)
    parameter_names = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    options = {name for name in parameter_names if name.startswith("-")}
    assert set(pinned.get_expected(f"options of lab {command_line}", sorted(options))) - options == set()


@pytest.mark.parametrize("command_line", JSON_COMMANDS)
def test_json_keys_are_kept(command_line, run_json, pinned):
    output = run_json(command_line)
    assert_keys_are_kept(command_line, output, pinned)
    if command_line == "explain mppi":
        if pinned.has_recorded_rounding():
            # Not pinned: the counts before convergence. The release counted a crossing from the wall's far face here,
            # and from its middle elsewhere; all commands now use the middle.
            del output["routes_crossing"], output["tally"]["cross_by_round"]
            pinned.assert_matches("values of explain mppi", output, tolerance=1e-4)
    elif command_line.startswith("explain "):
        pinned.assert_matches(f"values of {command_line}", output, tolerance=1e-4)


@pytest.mark.slow
def test_json_keys_of_detached_jobs_are_kept(run_json, pinned):
    started = run_json("train spatial --steps 1000000 --detach --out job")
    stopped = run_json("runs stop job")
    # The keys below the top level depend on how far the job got.
    assert_keys_are_kept("train --detach", dict.fromkeys(started), pinned)
    assert_keys_are_kept("runs stop", dict.fromkeys(stopped), pinned)
