"""The Runs tab. It only reads run directories: training happens in detached jobs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.timer import Timer
from textual.widgets import OptionList

from engine.errors import InputError
from engine.runs.directory import Run, RunStatus, claim_run, create_run, find_runs
from engine.runs.export import export_curves
from engine.runs.gpus import list_gpus
from engine.runs.jobs import request_stop, start_detached_job
from lab_console.draw.chart import Chart, ChartGrid
from lab_console.draw.colors import AMBER, CYAN, GREEN, MUTED, RED, SERIES_COLORS, to_css
from lab_console.formatting.names import elide_middle
from lab_console.formatting.runs import describe_progress, describe_run, format_gpu_usage, format_state
from lab_console.formatting.validation import describe_validation
from lab_console.tui.pickers import choose_run_model, confirm_run_code, open_in_own_domain
from lab_console.tui.run_charts import RunMetrics, build_run_charts
from lab_console.tui.screen import LabScreen, Menu
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.key_value_panel import KeyValuePanel
from lab_console.tui.widgets.modals import TextModal
from lab_console.tui.widgets.train_form import TrainForm, TrainRequest

STATE_COLORS = {"running": CYAN, "stopped": AMBER, "dead": RED, "failed": RED, "done": GREEN}
STATES_BY_ACTION = {"stop_run": ("running",), "resume_run": ("stopped", "dead"), "open_model": ("done", "failed")}
ACTIVE_POLL_INTERVAL = 0.5  # seconds, while a job is running
IDLE_POLL_INTERVAL = 3
MAX_LISTED_RUNS = 200
MAX_LISTED_ERRORS = 2
MAX_MARKED_RUNS = len(SERIES_COLORS) - 1  # the selected run needs a color too
MAX_LEGEND_WIDTH = 24  # of a run's name
MIN_HEIGHT_FOR_VALIDATION = 44  # rows; on a lower terminal, a key shows it

type RunEntry = tuple[Run, RunStatus]


@dataclass(frozen=True)
class RunsSnapshot:
    """The result of one scan of the run directories."""

    runs: list[RunEntry]
    metrics: dict[Path, RunMetrics]  # of the marked runs and the selected one
    notes: list[str]
    charts: dict[str, Chart] = field(compare=False)  # of `metrics`, by title


class RunsScreen(LabScreen):
    """The list of runs, and the selected one's loss curves and status."""

    HELP = (
        "The trainings in this directory and two levels below, whichever login started them. A job goes on after you "
        "quit or log out. One that was killed shows as dead, and resumes from its last saved step.\n\n"
        "Prediction should fall, and spread should stay near 0: if it climbs, the latent is collapsing. The terms are "
        "shown unweighted, and the total is their weighted sum. It jumps at a dotted line, where new terms join it: "
        "the spatial model must encode the walls before time-similarity starts.\n\n"
        "Try: press n, then enter, and open the result in the Door lab. Mark it with space and train another with "
        "ts_weight 0, to see both on each chart."
    )
    DEFAULT_CSS = """
    RunsScreen #list { width: 42%; max-width: 40; height: 1fr; max-height: 100%; padding: 0; text-wrap: nowrap; }
    RunsScreen #list:focus { background-tint: transparent; }
    RunsScreen #details { height: auto; min-height: 9; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "create_run", "new", tooltip="Start a training"),
        Binding("s", "stop_run", "stop", tooltip="Make the job save its work and end"),
        Binding("r", "resume_run", "resume", tooltip="Go on from the last saved step"),
        Binding("o", "open_model", "open", tooltip="Open the model in its room or environment"),
        Binding("space", "toggle_mark", "overlay", tooltip="Keep this run on the charts, or take it off"),
        Binding("c,right", "turn_page(1)", "charts", tooltip="Show the next loss terms, and the throughput"),
        Binding("C,left", "turn_page(-1)", "charts", tooltip="Show the charts before"),
        Binding("d", "show_details", "details", tooltip="Show all about the run, with its validation"),
        Binding("x", "export_curves", "export", tooltip="Write the curves as CSV and for TensorBoard"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.snapshot = RunsSnapshot([], {}, [], {})
        self.selected_directory: Path | None = None
        self.marked_directories: list[Path] = []  # of the runs that stay on the charts
        self.first_chart_title = ""  # of the page on screen
        self._form_texts: dict[str, str] = {}
        self._poll_timer: Timer | None = None
        self.is_loaded.clear()

    def compose_body(self) -> ComposeResult:
        run_list = OptionList(id="list", classes="panel")
        run_list.border_title = "Runs"
        with Vertical():
            yield Horizontal(run_list, Canvas("Losses"))
            yield KeyValuePanel("Run", id="details")
            yield KeyValuePanel(id="notes")

    @property
    def selected_entry(self) -> RunEntry | None:
        """The selected run with its status, or None if there are no runs."""
        return _find_entry(self.snapshot.runs, self.selected_directory)

    @property
    def selected_run(self) -> Run:
        """The selected run, for actions that are enabled only if there is one."""
        assert self.selected_entry
        return self.selected_entry[0]

    def get_command(self) -> Sequence[object]:
        return ["runs", "show", self.selected_run.directory] if self.selected_entry else ["runs", "list"]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in STATES_BY_ACTION:
            return self.selected_entry is not None and self.selected_entry[1].state in STATES_BY_ACTION[action]
        if action in ("toggle_mark", "show_details"):
            return self.selected_entry is not None
        return action not in ("turn_page", "export_curves") or bool(self.snapshot.charts)

    def list_menus(self) -> list[Menu]:
        runs = {str(run.directory): format_state(run, status) for run, status in self.snapshot.runs}
        return [
            Menu("Run", runs, lambda name: self._select_run(Path(name))),
            Menu("Chart", dict.fromkeys(self.snapshot.charts, ""), self._show_page),
        ]

    def on_screen_resume(self) -> None:
        self._poll_runs()

    def on_resize(self) -> None:
        self.call_after_refresh(self.redraw)

    def redraw(self) -> None:
        """Lay out the latest scan for the current size."""
        if not self.is_loaded.is_set():
            return
        self._show_list()
        self._show_details()
        self.call_after_refresh(self._show_page)

    def _poll_runs(self) -> None:
        if self._poll_timer:
            self._poll_timer.stop()
        if self.lab.tab == "runs":
            directory = self.selected_directory
            marked_directories = list(self.marked_directories)
            previous = self.snapshot
            self.run_job(
                lambda: [_scan_runs(directory, marked_directories, previous)],
                self._show_snapshot,
                worker_group="poll",
                on_done=self._schedule_poll,
            )

    def _schedule_poll(self) -> None:
        if not self.is_loaded.is_set():
            self.is_loaded.set()
            self.call_after_refresh(self.redraw)
        interval = ACTIVE_POLL_INTERVAL if _has_running_job(self.snapshot.runs) else IDLE_POLL_INTERVAL
        self._poll_timer = self.set_timer(interval, self._poll_runs)

    def _show_snapshot(self, snapshot: RunsSnapshot) -> None:
        previous = self.snapshot
        self.snapshot = snapshot
        if snapshot == previous and snapshot.charts is previous.charts and snapshot.runs:
            return
        self.selected_directory = self.selected_run.directory if self.selected_entry else None
        listed_directories = {run.directory for run, _ in snapshot.runs}
        self.marked_directories = [path for path in self.marked_directories if path in listed_directories]
        if snapshot.runs != previous.runs:
            self._show_list()
        self._show_details()
        self.call_after_refresh(self._show_page)
        notes_panel = self.query_one("#notes", KeyValuePanel)
        notes_panel.show({}, *(Text(f" {note}", to_css(MUTED)) for note in snapshot.notes))
        notes_panel.display = bool(snapshot.notes)
        if snapshot.runs or previous.runs:
            self.refresh_bindings()

    def _show_list(self) -> None:
        run_list = self.query_one(OptionList)
        lines = _format_entries(self.snapshot.runs, self.marked_directories, run_list.size.width - 1)
        with run_list.prevent(OptionList.OptionHighlighted):
            run_list.set_options(lines)
            run_list.highlighted = self.snapshot.runs.index(self.selected_entry) if self.selected_entry else None

    def _show_details(self) -> None:
        panel = self.query_one("#details", KeyValuePanel)
        if not self.selected_entry:
            panel.show({}, "No runs here yet. Press n to train a model.")
            return
        run, status = self.selected_entry
        metrics = self.snapshot.metrics.get(run.directory)
        fields: dict[str, str | Text] = dict(describe_progress(run, status, metrics.rows if metrics else []))
        for label in fields.keys() & {"state", "alarm"}:
            fields[label] = Text(str(fields[label]), to_css(STATE_COLORS[status.state] if label == "state" else RED))
        if status.health and self.app.size.height >= MIN_HEIGHT_FOR_VALIDATION:
            fields |= describe_validation(status.health)
        panel.show(fields)

    def _list_remaining_titles(self) -> list[str]:
        """Return the titles of the charts from the first one on screen to the last of all."""
        titles = list(self.snapshot.charts)
        return titles[titles.index(self.first_chart_title) :] if self.first_chart_title in titles else titles

    def _show_page(self, first_chart_title: str | None = None) -> None:
        if first_chart_title is not None:
            self.first_chart_title = first_chart_title
        canvas = self.query_one(Canvas)
        charts = self.snapshot.charts
        grid = ChartGrid([charts[title] for title in self._list_remaining_titles()])
        start = len(charts) - len(grid.charts) + 1
        count = grid.count_visible(*canvas.size)
        numbers = f"Charts {start} to {start + count - 1}" if count > 1 else f"Chart {start}"
        canvas.set_title(f"{numbers} of {len(charts)}" if count < len(charts) else "Charts")
        canvas.show(grid)

    def _select_run(self, directory: Path) -> None:
        self.selected_directory = directory
        self.redraw()
        self._poll_runs()

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        run, _ = self.snapshot.runs[min(event.option_index, len(self.snapshot.runs) - 1)]
        self.selected_directory = run.directory
        self._show_details()
        self.refresh_bindings()
        self._poll_runs()

    def on_option_list_option_selected(self) -> None:
        if self.check_action("open_model", ()):
            with self.lab.handle_input_errors():
                self.action_open_model()

    def action_create_run(self) -> None:
        def start_run(request: TrainRequest) -> None:
            self._launch_job(lambda: create_run(*request), request.device)

        self.show_modal(TrainForm(self._form_texts, self.lab.device), start_run)

    def action_resume_run(self) -> None:
        run = self.selected_run
        confirm_run_code(self, run, lambda: self._launch_job(lambda: (run, claim_run(run)), run.config.device))

    def _launch_job(self, acquire_run: Callable[[], tuple[Run, BinaryIO]], device: str) -> None:
        def launch() -> Iterator[Path]:  # on a worker thread, since checking a dataset can take seconds
            run, lock = acquire_run()
            start_detached_job(run, lock, device)
            yield run.directory

        self.run_job(launch, self._select_run, worker_group="launch")

    def action_stop_run(self) -> None:
        request_stop(self.selected_run)
        self.lab.notify(f"{self.selected_run.directory} is saving its work")

    def action_open_model(self) -> None:
        choose_run_model(self, self.selected_run, lambda model: open_in_own_domain(self, "door", model))

    def action_toggle_mark(self) -> None:
        directory = self.selected_run.directory
        if directory in self.marked_directories:
            self.marked_directories.remove(directory)
        elif len(self.marked_directories) < MAX_MARKED_RUNS:
            self.marked_directories.append(directory)
        else:
            raise InputError(f"at most {MAX_MARKED_RUNS} runs can be marked: press space on one of them first")
        self._select_run(directory)

    def action_turn_page(self, direction: int) -> None:
        titles = list(self.snapshot.charts)
        page_size = ChartGrid(list(self.snapshot.charts.values())).count_visible(*self.query_one(Canvas).size)
        page_index = (len(titles) - len(self._list_remaining_titles())) // page_size
        first_titles = titles[::page_size]
        self._show_page(first_titles[(page_index + direction) % len(first_titles)])

    def action_show_details(self) -> None:
        assert self.selected_entry
        table = Table.grid(padding=(0, 2))
        table.add_column(style=to_css(MUTED), no_wrap=True)
        table.add_column(overflow="fold")
        for row in describe_run(*self.selected_entry).items():
            table.add_row(*map(Text, row))
        self.app.push_screen(TextModal(str(self.selected_run.directory), table, "↑↓ scroll · esc close"))

    def action_export_curves(self) -> None:
        run = self.selected_run
        self.run_job(
            lambda: [export_curves(run, None, ("csv", "tensorboard"))],
            lambda paths: self.lab.notify(f"Wrote {paths['csv']}, and TensorBoard's events beside it"),
            worker_group="export",
        )


def _find_entry(entries: list[RunEntry], directory: Path | None) -> RunEntry | None:
    """Return the entry of `directory`, or else the first one."""
    return next(((run, status) for run, status in entries if run.directory == directory), next(iter(entries), None))


def _has_running_job(entries: list[RunEntry]) -> bool:
    return any(status.state == "running" for _, status in entries)


def _scan_runs(selected_directory: Path | None, marked_directories: list[Path], previous: RunsSnapshot) -> RunsSnapshot:
    entries, errors = find_runs(Path())
    entries = entries[:MAX_LISTED_RUNS]
    notes = errors[:MAX_LISTED_ERRORS]
    if _has_running_job(entries) and (gpus := list_gpus()):
        notes.append("   ".join(f"GPU {gpu.index}: {format_gpu_usage(gpu)}" for gpu in gpus))
    runs = {run.directory: run for run, _ in entries}
    charted_runs = {directory: runs[directory] for directory in marked_directories if directory in runs}
    if selected_entry := _find_entry(entries, selected_directory):
        charted_runs.setdefault(selected_entry[0].directory, selected_entry[0])
    metrics = {}
    for directory, run in charted_runs.items():
        try:
            metrics[directory] = RunMetrics(run.read_metrics(), run.config.settings.steps)
        except InputError as error:
            notes.append(str(error))
    if list(metrics.items()) == list(previous.metrics.items()):
        return RunsSnapshot(entries, metrics, notes, previous.charts)
    labels = [_format_name(directory, MAX_LEGEND_WIDTH) for directory in metrics]
    if len(set(labels)) < len(labels):
        labels = list(map(str, metrics))
    return RunsSnapshot(entries, metrics, notes, build_run_charts(dict(zip(labels, metrics.values(), strict=True))))


def _format_name(directory: Path, width: int) -> str:
    return elide_middle(str(directory).removeprefix("runs/"), width)


def _format_entries(entries: list[RunEntry], marked_directories: list[Path], width: int) -> list[Text]:
    """Return a row of `width` cells for each run. A marked run has a dot in the color of its curves."""
    marks = {path: Text("●", to_css(color)) for path, color in zip(marked_directories, SERIES_COLORS, strict=False)}
    lines = []
    for run, status in entries:
        state = format_state(run, status)
        color = RED if status.alarm and status.state == "running" else STATE_COLORS[status.state]
        name_width = max(width - len(state) - 2, 4)
        name = _format_name(run.directory, name_width).ljust(name_width)
        lines.append(Text.assemble(marks.get(run.directory, " "), f"{name} ", (state, to_css(color))))
    return lines
