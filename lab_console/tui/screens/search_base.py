"""The base class of the Planner tab's screens: one search, iteration by iteration."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rich.text import Text
from textual.binding import Binding

from engine.errors import InputError
from engine.strategy import PLANNERS
from lab_console.draw.chart import Chart
from lab_console.draw.colors import AMBER, CYAN, FAINT, FOREGROUND, to_css
from lab_console.draw.episode import PLANNER_DESCRIPTIONS
from lab_console.tui.episode_session import PlanningConfig
from lab_console.tui.screens.episode_base import EpisodeScreen

if TYPE_CHECKING:
    from engine.experiments.interactive.episode import IterationMetrics
    from engine.world.geometry import Array

TEMPERATURES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)  # MPPI's λ
DEFAULT_TEMPERATURE = PLANNERS["mppi"]["temperature"]
FRAME_INTERVAL = 0.12  # seconds
MAX_ITERATIONS = 200
MIN_ELITE_COUNT = 2  # a standard deviation needs two
SAMPLE_COUNTS = (8, 32, 128, 512, 2048, 8192)
HORIZONS = (5, 10, 20, 30, 40, 50, 80)
SEARCH_BINDINGS = [
    Binding("space", "toggle_playback", "run", tooltip="Run the rounds, or pause them"),
    Binding("left", "change_temperature(-1)", "λ", key_display="←→", tooltip="Lower λ: fewer routes carry the weight"),
    Binding("right", "change_temperature(1)", "λ", tooltip="Raise λ: more routes carry the weight"),
    Binding("s", "choose_samples", "samples", tooltip="Choose the number of routes in each round"),
    Binding("h", "choose_horizon", "horizon", tooltip="Choose the number of pushes in each route"),
    Binding("p", "choose_planner", "planner", tooltip="Choose MPPI or CEM"),
]
ITERATION_BINDINGS = [
    Binding("full_stop", "step", "round", tooltip="Run one round"),
    Binding("r", "restart", "restart", tooltip="Go back to the first round"),
    Binding("plus,equals_sign", "add_iterations(5)", "rounds", key_display="+-", tooltip="Five more rounds"),
    Binding("minus", "add_iterations(-5)", "rounds", tooltip="Five rounds fewer"),
]


@dataclass(frozen=True, eq=False)
class SearchFrame[Snapshot]:
    """The state of the search after one iteration."""

    snapshot: Snapshot
    metrics: tuple[IterationMetrics, ...]  # of all iterations so far
    actual_trajectory: Array | None  # of the mean plan, where the true dynamics are known


class SearchScreen[Config: PlanningConfig, Snapshot](EpisodeScreen[Config]):
    """The agent stays at its start. `frame` holds the engine's latest result."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_playing = True
        self.frame: SearchFrame[Snapshot] | None = None
        self._target_iteration: int | None = None  # at which to stop; None to run them all
        # Only the engine thread accesses these two.
        self._cached_episode: object = None
        self._cached_frames: list[SearchFrame[Snapshot]] = []

    @property
    def iteration(self) -> int:
        """The number of the iteration on screen, from 1; or 0 before the first."""
        return len(self.frame.metrics) if self.frame else 0

    @property
    def iteration_count(self) -> int:
        """The number of iterations of the whole search."""
        return self.config.settings.get_planner_settings().rounds

    def update_config(self, **changes: Any) -> None:
        """Any change restarts the search."""
        self.is_playing = True
        self._target_iteration = None
        super().update_config(**changes)

    def sync_engine(self) -> None:
        target = self._target_iteration

        def iter_frames(episodes: list[Any]) -> Iterator[SearchFrame[Snapshot]]:
            (episode,) = episodes
            if episode is not self._cached_episode:
                self._cached_episode = episode
                self._cached_frames = []
            frames = self._cached_frames
            iterations = episode.run_planner()
            while (target is None or len(frames) < target) and (iteration := next(iterations, None)):
                metrics, actual_trajectory = episode.evaluate_iteration(iteration)
                earlier_metrics = frames[-1].metrics if frames else ()
                frames.append(SearchFrame(episode.get_snapshot(), (*earlier_metrics, metrics), actual_trajectory))
                if target is None:
                    yield frames[-1]
            yield frames[:target][-1]

        self.run_episode_job(iter_frames, self._show_frame, FRAME_INTERVAL, self._stop_playback)
        self.redraw()

    def format_settings(self) -> dict[str, str | Text]:
        """Return the panel's fields for the planner's settings."""
        settings = self.config.settings.get_planner_settings()
        progress = f", round {self.iteration} of {settings.rounds}" if self.frame else ""
        return {
            "planner": f"{settings.name}{progress}",
            "lambda": self._format_temperature(),
            "samples": f"{settings.samples:,} routes of {settings.horizon} pushes",
        }

    def _format_temperature(self) -> str | Text:
        """Return a slider for MPPI's λ, or CEM's elite count."""
        temperature = self.config.settings.temperature
        if temperature is None:
            return f"none: {self.config.settings.get_planner_settings().elites} best routes count"
        index = TEMPERATURES.index(temperature)
        return Text.assemble(
            ("──" * index, to_css(FAINT)),
            ("●", to_css(AMBER)),
            ("──" * (len(TEMPERATURES) - 1 - index), to_css(FAINT)),
            (f" {temperature:g}", to_css(FOREGROUND)),
        )

    def format_metrics(self, metrics: IterationMetrics) -> dict[str, str]:
        """Return the panel's fields for one iteration. The crossing rate is shown only where it is defined."""
        fields = {}
        if metrics.crossing is not None:
            fields["routes"] = f"{metrics.crossing:.1%} end in the goal room"
        fields["weight"] = f"on {metrics.carrying:.1f} of {metrics.routes:,} routes"
        return fields

    def format_hint(self) -> Text:
        """Return the line that suggests the next keys."""
        idle_hint = "Space runs the rounds; . runs one."
        return Text("Searching. Space pauses." if self.is_playing else idle_hint, to_css(CYAN))

    def build_chart(self, history: tuple[IterationMetrics, ...]) -> Chart:
        """Chart the crossing rate and the normalized effective sample size by iteration."""
        iterations = [metrics.round for metrics in history]
        curves = {}
        if crossing_rates := [metrics.crossing for metrics in history if metrics.crossing is not None]:
            curves["cross"] = iterations, crossing_rates
        curves["carry the weight"] = iterations, [metrics.carrying / metrics.routes for metrics in history]
        return Chart(curves, "round", x_limits=(1, max(self.iteration_count, 2)), y_limits=(0, 1))

    def _show_frame(self, frame: SearchFrame[Snapshot]) -> None:
        self.frame = frame
        self.redraw()

    def _stop_playback(self) -> None:
        self.is_playing = False
        self.redraw()

    def _run_to(self, iteration: int | None) -> None:
        self.is_playing = iteration is None
        self._target_iteration = iteration
        self.sync_engine()

    def action_toggle_playback(self) -> None:
        if self.is_playing:
            self._run_to(max(self.iteration, 1))
        elif self.iteration >= self.iteration_count:
            self.update_config(restart_count=self.config.restart_count + 1)
        else:
            self._run_to(None)

    def action_step(self) -> None:
        iteration = self._target_iteration or self.iteration
        if iteration >= self.iteration_count:
            self.action_restart()
        else:
            self._run_to(iteration + 1)

    def action_restart(self) -> None:
        self.config = replace(self.config, restart_count=self.config.restart_count + 1)
        self._run_to(1)

    def action_change_temperature(self, direction: int) -> None:
        temperature = self.config.settings.temperature
        if temperature is None:
            raise InputError("CEM has no λ: press p to choose MPPI")
        index = min(max(TEMPERATURES.index(temperature) + direction, 0), len(TEMPERATURES) - 1)
        self.update_settings(temperature=TEMPERATURES[index])

    def action_add_iterations(self, count: int) -> None:
        self.update_settings(rounds=min(max(self.iteration_count + count, 1), MAX_ITERATIONS))

    def action_choose_samples(self) -> None:
        planner = self.config.settings.get_planner_settings().name
        self._ask_count(
            "samples",
            SAMPLE_COUNTS,
            "routes in each round",
            lambda count: self.update_settings(samples=count, elites=_scale_elite_count(planner, count)),
        )

    def action_choose_horizon(self) -> None:
        self._ask_count("horizon", HORIZONS, "pushes in each route", lambda count: self.update_settings(horizon=count))

    def _ask_count(self, setting: str, counts: Sequence[int], unit: str, on_chosen: Callable[[int], object]) -> None:
        settings = self.config.settings.get_planner_settings()
        default = PLANNERS[settings.name][setting]
        options = {str(count): f"{unit} (the default)" if count == default else unit for count in counts}
        self.ask_choice(setting.title(), options, lambda text: on_chosen(int(text)), str(getattr(settings, setting)))

    def action_choose_planner(self) -> None:
        def use_planner(name: str) -> None:
            self.update_settings(
                planner=name,
                rounds=None,
                temperature=DEFAULT_TEMPERATURE if name == "mppi" else None,
                elites=_scale_elite_count(name, self.config.settings.samples),
            )

        options = {name: description for name, description in PLANNER_DESCRIPTIONS.items() if name != "greedy"}
        self.ask_choice("Planner", options, use_planner, self.config.settings.planner)


def _scale_elite_count(planner: str, sample_count: int | None) -> int | None:
    """Return the count that keeps CEM's default fraction of elites, or None for the planner's default."""
    defaults = PLANNERS[planner]
    if sample_count is None or "elites" not in defaults:
        return None
    return max(round(sample_count * defaults["elites"] / defaults["samples"]), MIN_ELITE_COUNT)
