"""Weights and Adam's moments as one flat mapping of tensors, so that training can stop and resume exactly."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from engine.models.optimizer import FusedAdam


def copy_to_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies that share no memory, as safetensors requires. Tied weights get a copy under each key."""
    return {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }


def get_training_state(modules: nn.Module, optimizer: FusedAdam, **extra_tensors: Tensor) -> dict[str, Tensor]:
    """A CPU copy of the state of `modules` and `optimizer`, together with `extra_tensors`."""
    moments = {
        f"adam.{index}.{key}": tensor
        for index, parameter in enumerate(optimizer.parameters)
        for key, tensor in optimizer.state.get(parameter, {}).items()
    }
    return copy_to_cpu(moments | modules.state_dict() | extra_tensors)


def restore_training_state(modules: nn.Module, optimizer: FusedAdam, state: dict[str, Tensor]) -> None:
    """Load a `state` from `get_training_state` into `modules` and `optimizer`."""
    modules.load_state_dict({key: state[key] for key in modules.state_dict()})
    parameters = optimizer.parameters
    optimizer.state.clear()
    for key, tensor in state.items():
        if key.startswith("adam."):
            _, index, name = key.split(".")
            parameter = parameters[int(index)]
            # Fused Adam pairs elements by memory offset, so a moment needs the strides of its parameter.
            buffer = parameter.new_empty((), dtype=torch.float32) if name == "step" else torch.empty_like(parameter)
            optimizer.state.setdefault(parameter, {})[name] = buffer.copy_(tensor)
