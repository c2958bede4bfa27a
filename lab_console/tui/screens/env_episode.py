"""The Env lab: watch a model plan in an outside environment, on that environment's real frames."""

from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical

from engine.envs.maze_editing import Cell
from engine.errors import InputError
from engine.strategy import PlanSettings
from lab_console.draw.colors import AMBER, CYAN, MUTED, to_css
from lab_console.draw.frames import build_frame_scene, build_goal_scene, describe_frame_outcome
from lab_console.formatting.names import format_short_name
from lab_console.tui.env_session import EnvEpisodeConfig
from lab_console.tui.messages import OpenRequested
from lab_console.tui.screens.env_base import ENV_BINDINGS, EnvScreen
from lab_console.tui.screens.playback_base import (
    EVALUATION_GROUP,
    PLAY_BINDINGS,
    SPEED_BINDINGS,
    PlaybackScreen,
)
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.episode_panel import (
    StatusPanel,
    describe_model,
    format_note,
    format_outcome,
    format_prediction_errors,
)
from lab_console.tui.widgets.model_view import build_error_chart
from lab_console.tui.widgets.modes import MazeEditMode
from lab_console.tui.widgets.success_panel import ENV_EPISODE_COUNT, EnvSuccessPanel

if TYPE_CHECKING:
    from engine.experiments.interactive.frame_episode import FrameSnapshot


class EnvEpisodeScreen(PlaybackScreen[EnvEpisodeConfig, "FrameSnapshot"], EnvScreen):
    """The observation with the model's overlays, the goal image and the prediction error."""

    HELP = """The pictures are the environment's own: what the JEPA sees now, and its goal. A model whose latent has a
    place in the picture also shows its trail, its plan and its heatmap. Those are its own estimates, not the truth.

    Try: press space, then n for the next trip, and i for the latents. In a maze, click a cell to open or close it while
    the agent moves, or press e for a cursor. Press l for another environment, or to go back to the built-in room."""
    BINDINGS: ClassVar[list[BindingType]] = [
        *PLAY_BINDINGS,
        Binding("e", "edit_maze", "edit", tooltip="Open and close the cells of a maze"),
        *ENV_BINDINGS,
        Binding("r", "restart", "restart", tooltip="Go back to the start"),
        Binding("u", "restore_maze", "restore", show=False, tooltip="Give an edited maze its own walls back"),
        Binding("p", "choose_planner", "planner", tooltip="Choose the planner"),
        Binding("h", "toggle_heatmap", "heat", tooltip="Hide the heatmap, or show it"),
        Binding("t", "evaluate", "tally", tooltip=f"Count how many of {ENV_EPISODE_COUNT} trips reach the goal"),
        *SPEED_BINDINGS,
    ]
    DEFAULT_CSS = """
    EnvEpisodeScreen {
        #episode { height: 9; }
        #errors { display: none; }
        EnvSuccessPanel { height: 4; }
        &.-short.-tour EnvSuccessPanel { display: none; }
        &.-short.-tour.-evaluating EnvSuccessPanel { display: block; }
        &.-tall #episode { height: 11; }
        &.-tall #goal { height: 2fr; }
        &.-tall #errors { display: block; min-height: 8; }
    }
    """

    def __init__(self) -> None:
        super().__init__()
        self.frame_canvas = Canvas("Observation", square=True)
        self.goal_canvas = Canvas("Goal image", id="goal")
        self.edit_mode = MazeEditMode()
        self.episode_panel = StatusPanel("Trip", id="episode")
        self.error_canvas = Canvas("Surprise", id="errors")
        self.success_panel = EnvSuccessPanel()
        self._evaluation_key: tuple[str, str, PlanSettings] | None = None  # what `success_panel` refers to

    def compose_body(self) -> ComposeResult:
        yield self.frame_canvas.add_class("world")
        yield Vertical(self.episode_panel, self.goal_canvas, self.error_canvas, self.success_panel, classes="world")
        yield self.model_view_panel
        yield self.edit_mode

    def on_mount(self) -> None:
        self.episode_panel.show({}, f"Loading {format_short_name(self.config.models[0])} and {self.config.env}…")

    def get_command(self) -> list[object]:
        command = self.config.to_command()
        return command if self.heatmap_name == "measure" else [*command, "--heat", self.heatmap_name]

    def open(self, request: OpenRequested) -> None:
        self.reset_view(request.view)
        super().open(request)

    def sync_engine(self) -> None:
        evaluation_key = self.config.models[0], self.config.env, self.config.settings
        if evaluation_key != self._evaluation_key:
            self._evaluation_key = evaluation_key
            self.cancel_job(EVALUATION_GROUP)
            self.success_panel.show_prompt()
            self.remove_class("-evaluating")
        super().sync_engine()

    def show_snapshots(self, snapshots: list[FrameSnapshot]) -> None:
        (snapshot,) = snapshots
        previous = self.snapshots[0] if self.snapshots else None
        if snapshot is previous:
            return
        self.edit_mode.maze = snapshot.maze
        if previous is None or previous.model_view.goal_image is not snapshot.model_view.goal_image:
            self.goal_canvas.show(build_goal_scene(snapshot))
        if previous is None or previous.prediction_errors != snapshot.prediction_errors:
            self.error_canvas.show(build_error_chart(snapshot.prediction_errors))
        super().show_snapshots(snapshots)

    def redraw(self) -> None:
        if not self.snapshots:
            return
        (snapshot,) = self.snapshots
        env_label = f"{snapshot.env_name}, edited" if self.config.toggled_cells else snapshot.env_name
        if self.get_viewed_snapshot():
            note = format_note(snapshot, describe_frame_outcome(snapshot), self._get_hint(snapshot))
            self.model_view_panel.show(snapshot, {"env": env_label}, note)
            return
        scene = build_frame_scene(snapshot)
        self.frame_canvas.show(self.mode.add_overlay(scene) if self.mode else scene)
        self.frame_canvas.show_legend(scene.build_legend(self.lab.capabilities))
        fields: dict[str, str | Text] = {
            "env": env_label,
            "planning": f"{snapshot.settings.measure}, {snapshot.settings.planner}",
            "step": f"{snapshot.steps} of {snapshot.max_steps}, trip {snapshot.episode_index}",
            "surprise": format_prediction_errors(snapshot.prediction_errors, self.episode_panel.size.width - 10),
        }
        outcome = format_outcome(describe_frame_outcome(snapshot), snapshot.success, snapshot.done, snapshot.failure)
        notes = [outcome] if outcome else []
        if snapshot.done or not outcome:
            notes.append(Text(self._get_hint(snapshot), to_css(CYAN)))
        if snapshot.surprised:
            notes.append(Text("This looks or moves unlike what the model learned.", to_css(AMBER)))
        if snapshot.trajectory is None:
            notes.append(Text("This model's latent has no place in the picture, so no plan is drawn.", to_css(MUTED)))
        self.episode_panel.show(fields, *notes)
        self.episode_panel.set_subtitle(describe_model(snapshot))

    def stop_playback(self) -> None:
        super().stop_playback()
        if not self.snapshots:
            self.episode_panel.show({}, "Nothing is loaded. Press m to choose a model, or l for an environment.")

    def interpolate_step(
        self, before: FrameSnapshot, after: FrameSnapshot, frame_count: int
    ) -> Iterator[FrameSnapshot]:
        return repeat(before, frame_count - 1)

    def _get_hint(self, snapshot: FrameSnapshot) -> str:
        if self.is_preparing or snapshot.env_name != self.config.env:
            return "Working…"
        if self.mode:
            return self.mode.HINT
        if snapshot.done:
            return "Space goes again; n is the next trip."
        if self.is_playing:
            return "On its way. Space pauses."
        return "Paused. Space goes on." if snapshot.steps else "Press space to set off."

    def on_canvas_pointer_changed(self, event: Canvas.PointerChanged) -> None:
        maze = self.edit_mode.maze
        if maze and event.canvas is self.frame_canvas and event.phase == "press":
            self._toggle_cell(maze.find_cell(event.point))

    def on_maze_edit_mode_cell_toggled(self, event: MazeEditMode.CellToggled) -> None:
        self._toggle_cell(event.cell)

    def _toggle_cell(self, cell: Cell) -> None:
        self.update_config(toggled_cells=self.config.toggled_cells ^ {cell})

    def action_edit_maze(self) -> None:
        if self.snapshots and self.edit_mode.maze is None:
            raise InputError(f"{self.config.env} has no cells to edit: press l for a maze, such as diverse-maze")
        self.action_set_mode("edit")

    def action_restore_maze(self) -> None:
        self.update_config(toggled_cells=frozenset())

    def action_toggle_heatmap(self) -> None:
        self.heatmap_name = "none" if self.heatmap_name == "measure" else "measure"
        self.sync_engine()

    def action_evaluate(self) -> None:
        self.run_evaluation(
            {"env": self.config.env, "trips": ENV_EPISODE_COUNT},
            lambda results, _: self.success_panel.show_outcomes([result.reached for result in results]),
        )
        self.success_panel.show({}, "Running trips…")
        self.add_class("-evaluating")
