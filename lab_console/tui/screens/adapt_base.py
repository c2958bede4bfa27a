"""The base class of the Adapt tab's screens: exploration and fine-tuning, with undo and saving."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical

from engine.card import format_model_name, parse_model_name
from engine.errors import InputError
from engine.files import check_path_is_new, expand_user
from lab_console.draw.chart import Chart
from lab_console.draw.colors import AMBER, CYAN, GREEN, MUTED, to_css
from lab_console.draw.gauges import format_sparkline
from lab_console.draw.scene import Scene
from lab_console.formatting.numbers import format_rate
from lab_console.tui.adaptation_session import AdaptationRequest, AdaptationSession, AdaptationSnapshot
from lab_console.tui.messages import OpenRequested
from lab_console.tui.pickers import choose_model, fits_current_domain, open_in_own_domain
from lab_console.tui.room_editor import RoomEditorState
from lab_console.tui.screen import ENGINE_START_DELAY, LabScreen, format_status
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.key_value_panel import KeyValuePanel

STEP_COUNTS = (100, 300, 1000, 3000)
FRAME_INTERVAL = 0.1  # seconds
MAX_CHART_BOTTOM = 0.5  # of the score's axis, which extends further down only if a curve does
SURPRISE_LABEL = "surprise  "
MIN_WIDTH_FOR_LONG_SCORES = 54  # columns of the panel
LEARN_BINDING = Binding("space", "toggle_learning", "learn", tooltip="Wander and learn, or pause")
ADAPTATION_BINDINGS = [
    Binding("r", "toggle_replay", "replay", tooltip="Turn replay of the old room on or off"),
    Binding("b", "compare_replay", "both", tooltip="Run this walk with replay on and off, on one chart"),
    Binding("d", "try_model", "try", tooltip="Plan with the fine-tuned model on the first tab, without saving it"),
    Binding("u", "undo", "undo", tooltip="Forget the last walk"),
    Binding("s", "save_model", "save", tooltip="Save the model as a new checkpoint"),
    Binding("m", "choose_model", "model", tooltip="Choose a model"),
    Binding("w", "toggle_exploration", "wander", tooltip="Seek surprise, or wander plainly"),
    Binding("plus,equals_sign", "change_step_count(1)", "steps", key_display="+-", tooltip="Make the walk longer"),
    Binding("minus", "change_step_count(-1)", "steps", tooltip="Make the walk shorter"),
]


class AdaptationScreen(LabScreen):
    """A subclass draws the target domain, a room or an outside environment, beside the model's scores."""

    TRIAL_NOUN: ClassVar[str]  # the plural of what a score counts
    START_HINT: ClassVar[str]
    DEFAULT_CSS = "AdaptationScreen #progress { height: auto; min-height: 9; }"

    def __init__(self, request: AdaptationRequest) -> None:
        super().__init__()
        self.request = request
        self.session = AdaptationSession(self.lab.device)
        self.snapshot: AdaptationSnapshot | None = None
        self.is_learning = False
        self.target_canvas = Canvas("Room", square=True)
        self.progress_panel = KeyValuePanel("Walk", id="progress")
        self.chart_canvas = Canvas(f"{self.TRIAL_NOUN.title()} predicted right")
        self._charted_scores: object = None
        self._on_saved: Callable[[], object] | None = None
        self._is_busy = True

    def build_scene(self, snapshot: AdaptationSnapshot | None) -> Scene | None:
        """Return the scene of `snapshot`, or if that is None, the one to show while the engine prepares."""
        raise NotImplementedError

    def get_baselines(self, snapshot: AdaptationSnapshot) -> dict[str, float]:
        """Return the scores of trivial predictors in the target domain, by name."""
        return {}

    def compose_body(self) -> ComposeResult:
        yield self.target_canvas
        yield Vertical(self.progress_panel, self.chart_canvas)

    def on_mount(self) -> None:
        self._update_panel()
        self.call_after_refresh(self.set_timer, ENGINE_START_DELAY, self._sync_engine)

    def on_unmount(self) -> None:
        self.session.remove_temporary_models()

    def on_resize(self) -> None:
        self.call_after_refresh(self._update_panel)

    def get_status(self) -> str:
        return format_status(self.request.model, self.session.device)

    def get_command(self) -> list[object]:
        request = self.request
        settings = request.settings
        target = request.target
        command = ["adapt", request.model, *(["--env", target] if isinstance(target, str) else target.to_options())]
        command += ["--steps", settings.steps, "--wander", settings.wander]
        return command if settings.replay else [*command, "--no-replay"]

    def open(self, request: OpenRequested) -> None:
        """A request that names a room also turns replay on."""
        if request.room:
            settings = self.request.settings.copy_with(replay=True)
            self.switch_model(request.model, RoomEditorState.from_room(request.room), settings=settings)
        else:
            self.switch_model(request.model, request.env or self.request.target)

    @property
    def has_unsaved_work(self) -> bool:
        return self.session.unsaved_model is not None

    def ask_about_unsaved_work(
        self, next_action: str, on_saved: Callable[[], object], on_discarded: Callable[[], object]
    ) -> None:
        def handle_choice(choice: str) -> None:
            if choice == "discard":
                on_discarded()
            else:
                self.lab.notify("Saving the fine-tuned model…")
                self._on_saved = on_saved
                self.session.pending_saves.append(None)
                self._sync_engine()

        self.update_request()  # pauses
        path = self.snapshot.default_path if self.snapshot else "a new checkpoint"
        options = {"save": f"as {path}, then {next_action}", "discard": f"lose it, and {next_action}"}
        self.ask_choice("The fine-tuned model is not saved", options, handle_choice)

    def write_recovery_file(self) -> Path | None:
        return self.session.write_recovery_file()

    def update_request(self, **changes: Any) -> None:
        """Pause, and replace fields of the request."""
        self.request = replace(self.request, **changes)
        self.is_learning = False
        self._sync_engine()

    def _update_settings(self, **values: Any) -> None:
        self.update_request(settings=self.request.settings.copy_with(**values))

    def _sync_engine(self, with_counterpart: bool = False) -> None:
        request = self.request
        is_learning = self.is_learning
        self._is_busy = True

        def iter_snapshots() -> Iterator[AdaptationSnapshot]:
            self.session.apply_request(request)
            if with_counterpart:
                self.session.start_counterpart()
            yield self.session.take_snapshot()
            if is_learning:
                for _ in self.session.iter_update_phases():
                    yield self.session.take_snapshot()

        self.run_job(
            iter_snapshots,
            self._show_snapshot,
            frame_interval=FRAME_INTERVAL,
            on_done=self._finish_job,
            uses_device=True,
        )
        self._update_panel()

    def _show_snapshot(self, snapshot: AdaptationSnapshot) -> None:
        written_path = snapshot.last_written_path
        is_newly_saved = written_path != (self.snapshot.last_written_path if self.snapshot else None)
        self.snapshot = snapshot
        self.target_canvas.show(self.build_scene(snapshot))
        if (snapshot.scores, snapshot.counterpart_scores) != self._charted_scores:
            self._charted_scores = snapshot.scores, snapshot.counterpart_scores
            self.chart_canvas.show(self._build_score_chart(snapshot))
        self._update_panel()
        if is_newly_saved and (self._on_saved or written_path != snapshot.saved_path):  # the user did not name it
            self.lab.notify(f"Saved {written_path}")
            self.lab.exit_messages.append(f"the fine-tuned model is saved in {written_path}")
        if is_newly_saved and (on_saved := self._on_saved):
            self._on_saved = None
            on_saved()

    def _finish_job(self) -> None:
        self.is_learning = False
        self._is_busy = False
        self._on_saved = None  # if it is still set, the save has failed
        if self.snapshot and self.snapshot.request != self.request:  # the engine rejected the request
            self.request = self.snapshot.request
            self._sync_engine()
        self._update_panel()

    def _update_panel(self) -> None:
        self.update_tab_bar()
        snapshot = self.snapshot
        target = self.request.target
        self.target_canvas.set_title(target if isinstance(target, str) else target.room.name)
        settings = self.request.settings
        fields: dict[str, str | Text] = {
            "walk": f"{settings.wander}, replay {'on' if settings.replay else 'off'}",
        }
        if snapshot is None or snapshot.request != self.request:
            self._charted_scores = None
            self.target_canvas.show(self.build_scene(None))
            self.progress_panel.show(fields, "Loading…" if self._is_busy else "Nothing is loaded. Press m or l.")
            return
        progress = snapshot.progress
        suffix = f", walk {snapshot.previous_adaptation_count + 1}" if snapshot.previous_adaptation_count else ""
        width = self.progress_panel.size.width
        noun = f"{self.TRIAL_NOUN} predicted right" if width >= MIN_WIDTH_FOR_LONG_SCORES else self.TRIAL_NOUN
        old_rate = progress.score.old.rate
        fields |= {
            "step": f"{progress.step:,} of {settings.steps:,}{suffix}",
            "new": format_rate(progress.score.new.rate, noun),
            "old": format_rate(old_rate, noun) if old_rate.n else "not available",
        }
        sparkline = format_sparkline(progress.surprises[-max(width - len(SURPRISE_LABEL), 1) :], 1)
        surprises = Text.assemble((SURPRISE_LABEL, to_css(MUTED)), (sparkline, to_css(AMBER)))
        self.progress_panel.show(fields, surprises, self._get_hint(snapshot))

    def _get_hint(self, snapshot: AdaptationSnapshot) -> Text:
        if self.is_learning:
            is_comparing = bool(snapshot.counterpart_scores)
            activity = "Wandering, with replay and without" if is_comparing else "Wandering and learning"
            return Text(f"{activity}. Space pauses.", to_css(CYAN))
        if snapshot.saved_path:
            return Text(f"Saved as {snapshot.saved_path.name}. d tries it.", to_css(GREEN))
        if snapshot.progress.step:
            return Text("d tries the model, s saves it, u undoes the walk, and space goes on.", to_css(CYAN))
        return Text(self.START_HINT, to_css(CYAN))

    def _build_score_chart(self, snapshot: AdaptationSnapshot) -> Chart:
        settings = snapshot.request.settings
        if snapshot.counterpart_scores:
            scores_by_replay = {settings.replay: snapshot.scores, not settings.replay: snapshot.counterpart_scores}
            walks = {
                ("new, replay", "old, replay"): scores_by_replay[True],
                ("new, no replay", "old, no replay"): scores_by_replay[False],
            }
        else:
            walks = {("new", f"old: {snapshot.source_name}"): snapshot.scores}
        curves = {}
        for (new_label, old_label), scores in walks.items():
            steps = [score.step for score in scores]
            curves[new_label] = steps, [score.new.fraction for score in scores]
            if scores[0].old.rate.n:
                curves[old_label] = steps, [score.old.fraction for score in scores]
        baselines = self.get_baselines(snapshot)
        lowest = min(
            MAX_CHART_BOTTOM, *baselines.values(), *(value for _, values in curves.values() for value in values)
        )
        y_limits = math.floor(10 * lowest) / 10, 1
        return Chart(curves, "real steps", x_limits=(0, settings.steps), y_limits=y_limits, baselines=baselines)

    def switch_model(self, model: str, target: RoomEditorState | str, **changes: Any) -> None:
        """Open `model` in `target` with the request's `changes`, after asking about another model's unsaved work."""
        switch = partial(self.update_request, model=model, target=target, **changes)
        if model != self.request.model and self.has_unsaved_work:
            self.ask_about_unsaved_work(
                f"open {model}",
                on_saved=switch,
                on_discarded=lambda: switch(discard_count=self.request.discard_count + 1),
            )
        else:
            switch()

    def _require_trained_snapshot(self, action: str) -> AdaptationSnapshot:
        if not (self.snapshot and (self.snapshot.progress.step or self.snapshot.previous_adaptation_count)):
            raise InputError(f"there is nothing to {action}: press space to fine-tune the model")
        return self.snapshot

    def action_toggle_learning(self) -> None:
        snapshot = self.snapshot
        settings = self.request.settings
        is_finished = snapshot and snapshot.request == self.request and _is_finished(snapshot)
        if is_finished and not self.is_learning:
            self.request = replace(self.request, settings=settings.copy_with(seed=settings.seed + 1))
        self.is_learning = not self.is_learning
        self._sync_engine()

    def action_compare_replay(self) -> None:
        self.is_learning = True
        self._sync_engine(with_counterpart=True)

    def action_toggle_replay(self) -> None:
        self._update_settings(replay=not self.request.settings.replay)

    def action_toggle_exploration(self) -> None:
        self._update_settings(wander="plain" if self.request.settings.wander == "curious" else "curious")

    def action_change_step_count(self, direction: int) -> None:
        index = STEP_COUNTS.index(self.request.settings.steps) + direction
        self._update_settings(steps=STEP_COUNTS[min(max(index, 0), len(STEP_COUNTS) - 1)])

    def action_undo(self) -> None:
        self._require_trained_snapshot("undo")
        self.update_request(undo_count=self.request.undo_count + 1)

    def action_choose_model(self) -> None:
        def use_model(model: str) -> None:
            if fits_current_domain(self, model, self.request.model):
                self.switch_model(model, self.request.target)
            else:
                open_in_own_domain(self, "adapt", model)

        choose_model(self, use_model, self.request.model)

    def action_save_model(self) -> None:
        def save_model(name: str) -> None:
            path = expand_user(name)
            check_path_is_new(path)
            self.session.pending_saves.append(path)
            self._sync_engine()

        snapshot = self._require_trained_snapshot("save")
        self.update_request()  # pauses
        self.ask_text("Save the model as", save_model, str(snapshot.default_path))

    def action_try_model(self) -> None:
        self._require_trained_snapshot("try")
        request = self.request

        def export_model() -> Iterator[Path]:
            self.session.apply_request(request)
            yield self.session.export_model()

        def open_model(path: Path) -> None:
            self.lab.clear_notifications()
            model = format_model_name(path, parse_model_name(request.model)[1])
            if isinstance(request.target, str):
                self.post_message(OpenRequested("door", model, env=request.target))
            else:
                self.post_message(OpenRequested("door", model, room=request.target.room))

        self.is_learning = False
        self.lab.notify("Checking the fine-tuned model…")
        self.run_job(export_model, open_model, on_done=self._sync_engine, uses_device=True)


def _is_finished(snapshot: AdaptationSnapshot) -> bool:
    """Whether the walk, and its counterpart if it has one, have taken all of their steps."""
    last_scores = snapshot.scores[-1], *snapshot.counterpart_scores[-1:]
    return all(score.step == snapshot.request.settings.steps for score in last_scores)
