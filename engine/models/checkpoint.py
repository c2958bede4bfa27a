"""Saving and loading checkpoints: safetensors weights with metadata in the header. No pickle, and no code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from engine.card import (
    METADATA_KEY,
    CheckpointMetadata,
    Design,
    find_checkpoint,
    format_bundled_name,
    parse_bundled_name,
    parse_model_name,
    read_metadata,
)
from engine.errors import InputError, make_unknown_name_error
from engine.models.base import WorldModel
from engine.models.keypoint.mixture import build_keypoint_model
from engine.models.spatial import SpatialModel
from engine.models.training_state import copy_to_cpu
from engine.models.vector import VectorModel
from engine.plugins import is_plugin, load_plugin

ARCHITECTURES: dict[str, Callable[[Design], WorldModel]] = {
    "spatial": SpatialModel,
    "vector": VectorModel,
    "keypoint": build_keypoint_model,
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model with its metadata. `name` is the MODEL that it was loaded as."""

    name: str
    model: WorldModel
    metadata: CheckpointMetadata

    @cached_property
    def digest(self) -> str:
        """A hash of the weights."""
        return sha256(save(_get_weights(self.model))).hexdigest()[:16]


@contextmanager
def use_float32_default() -> Iterator[None]:
    """Create float32 tensors within the block, whatever default dtype the calling program has set."""
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


def build_model(design: Design) -> WorldModel:
    """A float32 model with initial weights. A plug-in design runs its file."""
    with use_float32_default():
        model = (ARCHITECTURES.get(design.model) or load_plugin(design.model))(design)
    if not isinstance(model, WorldModel) or not hasattr(model, "locator"):
        raise InputError(f"{design.model} must be a subclass of engine.models.base.WorldModel that sets `locator`")
    model.action_size = design.action_size
    for buffer in model.buffers():
        if 0 in buffer.stride():  # an expanded tensor cannot be loaded into
            buffer.data = buffer.contiguous()
    return model


def serialize_checkpoint(checkpoint: Checkpoint) -> bytes:
    """The content of the checkpoint's file."""
    return save(_get_weights(checkpoint.model), {METADATA_KEY: checkpoint.metadata.model_dump_json()})


def load_checkpoint(name: str | Path, device: torch.device | str = "cpu") -> Checkpoint:
    """Load a MODEL, frozen and in eval mode. A plug-in model is named with its class: `runs/mine@file.py:Name`."""
    checkpoint_name, plugin = parse_model_name(name) if isinstance(name, str) else (name, None)
    path = find_checkpoint(checkpoint_name)
    metadata = read_metadata(path)
    if metadata.design.model not in ARCHITECTURES and plugin is None:
        raise _make_architecture_error(str(name), metadata.design.model)
    with torch.random.fork_rng(devices=[]):  # initializing the weights must not advance the caller's generator
        model = build_model(metadata.design.copy_with(model=plugin))
    weights = load_file(path)
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        raise InputError(f"{path}: the weights do not fit a {plugin or metadata.design.model} model") from None
    if not has_finite_weights(model):
        raise InputError(f"{path} holds weights that are NaN or infinite: its training diverged")
    if bundled_name := parse_bundled_name(name):
        name = format_bundled_name(bundled_name)
    return Checkpoint(str(name), model.to(device).eval().requires_grad_(False), metadata)


def has_finite_weights(model: WorldModel) -> bool:
    """Whether all parameters are finite and no buffer holds NaN. A buffer may hold infinity, as attention masks do."""
    return all(parameter.isfinite().all() for parameter in model.parameters()) and not any(
        buffer.isnan().any() for buffer in model.buffers()
    )


def _make_architecture_error(name: str, architecture: str) -> InputError:
    if not is_plugin(architecture):
        return make_unknown_name_error(f"architecture in {name}", architecture, ARCHITECTURES)
    return InputError(
        f"{name} is a plug-in model, and opening a checkpoint runs no code. Naming it {name}@{architecture} "
        f"runs that Python file, which the checkpoint's author chose: read it first"
    )


def _get_weights(model: WorldModel) -> dict[str, Tensor]:
    # torch.compile wraps a module under the attribute `_orig_mod`.
    return copy_to_cpu({key.replace("_orig_mod.", ""): tensor for key, tensor in model.state_dict().items()})
