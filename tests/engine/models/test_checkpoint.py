import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from engine.card import METADATA_KEY, find_checkpoint, list_bundled_models, read_metadata
from engine.errors import InputError
from engine.models.checkpoint import load_checkpoint, serialize_checkpoint
from engine.settings import TrainSettings
from engine.world.camera import render
from engine.world.room import standard_room

FORMAT_1_PATH = Path(__file__).parents[2] / "fixtures" / "checkpoint-1.safetensors"
BUNDLED_RECIPES = {
    "spatial": {},
    "spatial-plain": {"ts_weight": 0},
    "spatial-ts10": {"ts_weight": 10},
    "vector": {"model": "vector"},
}


def read_stored_metadata(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()[METADATA_KEY])


def serialize_altered(weights=None, **metadata):
    path = find_checkpoint("spatial")
    return save(load_file(path) | (weights or {}), {METADATA_KEY: json.dumps(read_stored_metadata(path) | metadata)})


@pytest.mark.parametrize("name", list_bundled_models())
def test_bundled_model_is_small_and_valid(name):
    path = find_checkpoint(name)
    metadata = read_metadata(path)
    assert path.stat().st_size < 2_000_000
    assert (metadata.health.failure, metadata.adapted) == (None, ())


@pytest.mark.parametrize(("name", "recipe"), BUNDLED_RECIPES.items())
def test_bundled_model_matches_default_recipe(name, recipe):
    metadata = read_metadata(find_checkpoint(name))
    assert metadata.doors == (0.5,)
    assert TrainSettings.parse(metadata.training) == TrainSettings.parse(recipe)


def test_format_1_checkpoint_predicts_displacements():
    model = load_checkpoint(FORMAT_1_PATH).model
    state = model.encode(render(standard_room(0.5), torch.tensor([[0.3, 0.4]])))
    predicted = model.rollout(state, torch.eye(2)[None, None])[0, 0]
    displacements = model.locator(torch.cat([state.code, predicted])).diff(dim=0)
    torch.testing.assert_close(displacements, torch.eye(2), atol=0.1, rtol=0)


def test_format_1_is_saved_whole_as_format_2(tmp_path):
    path = tmp_path / "saved.safetensors"
    path.write_bytes(serialize_checkpoint(load_checkpoint(FORMAT_1_PATH)))
    old, new = read_stored_metadata(FORMAT_1_PATH), read_stored_metadata(path)
    assert (old.pop("format"), new["format"]) == (1, 2)
    for key in ("design", "health"):
        assert old.pop(key).items() <= new[key].items()
    assert old.items() <= new.items()


def test_compiled_model_saves_as_uncompiled(tmp_path):
    checkpoint = load_checkpoint("spatial")
    wrapper = torch.nn.ModuleDict({"_orig_mod": checkpoint.model})  # as torch.compile nests it
    path = tmp_path / "é [1].safetensors"
    path.write_bytes(serialize_checkpoint(replace(checkpoint, model=wrapper)))
    loaded = load_checkpoint(path)
    assert (loaded.digest, loaded.metadata) == (checkpoint.digest, checkpoint.metadata)


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda: b"", "cut off"),
        (lambda: serialize_altered()[:-100], "cut off"),
        (lambda: pickle.dumps({"weights": 1}), "not a checkpoint"),
        (lambda: save({"x": torch.zeros(1)}), "not a checkpoint"),
        (lambda: serialize_altered(format=99), "format 99, newer"),
        (lambda: serialize_altered({"mix.bias": torch.zeros(3)}), "do not fit"),
        (lambda: serialize_altered({"mix.bias": torch.full((32,), torch.nan)}), "NaN or infinite"),
        (lambda: serialize_altered(design={"model": "evil.py:Model", "width": 32}), "runs that Python file"),
        (lambda: serialize_altered(design={"model": "future", "width": 32}), "unknown architecture"),
    ],
)
def test_bad_file_is_refused(tmp_path, monkeypatch, make_content, message):
    monkeypatch.chdir(tmp_path)
    Path("bad.safetensors").write_bytes(make_content())
    Path("evil.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match=message):
        load_checkpoint("bad.safetensors")
    assert not Path("ran").exists()


def test_loading_preserves_global_generator():
    expected = torch.get_rng_state()
    load_checkpoint("vector")
    assert torch.get_rng_state().equal(expected)


@pytest.mark.parametrize("name", ["spatial", "vector"])
def test_loading_ignores_default_dtype(name):
    observations = render(standard_room(0.5), torch.tensor([[0.3, 0.4]]))
    expected = load_checkpoint(name).model.encode(observations).code
    torch.set_default_dtype(torch.float64)
    try:
        actual = load_checkpoint(name).model.encode(observations).code
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual.equal(expected)
