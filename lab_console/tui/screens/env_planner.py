"""The Planner tab in an outside environment."""

from typing import TYPE_CHECKING, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical

from engine.strategy import PlanSettings
from lab_console.draw.colors import MUTED, to_css
from lab_console.draw.frames import build_frame_scene, build_goal_scene, describe_frame_outcome
from lab_console.tui.env_session import EnvEpisodeConfig
from lab_console.tui.screens.env_base import ENV_BINDINGS, EnvScreen
from lab_console.tui.screens.search_base import DEFAULT_TEMPERATURE, ITERATION_BINDINGS, SEARCH_BINDINGS, SearchScreen
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.episode_panel import format_outcome
from lab_console.tui.widgets.key_value_panel import KeyValuePanel

if TYPE_CHECKING:
    from engine.experiments.interactive.frame_episode import FrameSnapshot  # noqa: F401


class EnvPlannerScreen(SearchScreen[EnvEpisodeConfig, "FrameSnapshot"], EnvScreen):
    """The sampled trajectories of each iteration, over the episode's first frame."""

    HELP = """Each round tries noisy copies of the plan, and averages them into the next plan. MPPI weighs a route by
    exp(−cost/λ); CEM weighs the cheapest few equally. The routes are drawn if the model's code has a place in the
    picture. The environment is not stepped, so what the plan would really do is unknown here.

    Try: with a small λ one route carries all the weight, and with a large one the plan hardly moves."""
    BINDINGS: ClassVar[list[BindingType]] = [*SEARCH_BINDINGS, *ENV_BINDINGS, *ITERATION_BINDINGS]
    DEFAULT_CSS = """
    EnvPlannerScreen {
        #search { height: auto; min-height: 10; }
        &.-short #goal { display: none; }
    }
    """
    DEFAULT_SETTINGS = PlanSettings(planner="mppi", temperature=DEFAULT_TEMPERATURE)

    def __init__(self) -> None:
        super().__init__()
        self.frame_canvas = Canvas("Observation", square=True)
        self.search_panel = KeyValuePanel("Search", id="search")
        self.goal_canvas = Canvas("Goal", id="goal")
        self.chart_canvas = Canvas("Share of the routes that")

    def compose_body(self) -> ComposeResult:
        yield self.frame_canvas
        yield Vertical(self.search_panel, self.goal_canvas, self.chart_canvas)

    def on_mount(self) -> None:
        self.redraw()

    def get_command(self) -> list[object]:
        return [*self.config.to_command(), "--search"]

    def redraw(self) -> None:
        fields = self.format_settings()
        if self.frame is None:
            self.search_panel.show(fields, "Loading…" if self.is_playing else "Nothing is loaded. Press m or l.")
            return
        snapshot = self.frame.snapshot
        scene = build_frame_scene(snapshot)
        self.frame_canvas.show(scene)
        self.frame_canvas.show_legend(scene.build_legend(self.lab.capabilities))
        self.goal_canvas.show(build_goal_scene(snapshot))
        fields["measure"] = str(snapshot.settings.measure)
        fields["trip"] = f"{snapshot.episode_index} in {snapshot.env_name}"
        fields |= self.format_metrics(self.frame.metrics[-1])
        outcome = format_outcome(describe_frame_outcome(snapshot), snapshot.success, snapshot.done, snapshot.failure)
        notes = [outcome or self.format_hint()]
        if snapshot.plan is None:
            notes.append(Text("This model's routes cannot be drawn.", to_css(MUTED)))
        self.search_panel.show(fields, *notes)
        self.chart_canvas.show(self.build_chart(self.frame.metrics))
