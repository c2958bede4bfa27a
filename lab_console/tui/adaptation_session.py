"""The chain of adaptations made on the Adapt screen. Each can be undone, and none is dropped without being saved."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from engine.files import write_new
from engine.settings import AdaptSettings
from lab_console.tui.room_editor import RoomEditorState

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from engine.envs.gymnasium_env import GymnasiumEnv
    from engine.experiments.adapt import Adaptation, AdaptationProgress, AdaptationScore
    from engine.models.checkpoint import Checkpoint
    from engine.world.geometry import Array

SHOWN_STEP_COUNT = 60


@dataclass(frozen=True)
class AdaptationRequest:
    """What the user has selected."""

    model: str
    target: RoomEditorState | str  # a built-in room, or an outside environment as `--env` takes it
    settings: AdaptSettings
    undo_count: int = 0  # incremented to undo an adaptation
    discard_count: int = 0  # incremented with a change of `model`, to drop the unsaved fine-tuning


@dataclass(frozen=True, eq=False)
class AdaptationSnapshot:
    """The state of the session, for drawing."""

    request: AdaptationRequest
    progress: AdaptationProgress
    scores: tuple[AdaptationScore, ...]
    counterpart_scores: tuple[AdaptationScore, ...]  # of the same walk with the opposite `replay`, if it was started
    source_name: str  # of the domain that the model was first trained in
    frame: NDArray[np.uint8] | None  # in an outside environment, the latest RGB frame
    error_map: Array | None  # in a room, the model's prediction error at each position
    initial_max_error: float  # before the current adaptation
    previous_adaptation_count: int
    saved_path: Path | None  # the file that holds the model in its current state
    last_written_path: Path | None  # of the latest save, which may be of an earlier state or model
    default_path: Path


@dataclass(frozen=True, eq=False)
class UnsavedModel:
    """A consistent copy of the fine-tuned model, which can be written while the engine thread is busy."""

    adaptation: Adaptation
    step: int
    data: bytes  # a checkpoint that has not been validated
    default_path: Path


class AdaptationSession:
    """Other threads may only append to `pending_saves`, read `unsaved_model`, and call `write_recovery_file` and
    `remove_temporary_models`.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        # A job can be canceled before it starts, but a save must not be. None stands for the default path.
        self.pending_saves: deque[Path | None] = deque()
        self.unsaved_model: UnsavedModel | None = None
        self._recovered_model: UnsavedModel | None = None
        self._request: AdaptationRequest | None = None
        self._adaptations: list[Adaptation] = []  # the last is the current one, and may not have taken a step
        self._saved_paths: dict[tuple[Adaptation, int], Path] = {}  # by adaptation and step
        self._last_written_path: Path | None = None
        self._env: GymnasiumEnv | None = None  # of the current adaptation
        self._counterpart: Adaptation | None = None  # of the current adaptation, with the opposite `replay`
        self._counterpart_env: GymnasiumEnv | None = None
        self._temporary_directories: list[TemporaryDirectory[str]] = []
        self._error_maps: dict[int, Array] = {}  # of the current adaptation, by the step of each score

    def apply_request(self, request: AdaptationRequest) -> Adaptation:
        """Return the adaptation for `request`. Any change starts a new one, from the current one's weights.

        If that raises an exception, the session is unchanged.
        """
        while self.pending_saves:
            self._save(self.pending_saves.popleft())
        if request == self._request:
            return self._adaptations[-1]
        kept_adaptations, checkpoint = self._find_starting_point(request)
        with ExitStack() as cleanup:
            adaptation, env = _start_adaptation(checkpoint, request.target, request.settings, cleanup)
            if self._would_lose_work(request):
                self._save(None)
            cleanup.pop_all()
        self.close_env()
        self._env = env
        self._counterpart = None
        self._counterpart_env = None
        self._adaptations = [*kept_adaptations, adaptation]
        self._request = request
        self._error_maps = {}
        self._saved_paths = {key: path for key, path in self._saved_paths.items() if key[0] in kept_adaptations}
        self.device = str(checkpoint.model.device)
        return adaptation

    def start_counterpart(self) -> None:
        """Add to the current adaptation one with the same weights, seed and target, and the opposite `replay`."""
        assert self._request
        if self._counterpart is None:
            current = self._adaptations[-1]
            settings = current.settings.copy_with(replay=not current.settings.replay)
            with ExitStack() as cleanup:
                self._counterpart, self._counterpart_env = _start_adaptation(
                    current.original, self._request.target, settings, cleanup
                )
                cleanup.pop_all()

    def iter_update_phases(self) -> Iterator[object]:
        """Run the current adaptation and its counterpart in turn, and yield after one update phase of each."""
        return zip_longest(self._adaptations[-1].run(), self._counterpart.run() if self._counterpart else ())

    def close_env(self) -> None:
        """Stop the worker processes of the current adaptation and its counterpart, if they have any."""
        for env in filter(None, (self._env, self._counterpart_env)):
            env.close()

    def export_model(self) -> Path:
        """Return a file with the fine-tuned model: the saved one, or else a temporary one, which is not a save."""
        from engine.experiments.adapt.job import get_default_output_path, save_adapted_checkpoint

        adaptation = self._get_last_trained()
        if saved_path := self._saved_paths.get((adaptation, adaptation.step)):
            return saved_path
        directory = TemporaryDirectory(prefix="lab-adapt-", ignore_cleanup_errors=True)
        self._temporary_directories.append(directory)
        path = Path(directory.name, f"{get_default_output_path(adaptation).stem}-temp.safetensors")
        save_adapted_checkpoint(adaptation, path)
        return path

    def remove_temporary_models(self) -> None:
        """Delete the files of `export_model`."""
        for directory in self._temporary_directories:
            directory.cleanup()

    def take_snapshot(self) -> AdaptationSnapshot:
        """Return the current state, and update `unsaved_model`. Call it between two update phases."""
        from engine.experiments.adapt.job import get_default_output_path

        assert self._request
        current = self._adaptations[-1]
        trained = self._get_last_trained()
        saved_path = self._saved_paths.get((trained, trained.step))
        default_path = get_default_output_path(trained)
        self.unsaved_model = self._copy_model(trained, default_path) if trained.step and not saved_path else None
        frame = self._env.render()[0] if self._env else None
        error_map, initial_max_error = (None, 0.0) if self._env else self._update_error_map(current)
        return AdaptationSnapshot(
            request=self._request,
            progress=current.get_progress(SHOWN_STEP_COUNT),
            scores=tuple(current.scores),
            counterpart_scores=tuple(self._counterpart.scores) if self._counterpart else (),
            source_name=current.source.name,
            frame=frame,
            error_map=error_map,
            initial_max_error=initial_max_error,
            previous_adaptation_count=len(self._adaptations) - 1,
            saved_path=saved_path,
            last_written_path=self._last_written_path,
            default_path=default_path,
        )

    def write_recovery_file(self) -> Path | None:
        """Write `unsaved_model` to a new file and return its path; or return None if there is nothing to write."""
        unsaved_model = self.unsaved_model
        if unsaved_model is None or unsaved_model is self._recovered_model:
            return None
        default_path = unsaved_model.default_path
        paths = (default_path.with_stem(f"{default_path.stem}-recovered-{index}") for index in count(1))
        path = next(path for path in paths if not path.exists())
        path.parent.mkdir(parents=True, exist_ok=True)
        write_new(path, unsaved_model.data)
        self._recovered_model = unsaved_model
        return path

    def _find_starting_point(self, request: AdaptationRequest) -> tuple[list[Adaptation], Checkpoint]:
        """Return the adaptations that remain in the chain, and the checkpoint that the next one starts from."""
        from engine.devices import find_device
        from engine.envs.oracle import open_model

        if self._request is None or request.model != self._request.model:
            return [], open_model(request.model, find_device(self.device))
        adaptations = [adaptation for adaptation in self._adaptations if adaptation.step]
        undo_count = min(request.undo_count - self._request.undo_count, len(adaptations))
        if undo_count > 0:
            return adaptations[:-undo_count], adaptations[-undo_count].original
        current = self._adaptations[-1]
        return adaptations, current.checkpoint(request.model) if current.step else current.original

    def _would_lose_work(self, request: AdaptationRequest) -> bool:
        previous = self._request
        if previous is None or self.unsaved_model is None:
            return False
        return request.model != previous.model and request.discard_count == previous.discard_count

    def _update_error_map(self, adaptation: Adaptation) -> tuple[Array, float]:
        """Return the error map at the latest score, and the largest error at the first."""
        from engine.experiments.diagnose.metrics import compute_error_map

        step = adaptation.scores[-1].step
        if step not in self._error_maps:
            self._error_maps[step] = compute_error_map(adaptation.adapted, adaptation.room).cpu().numpy()
        initial_errors = self._error_maps[min(self._error_maps)]
        return self._error_maps[step], float(initial_errors[initial_errors >= 0].max(initial=0))

    def _save(self, path: Path | None) -> None:
        from engine.experiments.adapt.job import get_default_output_path, save_adapted_checkpoint

        adaptation = self._get_last_trained()
        path = path or get_default_output_path(adaptation)
        save_adapted_checkpoint(adaptation, path)
        self._saved_paths[adaptation, adaptation.step] = path
        self._last_written_path = path
        self.unsaved_model = None

    def _copy_model(self, adaptation: Adaptation, default_path: Path) -> UnsavedModel:
        from engine.models.checkpoint import serialize_checkpoint

        previous = self.unsaved_model
        if previous and previous.adaptation is adaptation and previous.step == adaptation.step:
            return previous
        data = serialize_checkpoint(adaptation.checkpoint(validate=False))
        return UnsavedModel(adaptation, adaptation.step, data, default_path)

    def _get_last_trained(self) -> Adaptation:
        return next((adaptation for adaptation in self._adaptations[::-1] if adaptation.step), self._adaptations[-1])


def _start_adaptation(
    checkpoint: Checkpoint, target: RoomEditorState | str, settings: AdaptSettings, cleanup: ExitStack
) -> tuple[Adaptation, GymnasiumEnv | None]:
    """Return a new adaptation and its outside environment, if any, which `cleanup` closes."""
    from engine.envs.gymnasium_env import open_env
    from engine.experiments.adapt import Adaptation

    if not isinstance(target, str):
        return Adaptation(checkpoint, target.room, settings), None
    env = cleanup.enter_context(open_env(target, workers=1, split="train"))
    return Adaptation(checkpoint, env, settings), env
