"""The base class of the first tab's screens: playing, pausing and stepping an episode, and the evaluation beside it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from textual.binding import Binding

from engine.errors import InputError
from engine.settings import EvalSettings
from engine.strategy import PlanSettings
from lab_console.draw.episode import PLANNER_DESCRIPTIONS
from lab_console.tui.episode_session import PlanningConfig
from lab_console.tui.messages import DoorLabView
from lab_console.tui.screens.episode_base import EpisodeScreen
from lab_console.tui.widgets.model_view import ModelViewPanel
from lab_console.tui.widgets.modes import Mode

if TYPE_CHECKING:
    from engine.card import CheckpointMetadata
    from engine.experiments.interactive.frame_episode import FrameSnapshot
    from engine.experiments.interactive.room_episode import EpisodeSnapshot
    from engine.results import EpisodeResult

FRAME_INTERVAL = 1 / 25  # seconds
MAX_FRAMES_PER_STEP = 10
EVALUATION_GROUP = "evaluation"
PLAY_BINDINGS = [
    Binding("space", "toggle_playback", "go", tooltip="Run the trip, or pause it"),
    Binding("full_stop", "step", "step", tooltip="Make one step"),
    Binding("i", "toggle_model_view", "latent", tooltip="Model view: images, latents and prediction error"),
]
SPEED_BINDINGS = [
    Binding("plus,equals_sign", "change_speed(1)", "faster", show=False, tooltip="Run trips faster"),
    Binding("minus", "change_speed(-1)", "slower", show=False, tooltip="Run trips slower"),
]


class PlaybackScreen[Config: PlanningConfig, Snapshot: (EpisodeSnapshot, FrameSnapshot)](EpisodeScreen[Config]):
    """`snapshots` holds the engine's latest result for each model. The model view hides widgets of class `world`."""

    DEFAULT_CSS = """
    PlaybackScreen.-model-view #body {
        .world { display: none; }
        ModelViewPanel { display: block; }
    }
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.snapshots: list[Snapshot] = []
        self.heatmap_name = "measure"
        self.is_playing = False
        self.frames_per_step = DoorLabView.frames_per_step
        self.mode: Mode | None = None
        self.model_view_panel = ModelViewPanel()
        self.model_view_index: int | None = None  # of the model that it shows
        self._was_playing_before_mode = False
        self._pending_actions: deque[tuple[float, float] | None] = deque()  # None is the plan's next action

    def interpolate_step(self, before: Snapshot, after: Snapshot, frame_count: int) -> Iterator[Snapshot]:
        """Yield the `frame_count - 1` snapshots to show between two steps."""
        raise NotImplementedError

    def show_snapshots(self, snapshots: list[Snapshot]) -> None:
        """Display a result of the engine."""
        self.snapshots = snapshots
        self.redraw()

    def reset_view(self, view: DoorLabView | None) -> None:
        """Pause and drop the queued steps, for another episode. Show `view`, or keep the present one."""
        self.is_playing = False
        self._was_playing_before_mode = False
        self._pending_actions.clear()
        self._focus_mode(view.mode if view else None)
        if view:
            self.heatmap_name = view.heatmap_name
            self.frames_per_step = view.frames_per_step
            self._set_model_view(0 if view.has_model_view else None)

    def get_viewed_snapshot(self) -> Snapshot | None:
        """Return the snapshot that the model view shows, or None if it is closed or there is none yet."""
        if self.model_view_index is None or not self.snapshots:
            return None
        return self.snapshots[min(self.model_view_index, len(self.snapshots) - 1)]

    def on_resize(self) -> None:
        if self.model_view_index is not None:  # its text depends on the size
            self.call_after_refresh(self.redraw)

    def on_screen_suspend(self) -> None:
        if self.is_playing and self not in self.app.screen_stack:  # another tab, and not a modal over this one
            self.action_toggle_playback()

    def sync_engine(self) -> None:
        heatmap_name = self.heatmap_name
        is_playing = self.is_playing

        def iter_snapshots(episodes: list[Any]) -> Iterator[list[Snapshot]]:
            from engine.experiments.interactive.episode import iter_episode_snapshots, iter_plan_snapshots

            while self._pending_actions:
                action = self._pending_actions.popleft()
                for episode in episodes:
                    if action is None:
                        episode.step()
                    else:
                        episode.step(action)
            if is_playing:
                yield from self._interpolate_steps(iter_episode_snapshots(episodes, heatmap_name))
            else:
                yield from iter_plan_snapshots(episodes, heatmap_name)

        self.run_episode_job(iter_snapshots, self.show_snapshots, FRAME_INTERVAL, self.stop_playback)
        if self.expects_prompt_result():
            self.set_timer(FRAME_INTERVAL, partial(self._redraw_if_unanswered, self.snapshots))
        else:
            self.redraw()

    def expects_prompt_result(self) -> bool:
        """Return whether the engine answers within a frame, so that drawing the change first would only delay it."""
        return False

    def _redraw_if_unanswered(self, snapshots: list[Snapshot]) -> None:
        if self.snapshots is snapshots:
            self.redraw()

    def stop_playback(self) -> None:
        """Called when the job has ended or failed."""
        if self.is_playing:
            self.is_playing = False
            self.redraw()

    def handle_job_error(self, error: Exception) -> None:
        """An error in the command line's arguments ends the app, as it ends any other command."""
        if isinstance(error, InputError) and not self.snapshots and not self.lab.has_user_input:
            self.lab.exit(error)
        super().handle_job_error(error)

    def run_evaluation(
        self, values: Mapping[str, object], on_result: Callable[[list[EpisodeResult], CheckpointMetadata], object]
    ) -> None:
        """Evaluate the first model in the background, with `values` for `EvalSettings`. Report the episodes so far."""
        model = self.config.models[0]
        settings = EvalSettings.parse({**self.config.settings.model_dump(), **values})
        device = self.lab.device

        def iter_results() -> Iterator[tuple[list[EpisodeResult], CheckpointMetadata]]:
            from engine.devices import find_device
            from engine.envs.oracle import open_model
            from engine.experiments.evaluate.evaluation import Evaluation

            evaluation = Evaluation(open_model(model, find_device(device)), settings, workers=1)
            for _ in evaluation.run():
                yield list(evaluation.episodes), evaluation.checkpoint.metadata

        self.run_job(iter_results, lambda result: on_result(*result), worker_group=EVALUATION_GROUP, uses_device=True)

    def _interpolate_steps(self, stream: Iterator[list[Any]]) -> Iterator[list[Snapshot]]:
        previous: list[Any] = []
        for snapshots in stream:
            pairs = list(zip(previous, snapshots, strict=False))
            if any(before.steps != after.steps for before, after in pairs):
                frame_count = self.frames_per_step
                interpolations = [self.interpolate_step(before, after, frame_count) for before, after in pairs]
                yield from map(list, zip(*interpolations, strict=True))
            yield snapshots
            previous = snapshots

    def _focus_mode(self, name: str | None) -> None:
        self.mode = self.query_one(f"#{name}", Mode) if name else None
        for widget in self.query(Mode):
            widget.can_focus = widget is self.mode  # the Tab key must not reach an inactive mode
        self.set_focus(self.mode)

    def _set_model_view(self, index: int | None) -> None:
        self.model_view_index = index
        self.set_class(index is not None, "-model-view")

    def on_mode_overlay_changed(self) -> None:
        self.redraw()

    def on_mode_exited(self) -> None:
        self._focus_mode(None)
        if self._was_playing_before_mode:
            self.action_toggle_playback()
        self.redraw()

    def action_set_mode(self, name: str) -> None:
        """Enter a mode, which pauses the episode. After editing, an episode that was running continues."""
        self._was_playing_before_mode = self.is_playing and name == "edit"
        self._focus_mode(name)
        if name == "edit":
            self._set_model_view(None)
        if self.is_playing:
            self.is_playing = False
            self.sync_engine()
        self.redraw()

    def action_toggle_model_view(self) -> None:
        """Show each model in turn, and then the world again."""
        index = 0 if self.model_view_index is None else self.model_view_index + 1
        self._set_model_view(index if index < len(self.config.models) else None)
        self.redraw()

    def action_toggle_playback(self) -> None:
        self._focus_mode(None)
        self.is_playing = not self.is_playing
        is_done = bool(self.snapshots) and all(snapshot.done for snapshot in self.snapshots)
        if self.is_playing and is_done:
            self.action_restart()
        else:
            self.sync_engine()

    def action_step(self, action: tuple[float, float] | None = None) -> None:
        self.is_playing = False
        self._pending_actions.append(action)
        self.sync_engine()

    def action_restart(self) -> None:
        self._pending_actions.clear()
        self.update_config(restart_count=self.config.restart_count + 1)

    def action_change_speed(self, direction: int) -> None:
        self.frames_per_step = min(max(self.frames_per_step - direction, 1), MAX_FRAMES_PER_STEP)
        self.lab.notify(f"Up to {1 / (FRAME_INTERVAL * self.frames_per_step):.3g} steps a second", timeout=1.5)

    def action_choose_planner(self) -> None:
        def use_planner(name: str | None) -> None:
            self.update_config(settings=PlanSettings.parse({"measure": self.config.settings.measure, "planner": name}))

        self.choose_component("planner", PLANNER_DESCRIPTIONS, use_planner)
