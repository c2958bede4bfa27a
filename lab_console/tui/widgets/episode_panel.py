"""The panels beside an episode's scene: its status and its legend."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from engine.card import SIMULATOR
from engine.world.room import standard_room
from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.colors import AMBER, CYAN, GREEN, MUTED, RED, to_css
from lab_console.draw.episode import describe_cost_function, describe_outcome, describe_room
from lab_console.draw.gauges import format_sparkline
from lab_console.draw.model_view import describe_latent
from lab_console.draw.room import build_room_scene
from lab_console.tui.widgets.key_value_panel import KeyValuePanel
from lab_console.tui.widgets.model_view import MIN_ERROR_SCALE

if TYPE_CHECKING:
    from engine.experiments.interactive.episode import BaseSnapshot
    from engine.experiments.interactive.room_episode import EpisodeSnapshot


class StatusPanel(KeyValuePanel):
    """A panel whose subtitle can be set on every frame."""

    _subtitle = ""

    def set_subtitle(self, subtitle: str) -> None:
        """Set the text in the bottom border, which is repainted only if it has changed."""
        if subtitle != self._subtitle:
            self._subtitle = self.border_subtitle = subtitle


class EpisodePanel(StatusPanel):
    """The status of an episode in the built-in room."""

    _correlation_text = ""

    def show_snapshot(self, snapshot: EpisodeSnapshot, room_name: str, hint: str) -> None:
        """Show `snapshot`. `room_name` is that of the room on screen, which may be newer than the snapshot's."""
        distance = snapshot.distances_to_goal[-1]
        remaining = f"{distance:.2f} to go" if math.isfinite(distance) else "no way"
        correlation = snapshot.rank_correlation
        if not snapshot.is_preview:  # until then the previous text stays, so that it does not flicker
            self._correlation_text = "flat" if correlation is None else f"rank correlation {correlation:.3f}"
        fields: dict[str, str | Text] = {
            "room": format_room(snapshot, room_name),
            "measure": describe_cost_function(snapshot),
            "vs truth": self._correlation_text,
            "planner": str(snapshot.settings.planner),
            "step": f"{snapshot.steps} of {snapshot.max_steps}, {remaining}",
        }
        if snapshot.open_loop_prediction is None:
            fields["surprise"] = format_prediction_errors(snapshot.prediction_errors, self.size.width - 10)
        else:
            fields["ghost"] = Text(_describe_drift(snapshot), to_css(CYAN))
        outcome = format_outcome(describe_outcome(snapshot), snapshot.success, snapshot.done, snapshot.failure)
        notes = [outcome] if outcome else []
        if snapshot.success or not outcome:
            notes.append(Text(hint, to_css(CYAN)))
        self.show(fields, *notes)
        self.set_subtitle(describe_model(snapshot))

    def show_summary(self, snapshot: EpisodeSnapshot, hint: str) -> None:
        """Show `snapshot` in three lines, for two models side by side."""
        status = f"{describe_cost_function(snapshot)}, step {snapshot.steps}"
        if snapshot.open_loop_prediction is not None:
            status = f"step {snapshot.steps}, ghost {_describe_drift(snapshot)}"
        self.show({}, status, format_note(snapshot, describe_outcome(snapshot), hint))


def _describe_drift(snapshot: EpisodeSnapshot) -> str:
    assert snapshot.open_loop_prediction is not None
    return f"{math.dist(snapshot.open_loop_prediction[-1], snapshot.trajectory[-1]):.3f} from the dot"


def format_room(snapshot: EpisodeSnapshot, room_name: str) -> str:
    """Return `room_name`, with its distribution shift once `snapshot` is of that room."""
    return describe_room(snapshot) if room_name == snapshot.room.name else room_name


def format_note(snapshot: BaseSnapshot, outcome: str, hint: str) -> Text:
    """Return the colored `outcome` or validation failure, or else `hint`."""
    return format_outcome(outcome, snapshot.success, snapshot.done, snapshot.failure) or Text(hint, to_css(CYAN))


def describe_model(snapshot: BaseSnapshot) -> str:
    """Return the subtitle that says what the model's latent is."""
    view = snapshot.model_view
    return "" if view.architecture == SIMULATOR else f"JEPA latent: {describe_latent(view.actual)}"


class Legend(KeyValuePanel):
    """The symbols of a room's scene."""

    _arguments: tuple[object, ...] = ()

    def show_symbols(
        self, capabilities: TerminalCapabilities, heatmap_description: str = "", has_prediction: bool = False
    ) -> None:
        """List all symbols, including those that are not on screen, so that the legend's layout is stable."""
        if (capabilities, heatmap_description, has_prediction) == self._arguments:
            return
        self._arguments = capabilities, heatmap_description, has_prediction
        point = (0.5, 0.5)
        scene = build_room_scene(
            standard_room(),
            agent_position=point,
            goal=point,
            predicted_position=point if has_prediction else None,
            candidates=[],
            plan=[],
            trajectory=[],
        )
        notes = [Text(f"Heat: {heatmap_description}", to_css(MUTED))] if heatmap_description else []
        self.show({}, scene.build_legend(capabilities), *notes)


def format_prediction_errors(prediction_errors: Sequence[float], width: int) -> Text:
    """Return a sparkline of the latest errors that fit in `width` cells."""
    recent_errors = prediction_errors[-max(width, 1) :]
    return Text(format_sparkline(recent_errors, max((MIN_ERROR_SCALE, *recent_errors))), to_css(AMBER))


def format_outcome(outcome: str, success: bool, done: bool, validation_failure: str | None) -> Text:
    """Return the colored `outcome`; or, until the episode is done, the model's validation failure if it has one."""
    if validation_failure and not done:
        return Text(f"This model failed its check: {validation_failure}", to_css(RED))
    return Text(outcome, f"bold {to_css(GREEN if success else RED)}")
