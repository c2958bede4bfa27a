"""Adaptation into a new checkpoint file. After any interruption, the same request continues from its saved state."""

import re
from collections.abc import Generator
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path

import torch

from engine.card import parse_model_name
from engine.experiments.adapt import Adaptation, AdaptationProgress
from engine.experiments.resumable import StateSaver
from engine.files import remove_temporary_files, write_new
from engine.models.checkpoint import serialize_checkpoint
from engine.runs.directory import RUNS_DIRECTORY
from engine.runs.lock import LOCK_FILE, is_locked, lock_directory
from engine.sources import hash_engine
from engine.trust import identify_code

SAVE_SECONDS = 2
MAX_STEM_LENGTH = 100


def run_adaptation_job(adaptation: Adaptation, output_path: Path) -> Generator[AdaptationProgress]:
    """Run `adaptation` and write its checkpoint. Meanwhile its state is kept in a hidden directory beside that."""
    state_directory = _get_state_directory(output_path)
    state_path = state_directory / _make_state_name(adaptation)
    state_directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(state_directory):
        with StateSaver(adaptation, state_path, SAVE_SECONDS) as saver:
            for progress in adaptation.run():
                saver.take_snapshot()
                yield progress
        save_adapted_checkpoint(adaptation, output_path)
        remove_temporary_files(state_directory)
        for path in state_directory.glob("*.state"):  # none can be resumed, now that `output_path` exists
            path.unlink()
    # NFS renames a file that is deleted while open, and its directory then cannot be removed.
    with suppress(OSError):
        (state_directory / LOCK_FILE).unlink()
        state_directory.rmdir()


def save_adapted_checkpoint(adaptation: Adaptation, output_path: Path) -> None:
    """Write the adapted model to `output_path`, which must not exist."""
    data = serialize_checkpoint(adaptation.checkpoint())
    output_path.parent.mkdir(parents=True, exist_ok=True)
    write_new(output_path, data)


def get_default_output_path(adaptation: Adaptation) -> Path:
    """runs/MODEL-TARGET.safetensors, with a number if that exists or another adaptation is being saved for it."""
    model_name = Path(parse_model_name(adaptation.original.name)[0]).name.removesuffix(".safetensors")
    target_name = Path(adaptation.name).name.removesuffix(".toml")
    stem = re.sub(r"[^\w.]+", "-", f"{model_name}-{target_name}")[:MAX_STEM_LENGTH].strip("-.")
    state_name = _make_state_name(adaptation)
    for index in count(1):
        suffix = f"-{index}" if index > 1 else ""
        path = RUNS_DIRECTORY / f"{stem}{suffix}.safetensors"
        state_directory = _get_state_directory(path)
        has_other_state = any(state.name != state_name for state in state_directory.glob("*.state"))
        if not (path.exists() or is_locked(state_directory) or has_other_state):
            break
    return path


def _get_state_directory(output_path: Path) -> Path:
    return output_path.with_name(f".{output_path.name}.adapting")


def _make_state_name(adaptation: Adaptation) -> str:
    """A hash of all that the state depends on, so that one from other code or settings is never resumed."""
    original = adaptation.original
    plugin = parse_model_name(original.name)[1]
    identity = (
        hash_engine(),
        torch.__version__,
        sorted(identify_code(plugin).files.values()) if plugin else None,
        plugin and plugin.rpartition(":")[2],
        original.digest,
        original.metadata.model_dump_json(),
        original.model.device.type,
        adaptation.target.identity,
        adaptation.source.identity,
        adaptation.settings.model_dump(),
    )
    return f"{sha256(repr(identity).encode()).hexdigest()[:16]}.state"
