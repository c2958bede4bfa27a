"""The analysis of one failed episode in a room: one of its plans, as predicted and as it would really have gone."""

from typing import TYPE_CHECKING

from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.containers import Horizontal

from lab_console.draw.failure_analysis import build_plan_scene, describe_failure
from lab_console.draw.gauges import format_sparkline
from lab_console.tui.base_app import BaseApp
from lab_console.tui.saved_episodes import SavedEpisode
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.key_value_panel import KeyValuePanel

if TYPE_CHECKING:
    from engine.experiments.diagnose.failure_analysis import FailureAnalysis

SPARKLINE_LENGTH = 20
PENDING_TEXT = "Making it again…"


class FailureView(Horizontal):
    """The room beside the figures of the selected plan."""

    DEFAULT_CSS = "FailureView KeyValuePanel { width: 1fr; height: 1fr; }"
    lab = getters.app(BaseApp)

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.canvas = Canvas("Imagined against real", square=True)
        self.panel = KeyValuePanel("Missed trip")
        self.episode: SavedEpisode | None = None
        self.analysis: FailureAnalysis | None = None
        self.plan_index = 0

    def compose(self) -> ComposeResult:
        yield self.canvas
        yield self.panel

    def show_episode(self, episode: SavedEpisode, title: str) -> None:
        """Show `episode`, whose analysis is still to come."""
        self.episode = episode
        self.analysis = None
        self.panel.border_title = title
        self.redraw()

    def show_analysis(self, analysis: FailureAnalysis) -> None:
        """Show the plan of `analysis` that best explains the failure."""
        self.analysis = analysis
        self.plan_index = analysis.representative_index
        self.redraw()

    def select_plan(self, offset: int) -> None:
        """Show the plan that is `offset` after the present one."""
        if self.analysis:
            self.plan_index = min(max(self.plan_index + offset, 0), len(self.analysis.plans) - 1)
            self.redraw()

    def redraw(self) -> None:
        """Update the room and the panel."""
        episode = self.episode
        analysis = self.analysis
        if episode is None:
            return
        fields = {
            "model": episode.model_title,
            "trip": f"{episode.episode_index}, {episode.location_name}",
            "measure": str(episode.evaluation.measure).rpartition(":")[2],
        }
        if analysis is None:
            self.canvas.show(None)
            self.panel.show(fields, "", PENDING_TEXT)
            return
        plan = analysis.plans[self.plan_index]
        recent_plans = analysis.plans[: self.plan_index + 1][-SPARKLINE_LENGTH:]
        distances = format_sparkline(recent_plan.distance_to_goal for recent_plan in recent_plans)
        deviations = format_sparkline((recent_plan.max_deviation for recent_plan in recent_plans), 0.5)
        fields |= {
            "plan": f"{self.plan_index + 1} of {len(analysis.plans)}, at step {plan.step}",
            "to go": f"{plan.distance_to_goal:.2f} {distances}",
            "strays": f"{plan.max_deviation:.2f} {deviations}",
        }
        summary = describe_failure(analysis) if analysis.done else PENDING_TEXT
        if analysis.done and analysis.cause is None:
            summary += " It missed in the stored result, whose last bits of arithmetic differed."
        scene = build_plan_scene(analysis, plan)
        self.canvas.show(scene)
        self.panel.show(fields, "", Text(summary, "bold"), "", scene.build_legend(self.lab.capabilities))
