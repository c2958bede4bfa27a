"""The Door lab: edit the built-in room, and watch a model plan in it."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from typing import TYPE_CHECKING, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical

from engine.card import SIMULATOR, format_bundled_name
from engine.errors import InputError
from engine.files import expand_user
from engine.settings import DEFAULT_EVAL_SEED
from engine.strategy import PlanSettings
from engine.world.catalog import find_room
from engine.world.episodes import EpisodeSpec, sample_episode
from engine.world.room import SUCCESS_RADIUS, Point, write_room
from lab_console.draw.chart import Chart
from lab_console.draw.episode import (
    HEATMAP_STYLES,
    build_episode_scenes,
    describe_outcome,
    interpolate_snapshots,
    iter_wavefront_frames,
)
from lab_console.draw.room import build_room_scene
from lab_console.formatting.names import format_short_name
from lab_console.tui.env_picker import choose_env_and_model
from lab_console.tui.episode_session import EpisodeConfig, EpisodeSession
from lab_console.tui.messages import OpenRequested
from lab_console.tui.pickers import choose_model, choose_room, shorten_model_name
from lab_console.tui.room_editor import RoomEditorState
from lab_console.tui.screen import ENGINE_GROUP
from lab_console.tui.screens.playback_base import (
    EVALUATION_GROUP,
    FRAME_INTERVAL,
    PLAY_BINDINGS,
    SPEED_BINDINGS,
    PlaybackScreen,
)
from lab_console.tui.screens.room_base import DOOR_BINDINGS, SECOND_DOOR_BINDINGS, RoomScreen
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.episode_panel import EpisodePanel, Legend, format_note, format_room
from lab_console.tui.widgets.model_view import get_step_limits
from lab_console.tui.widgets.modes import DriveMode, EditMode
from lab_console.tui.widgets.success_panel import EPISODES_PER_DOOR, SuccessPanel

if TYPE_CHECKING:
    from engine.card import CheckpointMetadata
    from engine.experiments.interactive.room_episode import EpisodeSnapshot, InteractiveEpisode
    from engine.results import EpisodeResult

DEFAULT_EPISODE = EpisodeSpec((0.15, 0.2), (0.85, 0.2))
HIT_RADIUS = 0.07  # how near to an object a mouse press must be to drag it
MAX_UNDO_DEPTH = 200


class DoorScreen(PlaybackScreen[EpisodeConfig, "EpisodeSnapshot"], RoomScreen):
    """One model, or two side by side, in a room that can be edited in mid-episode."""

    HELP = """The model is a JEPA: it encodes each picture of the room as a latent (its code), and predicts the latent
    that a push leads to. From those predictions it works out the heatmap and the plan. The bundled models have only
    ever seen the door at 0.5.

    Try: move the door and press space, then move it again while the dot is on its way. Press i for what the model
    sees, v to set the vector model beside it, and T for the guided tour. With the mouse, drag the door, the dot or the
    goal; a right click opens a wall or puts a block down."""
    BINDINGS: ClassVar[list[BindingType]] = [
        *DOOR_BINDINGS,
        *PLAY_BINDINGS,
        Binding("m", "choose_model", "model", tooltip="Choose the model"),
        Binding("c", "choose_cost_function", "measure", tooltip="Choose the measure of progress"),
        Binding("h", "next_heatmap", "heat", tooltip="Next heatmap: measure, true, difference, error, code, none"),
        Binding("e", "set_mode('edit')", "edit", tooltip="Draw and erase walls, and place the start and the goal"),
        Binding("w", "animate_wavefront", "wave", tooltip="Watch the wavefront spread from the goal"),
        Binding(
            "d", "set_mode('drive')", "drive", tooltip="Drive the dot yourself, with the model's prediction as a ghost"
        ),
        Binding("v", "toggle_second_model", "versus", tooltip="Set a second model beside this one, or send it away"),
        Binding("l", "choose_room", "room", tooltip="Load a room: bundled, a maze or a file"),
        Binding(
            "E",
            "choose_env",
            "env",
            tooltip="Go to another world: an outside environment, such as a maze with momentum",
        ),
        Binding("n", "next_episode", "new trip", tooltip="Draw another start and goal"),
        Binding("r", "restart", "restart", tooltip="Go back to the start"),
        Binding("p", "choose_planner", "planner", tooltip="Choose the planner"),
        *SECOND_DOOR_BINDINGS,
        Binding("t", "evaluate", "tally", show=False, tooltip="Count the trips that reach the goal at nine doors"),
        Binding("S", "save_room", "save", show=False, tooltip="Save the room as a file"),
        *SPEED_BINDINGS,
    ]
    DEFAULT_CSS = """
    DoorScreen {
        #first { width: auto; }
        #second, .compact, #progress, #shared-legend { display: none; }
        #episode { height: 10; }
        SuccessPanel { height: 1fr; }
        .compact { height: 3; padding: 0 1; }
        #shared-legend { dock: bottom; height: 1; padding: 0 1; }
        &.-tall #progress { display: block; }
        &.-tall SuccessPanel { height: 6; }
        &.-short.-tour #legend { height: 1fr; }
        &.-short.-tour SuccessPanel, &.-short.-tour.-evaluating #legend { display: none; }
        &.-short.-tour.-evaluating SuccessPanel { display: block; }
        &.versus #first { width: 1fr; }
        &.versus #second, &.versus .compact, &.versus #shared-legend { display: block; }
        &.versus #side { display: none; }
    }
    """

    def __init__(self) -> None:
        room = self.lab.initial_room
        layout = RoomEditorState.from_room(room, self.lab.initial_room_name) if room else RoomEditorState()
        config = EpisodeConfig(
            models=(shorten_model_name(self.lab.model),),
            settings=PlanSettings(),
            layout=layout,
            episode=_fit_episode(DEFAULT_EPISODE, layout, DEFAULT_EVAL_SEED),
        )
        super().__init__(config, EpisodeSession(self.lab.device))
        self.edit_mode = EditMode()
        self.room_canvases = Canvas("Room", square=True), Canvas("Room")
        self.compact_panels = EpisodePanel(), EpisodePanel()
        self.episode_panel = EpisodePanel("Trip", id="episode")
        self.legend = Legend("Key", id="legend")
        self.legend.border_subtitle = "T: guided tour"
        self.shared_legend = Legend(id="shared-legend")
        self.progress_canvas = Canvas("Progress", id="progress")
        self.success_panel = SuccessPanel()
        self._has_preview = False
        self._charted_distances: tuple[float, ...] = ()
        self._drag_target: str | None = None
        self._undo_stack: deque[EpisodeConfig] = deque(maxlen=MAX_UNDO_DEPTH)
        self._evaluation_key: tuple[str, PlanSettings] | None = None  # what `success_panel` refers to

    def compose_body(self) -> ComposeResult:
        for name, canvas, panel in zip(("first", "second"), self.room_canvases, self.compact_panels, strict=True):
            yield Vertical(canvas, panel.add_class("compact"), id=name, classes="world")
        side_panels = self.episode_panel, self.legend, self.progress_canvas, self.success_panel
        yield Vertical(*side_panels, id="side", classes="world")
        yield self.shared_legend.add_class("world")
        yield self.model_view_panel
        yield self.edit_mode
        yield DriveMode(id="drive")

    def on_mount(self) -> None:
        self.episode_panel.show({}, f"Loading {format_short_name(self.config.models[0])}…")
        self.redraw()

    def get_command(self) -> list[object]:
        command = self.config.to_command()
        return command if self.heatmap_name == "measure" else [*command, "--heat", self.heatmap_name]

    def open(self, request: OpenRequested) -> None:
        config = self.config
        layout = RoomEditorState.from_room(request.room) if request.room else config.layout
        self.reset_view(request.view)
        self.update_config(
            models=(request.model, request.second_model) if request.second_model else (request.model,),
            settings=request.settings or PlanSettings(),
            layout=layout,
            episode=request.episode or _fit_episode(config.episode, layout, config.seed),
            seed=config.seed if request.seed is None else request.seed,
            restart_count=config.restart_count + 1,
        )

    def sync_engine(self) -> None:
        is_versus = len(self.config.models) > 1
        self.set_class(is_versus, "versus")
        self.room_canvases[0].set_square(not is_versus)
        evaluation_key = self.config.models[0], self.config.settings
        if evaluation_key != self._evaluation_key:
            self._evaluation_key = evaluation_key
            self.cancel_job(EVALUATION_GROUP)
            self.success_panel.show_prompt()
            self.remove_class("-evaluating")
        super().sync_engine()

    def expects_prompt_result(self) -> bool:
        is_room_edit = self.accepted_config is not None and self.accepted_config.layout != self.config.layout
        methods = [(snapshot.model_view.architecture, snapshot.settings.planner) for snapshot in self.snapshots]
        return is_room_edit and not self.is_preparing and methods == [("keypoint", "greedy")]

    def redraw(self) -> None:
        config = self.config
        room = config.layout.room
        if viewed := self.get_viewed_snapshot():
            note = format_note(viewed, describe_outcome(viewed), self._get_hint(viewed))
            self.model_view_panel.show(viewed, {"room": format_room(viewed, room.name)}, note)
            return
        is_versus = self.has_class("versus")
        legend = self.shared_legend if is_versus else self.legend
        heatmap_description = "" if is_versus else self._describe_heatmap()
        legend.show_symbols(self.lab.capabilities, heatmap_description, isinstance(self.mode, DriveMode))
        scenes = build_episode_scenes(self.snapshots)
        for index, model in enumerate(config.models):
            snapshot = self.snapshots[index] if index < len(self.snapshots) else None
            if snapshot is None or snapshot.episode != config.episode:
                heatmap = scenes[index].heatmap if snapshot else None
                scene = build_room_scene(room, heatmap, agent_position=config.episode.start, goal=config.episode.goal)
            else:
                scene = replace(scenes[index], walls=room.walls)
            canvas = self.room_canvases[index]
            canvas.show(self.mode.add_overlay(scene) if self.mode else scene)
            canvas.set_title(format_short_name(model) if is_versus else "Room")
            canvas.show_legend([Text(format_room(snapshot, room.name))] if snapshot and is_versus else [])
            if snapshot and is_versus:
                self.compact_panels[index].show_summary(snapshot, "" if index else self._get_hint(snapshot))
            elif snapshot:
                self.episode_panel.show_snapshot(snapshot, room.name, self._get_hint(snapshot))

    def _describe_heatmap(self) -> str:
        if self.snapshots and self.snapshots[0].heatmap_name == "code" and self.snapshots[0].heatmap is None:
            return "none, since this latent is no map. Press i to see it"
        return HEATMAP_STYLES[self.heatmap_name].description

    def show_snapshots(self, snapshots: list[EpisodeSnapshot]) -> None:
        self._has_preview = snapshots[0].is_preview
        if not self._has_preview and snapshots[0].distances_to_goal != self._charted_distances:
            self._charted_distances = snapshots[0].distances_to_goal
            self.progress_canvas.show(_build_progress_chart(snapshots[0]))
        if self.lab.env is None and snapshots[0].model != format_bundled_name(SIMULATOR):
            self.lab.model = snapshots[0].model
        super().show_snapshots(snapshots)

    def stop_playback(self) -> None:
        super().stop_playback()
        if not self.snapshots:
            self.episode_panel.show({}, "No model is loaded. Press m to choose one.")
        elif self._has_preview:
            self._has_preview = False
            self.run_worker(self._complete_preview, group=ENGINE_GROUP)  # type: ignore[arg-type]

    async def _complete_preview(self) -> None:
        await asyncio.sleep(FRAME_INTERVAL)  # the preview is painted first
        self.sync_engine()

    def interpolate_step(
        self, before: EpisodeSnapshot, after: EpisodeSnapshot, frame_count: int
    ) -> Iterator[EpisodeSnapshot]:
        return interpolate_snapshots(before, after, frame_count)

    def _get_hint(self, snapshot: EpisodeSnapshot) -> str:
        if self.is_preparing:
            return "Working…"
        if self.mode:
            return self.mode.HINT
        if snapshot.done:
            return "Space goes again; n is a new trip."
        if self.is_playing:
            return "On its way. Move the door, or press space to pause."
        if snapshot.steps:
            return "Paused. Space goes on, and r goes back to the start."
        first_step = "Move the door with ↑↓" if self.config.layout.doors else "Edit with e"
        return f"{first_step}, then press space to set off."

    def action_next_episode(self) -> None:
        config = self.config
        self.update_config(episode=sample_episode(config.layout.room, config.seed, config.episode.index + 1))

    def action_next_heatmap(self) -> None:
        names = list(HEATMAP_STYLES)
        self.heatmap_name = names[(names.index(self.heatmap_name) + 1) % len(names)]
        self.sync_engine()

    def action_animate_wavefront(self) -> None:
        def iter_frames(episodes: list[InteractiveEpisode]) -> Iterator[list[EpisodeSnapshot]]:
            animations = [iter_wavefront_frames(episode.get_snapshot("measure")) for episode in episodes]
            yield from map(list, zip(*animations, strict=True))

        self.is_playing = False
        self.heatmap_name = "measure"
        self.run_episode_job(iter_frames, self.show_snapshots, FRAME_INTERVAL, self.sync_engine)

    def action_toggle_second_model(self) -> None:
        first_model, *other_models = self.config.models
        if other_models:
            self.update_config(models=(first_model,))
        else:
            choose_model(
                self,
                lambda model: self.update_config(models=(first_model, model)),
                format_bundled_name("vector"),
                title=f"Beside {first_model}",
                simulator=True,
            )

    def action_evaluate(self) -> None:
        def show_results(results: list[EpisodeResult], metadata: CheckpointMetadata) -> None:
            if len(results) % EPISODES_PER_DOOR == 0:
                results_by_door = batched(results, EPISODES_PER_DOOR, strict=True)
                counts = [sum(result.reached for result in door_results) for door_results in results_by_door]
                self.success_panel.show_counts(counts, metadata.doors)

        self.run_evaluation({"trips": EPISODES_PER_DOOR}, show_results)
        self.success_panel.show({}, "Running trips…")
        self.add_class("-evaluating")

    def action_choose_room(self) -> None:
        def load_layout(layout: RoomEditorState) -> None:
            episode = _fit_episode(DEFAULT_EPISODE, layout, self.config.seed)
            self.update_config(layout=layout, episode=episode, restart_count=self.config.restart_count + 1)

        choose_room(self, load_layout, self.config.layout, standard_door=0.5)

    def action_choose_env(self) -> None:
        choose_env_and_model(self, self.config.models[0])

    def action_save_room(self) -> None:
        def save_room(name: str) -> None:
            path = expand_user(name)
            write_room(self.config.layout.room, path)
            saved_room = find_room(str(path.absolute()))
            self.update_config(layout=replace(self.config.layout, source=saved_room, source_name=str(path)))
            self.lab.notify(f"Saved {path}")

        self.ask_text("Save the room as", save_room, "room.toml")

    def on_drive_mode_action_chosen(self, event: DriveMode.ActionChosen) -> None:
        self.action_step(event.action)

    def on_edit_mode_block_toggled(self, event: EditMode.BlockToggled) -> None:
        with self.lab.handle_input_errors():
            self._apply_edit(layout=self.config.layout.toggle_block(event.point))

    def on_edit_mode_wall_drawn(self, event: EditMode.WallDrawn) -> None:
        with self.lab.handle_input_errors():
            self._apply_edit(layout=self.config.layout.add_wall(event.corner, event.opposite_corner))

    def on_edit_mode_wall_erased(self, event: EditMode.WallErased) -> None:
        with self.lab.handle_input_errors():
            self._apply_edit(layout=self.config.layout.remove_wall(event.point))

    def on_edit_mode_endpoint_placed(self, event: EditMode.EndpointPlaced) -> None:
        with self.lab.handle_input_errors():
            self._place_endpoint(event.endpoint, event.point)

    def on_edit_mode_undo_requested(self) -> None:
        with self.lab.handle_input_errors():
            if not self._undo_stack:
                raise InputError("there is no edit to undo")
            previous_config = self._undo_stack.pop()
            self.update_config(layout=previous_config.layout, episode=previous_config.episode)

    def on_canvas_pointer_changed(self, event: Canvas.PointerChanged) -> None:
        if event.canvas not in self.room_canvases:
            return
        if event.phase == "press":
            self._drag_target = self._find_drag_target(event.point, event.button)
            self.edit_mode.first_corner = None
        target = self._drag_target
        x, y = (round(value, 2) for value in event.point)
        # An object that is dragged across a wall stays at its last valid position.
        with self.lab.handle_input_errors(silent=event.phase == "drag"):
            if target == "door":
                layout = self.config.layout.select_nearest_door(y) if event.phase == "press" else self.config.layout
                layout = layout.place_door(y)
                if layout != self.config.layout:
                    self.update_config(layout=layout)
            elif target in ("start", "goal") and event.phase != "release":
                self._place_endpoint(target, (x, y))
            elif target == "block" and event.phase == "press":
                self._apply_edit(layout=self.config.layout.toggle_block(event.point))
            elif target in ("wall", "erase"):
                self.edit_mode.set_cursor(event.point)
                if target == "erase" and event.phase == "press":
                    self.edit_mode.action_erase_wall()
                elif target == "wall" and event.phase != "drag":
                    self.edit_mode.action_mark_corner()

    def _find_drag_target(self, point: Point, button: int) -> str | None:
        episode = self.config.episode
        agent_position = self.snapshots[0].trajectory[-1] if self.snapshots else episode.start
        if math.dist(point, episode.goal) < HIT_RADIUS:
            return "goal"
        if min(math.dist(point, episode.start), math.dist(point, agent_position)) < HIT_RADIUS:
            return "start"
        if self.mode is self.edit_mode:
            return "wall" if button == 1 else "erase"
        if button != 1:
            return "block"
        return "door" if self.config.layout.doors and abs(point[0] - 0.5) < HIT_RADIUS else None

    def _place_endpoint(self, endpoint: str, point: Point) -> None:
        position = round(point[0], 5), round(point[1], 5)
        episode = replace(self.config.episode, **{endpoint: position})  # type: ignore[arg-type]
        if math.dist(episode.start, episode.goal) <= SUCCESS_RADIUS:
            raise InputError(f"the start would already be within {SUCCESS_RADIUS} of the goal")
        self._apply_edit(episode=episode)

    def _apply_edit(self, **changes: object) -> None:
        previous_config = self.config
        self.update_config(**changes)
        self._undo_stack.append(previous_config)


def _fit_episode(episode: EpisodeSpec, layout: RoomEditorState, seed: int) -> EpisodeSpec:
    """Return `episode` if it is valid in a room with a center wall, or else the room's first sampled episode."""
    room = layout.room
    is_valid = layout.doors and room.is_free(episode.start) and room.is_free(episode.goal)
    return episode if is_valid else sample_episode(room, seed, 0)


def _build_progress_chart(snapshot: EpisodeSnapshot) -> Chart:
    steps = range(snapshot.steps + 1)
    curves = {
        "true distance to go": (steps, snapshot.distances_to_goal),
        "surprise": (steps[1:], snapshot.prediction_errors),
    }
    max_distance = max(filter(math.isfinite, snapshot.distances_to_goal), default=1)
    y_limits = 0, max((max_distance, *snapshot.prediction_errors))
    return Chart(curves, "step", x_limits=get_step_limits(snapshot.steps), y_limits=y_limits)
