"""The Planner tab in the built-in room."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical

from engine.card import SIMULATOR, format_bundled_name
from engine.strategy import PlanSettings
from engine.world.episodes import EpisodeSpec
from lab_console.draw.colors import AMBER, GREEN, RED, to_css
from lab_console.draw.episode import build_episode_scene, describe_cost_function, describe_outcome, describe_plan
from lab_console.draw.room import build_room_scene
from lab_console.tui.episode_session import EpisodeConfig, EpisodeSession
from lab_console.tui.messages import OpenRequested
from lab_console.tui.room_editor import RoomEditorState
from lab_console.tui.screens.room_base import DOOR_BINDINGS, SECOND_DOOR_BINDINGS, RoomScreen
from lab_console.tui.screens.search_base import DEFAULT_TEMPERATURE, ITERATION_BINDINGS, SEARCH_BINDINGS, SearchScreen
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.episode_panel import Legend, format_outcome
from lab_console.tui.widgets.key_value_panel import KeyValuePanel

if TYPE_CHECKING:
    from engine.experiments.interactive.room_episode import EpisodeSnapshot  # noqa: F401


class PlannerScreen(SearchScreen[EpisodeConfig, "EpisodeSnapshot"], RoomScreen):
    """The sampled trajectories of each iteration, and what the mean plan does in the simulator."""

    HELP = """Each round tries noisy copies of the plan, and averages them into the next plan. MPPI weighs a route by
    exp(−cost/λ); CEM weighs the cheapest few equally. Stronger lines weigh more. The dot stays put, and the real
    trail shows where the plan would take it.

    Try: with a small λ one route carries all the weight, and with a large one the plan hardly moves. Open a second
    door with o and set λ to 1: the two ways cancel until chance breaks the tie, so add rounds with +. Choose the
    straight measure, and the plan sticks at the wall. A horizon of 10 pushes is too short to reach the goal."""
    BINDINGS: ClassVar[list[BindingType]] = [
        *SEARCH_BINDINGS,
        Binding("c", "choose_cost_function", "measure", tooltip="Choose the measure of progress"),
        Binding("m", "choose_model", "model", tooltip="Choose a model, or the true dot"),
        *DOOR_BINDINGS,
        *SECOND_DOOR_BINDINGS,
        Binding("n", "next_seed", "new draw", tooltip="Search again with other random numbers"),
        *ITERATION_BINDINGS,
    ]
    DEFAULT_CSS = """
    PlannerScreen {
        #search { height: auto; min-height: 10; }
        Legend { padding: 0 2; }
    }
    """

    def __init__(self) -> None:
        super().__init__(_make_default_config(format_bundled_name(SIMULATOR)), EpisodeSession(self.lab.device))
        self.room_canvas = Canvas("Room", square=True)
        self.search_panel = KeyValuePanel("Search", id="search")
        self.chart_canvas = Canvas("Share of the routes that")
        self.legend = Legend()

    def compose_body(self) -> ComposeResult:
        yield self.room_canvas
        yield Vertical(self.search_panel, self.chart_canvas, self.legend)

    def on_mount(self) -> None:
        self.redraw()

    def get_command(self) -> list[object]:
        return [*self.config.to_command(), "--search"]

    def open(self, request: OpenRequested) -> None:
        config = replace(_make_default_config(request.model), restart_count=self.config.restart_count + 1)
        self.update_config(**vars(config))

    def redraw(self) -> None:
        self.legend.show_symbols(self.lab.capabilities)
        config = self.config
        room = config.layout.room
        fields = self.format_settings()
        if self.frame is None:
            self.room_canvas.show(build_room_scene(room, agent_position=config.episode.start, goal=config.episode.goal))
            self.search_panel.show(fields, "Loading…")
            return
        snapshot = self.frame.snapshot
        metrics = self.frame.metrics[-1]
        scene = build_episode_scene(snapshot, trajectory=self.frame.actual_trajectory)
        self.room_canvas.show(replace(scene, walls=room.walls))
        plan_color = GREEN if metrics.plan_reaches else AMBER if metrics.plan_crosses else RED
        fields["measure"] = describe_cost_function(snapshot)
        fields |= self.format_metrics(metrics)
        verdict = Text(f"Plan {describe_plan(metrics)}.", f"bold {to_css(plan_color)}")
        outcome = format_outcome(describe_outcome(snapshot), snapshot.success, snapshot.done, snapshot.failure)
        self.search_panel.show(fields, verdict, outcome or self.format_hint())
        self.chart_canvas.show(self.build_chart(self.frame.metrics))

    def action_next_seed(self) -> None:
        self.update_config(seed=self.config.seed + 1)


def _make_default_config(model: str) -> EpisodeConfig:
    """Return the room and the search of `lab explain mppi`."""
    return EpisodeConfig(
        models=(model,),
        settings=PlanSettings(measure="walking", planner="mppi", temperature=DEFAULT_TEMPERATURE),
        layout=RoomEditorState((0.8125,)),
        episode=EpisodeSpec((0.15, 0.5), (0.85, 0.5)),
    )
