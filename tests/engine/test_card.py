import shutil
from pathlib import Path

import pytest

from engine.card import (
    MODEL_FILE,
    RUN_FILE,
    CheckpointMetadata,
    Design,
    TrainingRoom,
    ValidationMetrics,
    find_checkpoint,
    format_bundled_name,
    format_model_name,
    is_simulator,
    parse_model_name,
)
from engine.errors import InputError
from engine.models.checkpoint import load_checkpoint
from engine.world.room import standard_room

BUNDLED_VECTOR_PATH = find_checkpoint("bundled:vector")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_local_model(path, kind):
    if kind == "file":
        shutil.copy(BUNDLED_VECTOR_PATH, path)
    else:
        path.mkdir(parents=True)
        shutil.copy(BUNDLED_VECTOR_PATH, path / kind)


@pytest.mark.parametrize("kind", ["file", MODEL_FILE, RUN_FILE])
@pytest.mark.parametrize("name", ["spatial", "simulator"])
def test_ambiguous_name_is_refused_with_both_spellings(name, kind):
    create_local_model(Path(name), kind)
    for resolve in (find_checkpoint, is_simulator):
        with pytest.raises(InputError, match=rf"write \./{name} for .* or bundled:{name} for"):
            resolve(name)
    assert format_bundled_name(name) == f"bundled:{name}"


def test_each_spelling_loads_its_own_model():
    assert load_checkpoint("bundled:spatial").name == "spatial"
    create_local_model(Path("spatial"), MODEL_FILE)
    assert load_checkpoint("./spatial").metadata.design.model == "vector"
    bundled = load_checkpoint("bundled:spatial")
    assert (bundled.name, bundled.metadata.design.model) == ("bundled:spatial", "spatial")


def test_directory_without_model_is_not_ambiguous():
    Path("vector").mkdir()
    assert find_checkpoint("vector") == BUNDLED_VECTOR_PATH


def test_names_are_relative_to_given_directory():
    create_local_model(Path("sweep/vector"), MODEL_FILE)
    assert find_checkpoint("vector") == BUNDLED_VECTOR_PATH
    assert find_checkpoint("./vector", Path("sweep")) == Path("sweep/vector", MODEL_FILE)
    with pytest.raises(InputError, match="ambiguous"):
        find_checkpoint("vector", Path("sweep"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("spacial", "did you mean 'spatial'"),
        ("bundled:vektor", "did you mean 'bundled:vector'"),
        ("simulator", "has no checkpoint: name a trained model, such as spatial"),
    ],
)
def test_name_without_checkpoint_suggests_another(name, message):
    with pytest.raises(InputError, match=message):
        find_checkpoint(name)


@pytest.mark.parametrize("plugin", [None, "models/net.py:Net", "/home/me@lab/net.py:Net"])
@pytest.mark.parametrize("path", ["spatial", "runs/a", "me@lab/run"])
def test_model_name_round_trips(path, plugin):
    create_local_model(Path(path), MODEL_FILE)
    checkpoint_name, parsed_plugin = parse_model_name(format_model_name(Path(path), plugin))
    assert (Path(checkpoint_name), parsed_plugin) == (Path(path), plugin)
    assert checkpoint_name != "spatial"


@pytest.mark.parametrize(
    ("locator_error", "expected", "reason"),
    [
        (0.05, ("wavefront", "greedy"), "reads positions"),
        (0.97, ("code", "cem-reduced"), "0.97"),
        (None, ("code", "cem-reduced"), "none could be fitted"),
    ],
)
def test_default_planning_follows_locator(locator_error, expected, reason):
    planning = ValidationMetrics(locator_error=locator_error).get_default_planning()
    assert planning[:2] == expected
    assert reason in planning.reason


def test_distribution_shift_of_doors_and_rooms():
    walls = ((0.1, 0.1, 0.2, 0.9),)
    metadata = CheckpointMetadata(
        design=Design(model="vector", width=8), doors=(0.3, 0.6), rooms=(TrainingRoom(name="mine", walls=walls),)
    )
    shifts = [metadata.get_distribution_shift(door, standard_room(door).walls) for door in (0.3, 0.4, 0.8)]
    assert shifts == ["trained", "between", "beyond"]
    assert metadata.get_distribution_shift(None, walls) == "trained"
    assert metadata.get_distribution_shift(None, ()) == "unseen"


def test_model_of_an_empty_room_has_seen_no_door():
    metadata = CheckpointMetadata(design=Design(model="vector", width=8), rooms=(TrainingRoom(name="open", walls=()),))
    assert metadata.get_distribution_shift(0.5, standard_room(0.5).walls) == "unseen"


def test_home_directory_of_unknown_user_is_an_unknown_model():
    with pytest.raises(InputError, match="~no-such-user/model"):
        find_checkpoint("~no-such-user/model")
