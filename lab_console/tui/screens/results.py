"""The Results tab: the list of studies, one study's figures, and the analysis of one failed episode."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import wrap
from typing import TYPE_CHECKING, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import ContentSwitcher, OptionList
from textual.widgets.option_list import Option

from engine.errors import InputError
from engine.files import expand_user
from engine.statistics import Rate
from lab_console.draw.chart import Chart
from lab_console.draw.colors import AMBER, CYAN, FAINT, GREEN, MUTED, RED, to_css
from lab_console.draw.gauges import format_bar
from lab_console.formatting.numbers import format_rate
from lab_console.tui.pickers import OTHER, confirm_stored_code
from lab_console.tui.saved_episodes import (
    SavedEpisode,
    check_result_is_repeatable,
    list_code_names,
    list_result_failures,
    list_study_failures,
)
from lab_console.tui.screen import LabScreen
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.failure_view import FailureView
from lab_console.tui.widgets.key_value_panel import KeyValuePanel

if TYPE_CHECKING:
    from engine.experiments.diagnose.failure_analysis import FailureAnalysis
    from engine.studies.report import StudyReport, StudyRow

ACTIONS_BY_VIEW = {  # in the order in which the views open
    "studies": {"open_selection", "choose_result_file", "toggle_size", "scroll_criteria"},
    "figures": {"open_selection", "go_back", "scroll_criteria"},
    "episode": {"go_back", "step_plan", "step_episode", "open_in_door_lab"},
}
CRITERION_COLORS = {"✓": to_css(GREEN), "✗": to_css(RED), " ": to_css(MUTED)}  # by a line's first character
MIN_BAR_WIDTH, MAX_BAR_WIDTH = 8, 30
LIST_MARGIN_WIDTH = 5  # border, padding and scrollbar
MIN_COLUMN_WIDTH = 20  # of a column whose text wraps
MIN_QUESTION_WIDTH = 60  # beside the name and the verdict; with less, a question goes below them
MAX_LISTED_EPISODES = 500
RESULT_PATTERNS = "*.json", "runs/*.json"


class ResultsScreen(LabScreen):
    """A study's models and settings come from its definition. Code that a result file names runs only if confirmed."""

    HELP = (
        "Each study sets our figures beside the published ones. Open one, then a row with missed trips. The trip is "
        "made again, and you can step through its plans: as the model imagined them, and where they would really "
        "have led. Try oracle: the vector model's misses are of prediction, and the plain model's of measure. "
        "A trip in an outside environment opens in the Env lab. Press o for a file that lab eval --out has saved."
    )
    DEFAULT_CSS = """
    ResultsScreen ContentSwitcher { width: 1fr; height: 1fr; }
    ResultsScreen OptionList { max-height: 65%; padding: 0 1; text-wrap: nowrap; }
    ResultsScreen OptionList:focus { background-tint: transparent; }
    ResultsScreen OptionList > .option-list--option-disabled { color: $foreground; text-style: bold; }
    ResultsScreen .criteria { padding: 0 1; width: 1fr; height: 1fr; }
    ResultsScreen.-narrow #curves, ResultsScreen #curves.empty { display: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "enter", "open_selection", "open", tooltip="Open the study, or the row's first missed trip", priority=True
        ),
        Binding("left", "step_plan(-1)", "plan", tooltip="Show the plan before", key_display="←→"),
        Binding("right", "step_plan(1)", "plan", tooltip="Show the next plan"),
        Binding("up", "step_episode(-1)", "miss", tooltip="Open the previous missed trip", key_display="↑↓"),
        Binding("down", "step_episode(1)", "miss", tooltip="Open the next missed trip"),
        Binding("d", "open_in_door_lab", "Door lab", tooltip="Take this trip to the Door lab"),
        Binding("o", "choose_result_file", "result file", tooltip="Open a missed trip of a result of lab eval"),
        Binding("r", "scroll_criteria", "read on", tooltip="Scroll the criteria and notes"),
        Binding(
            "s", "toggle_size", "full/quick", tooltip="Switch between the full results and those of your quick run"
        ),
        Binding("escape", "go_back", "back", tooltip="Go back"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.reports: list[StudyReport] = []
        self.view = "studies"
        self.is_quick = False
        self.failed_episodes: list[SavedEpisode] = []  # of the opened row or file
        self.failure_index = 0
        self.failure_view = FailureView(id="episode")
        self._episode_parent_view = "figures"
        self._config_directory: TemporaryDirectory[str] | None = None

    def compose_body(self) -> ComposeResult:
        with ContentSwitcher(initial="studies"):
            with Vertical(id="studies"):
                yield OptionList(id="names", classes="panel")
                yield VerticalScroll(KeyValuePanel(), classes="panel criteria", can_focus=False)
            with Vertical(id="figures"):
                yield OptionList(id="rows", classes="panel")
                with Horizontal():
                    yield VerticalScroll(KeyValuePanel(), classes="panel criteria", can_focus=False)
                    yield Canvas("Curves", id="curves")
            yield self.failure_view

    @property
    def report(self) -> StudyReport:
        """The highlighted study's report."""
        return self.reports[self.query_one("#names", OptionList).highlighted or 0]

    @property
    def failed_episode(self) -> SavedEpisode:
        """The episode that the `episode` view shows."""
        return self.failed_episodes[self.failure_index]

    def get_command(self) -> list[object]:
        if self.view != "episode":
            command: list[object] = ["report", self.report.name] if self.view == "figures" else ["report"]
            return [*command, "--quick"] if self.is_quick else command
        return self.failed_episode.to_command()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        is_view_action = any(action in actions for actions in ACTIONS_BY_VIEW.values())
        return not is_view_action or (bool(self.reports) and action in ACTIONS_BY_VIEW[self.view])

    def on_mount(self) -> None:
        self.query_one("#names").border_title = "Studies"
        self._load_reports(is_quick=False)

    def on_unmount(self) -> None:
        if self._config_directory:
            self._config_directory.cleanup()

    def on_resize(self) -> None:
        self._fill_lists()

    def on_option_list_option_highlighted(self) -> None:
        self._show_criteria()

    def on_option_list_option_selected(self) -> None:
        with self.lab.handle_input_errors():
            self.action_open_selection()

    def action_toggle_size(self) -> None:
        self._load_reports(not self.is_quick)

    def action_scroll_criteria(self) -> None:
        panel = self.query_one(f"#{self.view} .criteria")
        is_at_end = panel.scroll_y >= panel.max_scroll_y
        panel.scroll_to(y=0 if is_at_end else panel.scroll_y + max(panel.size.height - 1, 1), animate=False)

    def action_open_selection(self) -> None:
        if self.view == "studies":
            self._show_figures(self.report)
            return
        option = self.query_one("#rows", OptionList).highlighted_option
        row = self.report.rows[int(option.id or 0) if option else 0]
        if not row.failed_episodes:
            raise InputError("this row holds no missed trip")
        self._config_directory = self._config_directory or TemporaryDirectory()
        episodes = list_study_failures(self.report, row.failed_episodes, Path(self._config_directory.name))
        if episodes[0].room:
            self._open_episode(episodes, 0)
        else:
            self._choose_episode(episodes)

    def action_choose_result_file(self) -> None:
        def handle_choice(name: str) -> None:
            if name == OTHER:
                self.ask_text("File that lab eval --out has saved", self._open_result_file)
            else:
                self._open_result_file(name)

        paths = [path for pattern in RESULT_PATTERNS for path in sorted(Path().glob(pattern))]
        self.ask_choice(
            "Result of lab eval", dict.fromkeys(map(str, paths), "") | {OTHER: "type a path"}, handle_choice
        )

    def action_go_back(self) -> None:
        self.cancel_job()
        self._switch_view(self._episode_parent_view if self.view == "episode" else "studies")

    def action_step_episode(self, offset: int) -> None:
        self.failure_index = (self.failure_index + offset) % len(self.failed_episodes)
        request = self.failed_episode.to_request()
        evaluation = self.failed_episode.evaluation
        device = self.lab.device

        def iter_analyses() -> Iterator[FailureAnalysis]:
            from engine.devices import find_device
            from engine.envs.oracle import open_model
            from engine.experiments.diagnose.failure_analysis import analyze_episode
            from engine.experiments.evaluate.room_runner import RoomRunner

            assert request.room and request.episode
            checkpoint = open_model(request.model, find_device(device))
            runner = RoomRunner(checkpoint, request.room, [request.episode], evaluation, evaluation.seed)
            yield from analyze_episode(runner)

        title = f"Missed trip {self.failure_index + 1} of {len(self.failed_episodes):,}"
        self.failure_view.show_episode(self.failed_episode, title)
        self.run_job(iter_analyses, self.failure_view.show_analysis, uses_device=True)

    def action_step_plan(self, offset: int) -> None:
        self.failure_view.select_plan(offset)

    def action_open_in_door_lab(self) -> None:
        self.post_message(self.failed_episode.to_request())

    def _open_result_file(self, name: str) -> None:
        from engine.results import read_result
        from engine.trust import find_unconfirmed_code

        result = read_result(expand_user(name))

        def iter_failures() -> Iterator[list[SavedEpisode]]:
            check_result_is_repeatable(result)
            yield list_result_failures(result)

        def load_failures() -> None:
            self.lab.notify(f"Loading {result.model}…")
            self.is_loaded.clear()
            self.run_job(iter_failures, self._choose_episode, on_done=self.is_loaded.set)

        if result.reached == len(result.outcomes):
            raise InputError(f"{name} holds no missed trip")
        confirm_stored_code(self, name, find_unconfirmed_code(list_code_names(result)), load_failures)

    def _choose_episode(self, episodes: list[SavedEpisode]) -> None:
        def open_by_number(text: str) -> None:
            if text == OTHER:
                self.ask_text(f"Missed trip, from 1 to {len(episodes)}", open_by_number)
            elif text.isdecimal() and len(text) < 10 and 1 <= int(text) <= len(episodes):
                self._open_episode(episodes, int(text) - 1)
            else:
                raise InputError(f"the missed trip must be a number from 1 to {len(episodes)}, not {text!r:.40}")

        options = {
            str(number): f"trip {episode.episode_index}, {episode.location_name}"
            for number, episode in enumerate(episodes[:MAX_LISTED_EPISODES], 1)
        }
        if len(episodes) > len(options):
            options[OTHER] = f"type a number up to {len(episodes)}"
        self.lab.clear_notifications()
        self.ask_choice(f"Missed trips of {episodes[0].model_title}", options, open_by_number)

    def _open_episode(self, episodes: list[SavedEpisode], index: int) -> None:
        """Only a room has the ground truth for an analysis. An outside environment's episode opens in the Env lab."""
        if episodes[index].room is None:
            self.post_message(episodes[index].to_request())
            return
        self.failed_episodes = episodes
        self.failure_index = index
        self._episode_parent_view = self.view
        self._switch_view("episode")
        self.action_step_episode(0)

    def _load_reports(self, is_quick: bool) -> None:
        def read_reports() -> Iterator[list[StudyReport]]:
            from engine.studies.loading import load_reports
            from engine.studies.tasks import FULL, QUICK

            yield load_reports((), QUICK if is_quick else FULL)

        def show_reports(reports: list[StudyReport]) -> None:
            self.reports = reports
            self.is_quick = is_quick
            self._fill_lists()
            self._switch_view("studies")

        self.is_loaded.clear()
        self.run_job(read_reports, show_reports, worker_group="reports", on_done=self.is_loaded.set)

    def _fill_lists(self) -> None:
        """Lay out the studies, and the open study's rows, for the present width."""
        if not self.reports:
            return
        width = self.size.width - LIST_MARGIN_WIDTH
        options = {"#names": _format_studies(self.reports, width)}
        if self.view != "studies":
            options["#rows"] = _format_rows(self.report.rows, width)
        for selector, list_options in options.items():
            option_list = self.query_one(selector, OptionList)
            highlighted = option_list.highlighted or 0
            option_list.set_options(list_options).highlighted = highlighted

    def _switch_view(self, view: str) -> None:
        self.view = view
        self.query_one(ContentSwitcher).current = view
        self.set_focus(None if view == "episode" else self.query_one(f"#{view} OptionList"))
        self.refresh_bindings()
        self._show_criteria()

    def _show_criteria(self) -> None:
        if not self.reports or self.view == "episode":
            return
        from lab_console.report.text import format_criteria, format_origin

        report = self.report
        lines = format_criteria(report, 1000) if report.rows else [f"Run it with: lab reproduce {report.name}"]
        panel = self.query_one(f"#{self.view} .criteria")
        notes = (Text(line, CRITERION_COLORS.get(line[0], "")) for line in lines)
        heading = [Text(report.question, "bold")] if self.view == "figures" else []
        panel.query_one(KeyValuePanel).show({}, *heading, *notes)
        panel.border_title = report.verdict
        panel.border_subtitle = Text(format_origin(report) if report.rows else "")

    def _show_figures(self, report: StudyReport) -> None:
        if not report.rows:
            raise InputError(f"{report.name} has not been run: start it with lab reproduce {report.name}")
        option_list = self.query_one("#rows", OptionList)
        option_list.set_options(_format_rows(report.rows, self.size.width - LIST_MARGIN_WIDTH))
        option_list.highlighted = 1
        option_list.border_title = Text.assemble(f"{report.name}: ", ("published", to_css(AMBER)), " beside measured")
        x_label, y_label = report.axes
        curves = {name: (list(points), list(points.values())) for name, points in report.curves.items()}
        canvas = self.query_one("#curves", Canvas).set_class(not curves, "empty")
        canvas.set_title(y_label)
        canvas.show(Chart(curves, x_label, y_limits=(0, 1)))
        self._switch_view("figures")


def _format_studies(reports: list[StudyReport], width: int) -> list[Option]:
    """Format each study's name and verdict, with its whole question beside them or below them."""
    name_width = max(len(report.name) for report in reports) + 2
    heading_width = name_width + max(len(report.verdict) for report in reports) + 2
    is_beside = width - heading_width >= MIN_QUESTION_WIDTH
    indent = " " * (heading_width if is_beside else 2)
    options = []
    for report in reports:
        color = GREEN if report.criteria and all(criterion.met for criterion in report.criteria) else AMBER
        verdict = report.verdict.ljust(heading_width - name_width)
        question = f"\n{indent}".join(wrap(report.question, max(width - len(indent), MIN_COLUMN_WIDTH)))
        text = Text.assemble(report.name.ljust(name_width), (verdict, to_css(color if report.rows else MUTED)))
        options.append(Option(text.append(question if is_beside else f"\n{indent}{question}", to_css(MUTED))))
    return options


def _format_rows(rows: Sequence[StudyRow], width: int) -> list[Option]:
    """Format the rows under their models' names. A label wraps, and a rate gets a bar if `width` leaves space."""
    if not rows:
        return []
    measured_texts = [_format_measured(row) for row in rows]
    published_width = max(len(row.texts[0]) for row in rows)
    figures_width = published_width + len(" │ ") + max(map(len, measured_texts))
    label_width = min(max(len(row.label) for row in rows), max(width - figures_width - 2, MIN_COLUMN_WIDTH))
    bar_width = min(width - label_width - figures_width - 3, MAX_BAR_WIDTH)
    options = []
    for model, indices in groupby(range(len(rows)), lambda index: rows[index].model):
        options.append(Option(Text("\n".join(wrap(model, max(width, MIN_COLUMN_WIDTH)))), disabled=True))
        for index in indices:
            row = rows[index]
            label, *continuations = wrap(row.label, label_width, subsequent_indent="  ") or [""]
            published = row.texts[0].rjust(published_width), to_css(AMBER)
            line = Text.assemble(f" {label:{label_width}} ", published, (" │ ", to_css(FAINT)), measured_texts[index])
            if isinstance(row.measured, Rate) and bar_width >= MIN_BAR_WIDTH:
                line.pad_right(label_width + figures_width + 3 - len(line))
                line.append(format_bar(row.measured.fraction, bar_width), to_css(CYAN))
            options.append(Option(line.append("".join(f"\n {text}" for text in continuations)), str(index)))
    return options


def _format_measured(row: StudyRow) -> str:
    return format_rate(row.measured, row.unit) if isinstance(row.measured, Rate) and row.unit else row.texts[1]
