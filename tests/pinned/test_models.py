"""The bundled models compute the same outputs, and training draws the same random numbers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from engine.card import find_checkpoint
from engine.devices import untuned
from engine.models.checkpoint import load_checkpoint
from engine.settings import MODELS, AdaptSettings
from engine.world.camera import render
from engine.world.room import standard_room


def project_randomly(tensor):
    """Four fixed random projections of each row of `tensor`, which depend on all of its elements."""
    rows = tensor.flatten(1)
    directions = torch.rand(rows.shape[1], 4, generator=torch.Generator().manual_seed(0)) - 0.5
    return {"shape": list(tensor.shape), "projections": (rows @ directions).tolist()}


def read_checkpoint_structure(path):
    with safe_open(path, "numpy") as file:
        metadata = json.loads(file.metadata()["two_rooms_lab"])
        shapes = [[key, file.get_slice(key).get_shape()] for key in sorted(file.keys())]
    return {"shapes": shapes} | {key: metadata[key] for key in ("design", "training", "doors")}


@pytest.mark.parametrize("name", ["spatial", "spatial-plain", "spatial-ts10", "vector"])
def test_bundled_model_outputs(name, pinned):
    model = load_checkpoint(name).model
    observations = render(standard_room(0.7), torch.tensor([[0.2, 0.3], [0.45, 0.2], [0.45, 0.7]]))
    actions = torch.tensor([[0.6, -0.8], [1.0, 0.0], [1.0, 0.0]])
    with torch.no_grad(), untuned():
        view = model.encode(observations)
        predicted_latents = model.predictor(view.scene)(view.code, actions)
        outputs = {
            "latents": project_randomly(view.code),
            "context": project_randomly(view.scene),
            "predicted latents": project_randomly(predicted_latents),
            "positions": model.locator(predicted_latents).tolist(),
        }
    pinned.assert_matches(f"outputs {name}", outputs, tolerance=1e-3)
    pinned.assert_matches(f"structure {name}", read_checkpoint_structure(find_checkpoint(name)))


def test_default_settings(pinned):
    pinned.assert_matches("defaults", {"models": MODELS, "adaptation": AdaptSettings().model_dump()})


@pytest.mark.parametrize(
    "arguments", ["spatial", "vector --doors 0.3,0.7 --inverse 1", "spatial --data recordings.npz"]
)
def test_training_losses_and_checkpoint_keys(arguments, run_json, pinned):
    with untuned():
        run_json(f"train {arguments} --steps 20 --width 8 --clips 4 --seed 3 --device cpu --out run")
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    losses = [{key: value for key, value in row.items() if key != "seconds"} for row in rows]
    if "--data" in arguments:
        # The values are not pinned: training now holds out validation episodes, so a seed gives other batches.
        assert losses[-1].keys() == pinned.get_expected(f"losses {arguments}", losses)[-1].keys()
    else:
        pinned.assert_matches(f"losses {arguments}", losses, tolerance=2e-3)
    structure = read_checkpoint_structure("run/model.safetensors")
    del structure["training"]["data"]  # an absolute path
    pinned.assert_matches(f"structure of trained {arguments}", structure)
