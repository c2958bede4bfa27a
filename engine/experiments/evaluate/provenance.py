"""What every result records about how it came about."""

from typing import Any

from engine import __version__
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import get_backend_name


def build_provenance(checkpoint: Checkpoint) -> dict[str, Any]:
    """The release, the model and the arithmetic, under the keys of `--json`."""
    return {
        "version": __version__,
        "model": checkpoint.name,
        "digest": checkpoint.digest,
        "failure": checkpoint.metadata.health.failure,
        "device": str(checkpoint.model.device),
        "path": get_backend_name(checkpoint.model),
    }
