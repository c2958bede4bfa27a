"""Refusing a batch that cannot fit in memory, before it is allocated."""

import torch
from torch import Tensor

from engine.errors import InputError
from engine.models.base import SequenceBatch, WorldModel
from engine.settings import TrainSettings

UNCHECKED_BYTES = 2**30  # below this, the machine's limit is not looked up
PEAK_FACTOR = 1.25  # gradients and temporaries, on top of the activations that autograd saves


def estimate_bytes_per_sequence(model: WorldModel, batch: SequenceBatch) -> int:
    """The size of the activations that autograd saves for the first sequence of `batch`."""
    saved_bytes: dict[int, int] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    observations, actions = batch.observations[0, 0].clone(), batch.actions[:1, :1].clone()
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        encoded = model.encode(observations)
        model.rollout(encoded.select(slice(1)), actions)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in saved_bytes.items() if address not in weights)


def check_batch_fits(model: WorldModel, batch: SequenceBatch, settings: TrainSettings) -> None:
    """Raise InputError if a training step on batches like `batch` needs more memory than the model's device has."""
    required_bytes = PEAK_FACTOR * settings.clips * estimate_bytes_per_sequence(model, batch)
    if required_bytes > UNCHECKED_BYTES and required_bytes > (available_bytes := get_available_bytes(model.device)):
        raise InputError(
            f"clips={settings.clips}, horizon={settings.horizon}, width={settings.width} and "
            f"image_size={settings.image_size} need about {required_bytes / 2**30:.1f} GiB of memory, and "
            f"{model.device} has {available_bytes / 2**30:.1f} GiB available: lower one of them"
        )


def get_available_bytes(device: torch.device) -> int:
    """The memory that this process can still allocate on `device`."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes

    import psutil
    from distributed.system import memory_limit  # accounts for cgroup limits

    return int(min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss))
