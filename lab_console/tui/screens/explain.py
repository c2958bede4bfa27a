"""The Explain tab: each explainer, with live controls."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any, ClassVar

from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.events import Click

from engine.card import SIMULATOR, format_bundled_name
from lab_console.draw.colors import AMBER, CYAN, MUTED, to_css
from lab_console.draw.scene import Scene
from lab_console.explain import ANALOGY, LIMITS, NAMES, find_explainer
from lab_console.explain.controls import ChoiceControl, Control
from lab_console.explain.explainer import FRAME_INTERVAL, ControlValues, Explainer, ExplainerFrame
from lab_console.tui.messages import OpenRequested
from lab_console.tui.screen import LabScreen, Menu
from lab_console.tui.widgets.bars import SELECTED_STYLE
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.key_value_panel import KeyValuePanel

CONTROL_WIDTH = 18  # columns inside the panel of controls


class FrameCache:
    """Keeps the frames of a generator, so that they can be stepped through and replayed."""

    def __init__(self, source: Iterator[ExplainerFrame]) -> None:
        self.frames: list[ExplainerFrame] = []
        self.last_index: int | None = None  # known once `source` is exhausted
        self._source = source

    def iter_from(self, start: int) -> Iterator[tuple[int, ExplainerFrame]]:
        """Yield each frame with its index, from `start` on."""
        for index in count(start):
            self.frames += islice(self._source, max(index + 1 - len(self.frames), 0))
            if index >= len(self.frames):
                self.last_index = len(self.frames) - 1
                return
            yield index, self.frames[index]


class ExplainScreen(LabScreen):
    """One explainer at a time. Explainers compute on the CPU."""

    DEFAULT_CSS = """
    ExplainScreen #names, ExplainScreen #legend { height: 1; }
    ExplainScreen #content { height: 1fr; }
    ExplainScreen #side { padding-left: 1; }
    ExplainScreen #panels { height: auto; }
    ExplainScreen #controls { width: 22; }
    ExplainScreen #fields { width: 1fr; padding-left: 1; }
    ExplainScreen #description { height: auto; min-height: 4; }
    ExplainScreen #equation { height: auto; }
    ExplainScreen.-wide #fields { padding: 1 0 0 3; }
    ExplainScreen.-tall #panels, ExplainScreen.-tall #legend, ExplainScreen.-tall #equation,
    ExplainScreen.-tall #names { margin-bottom: 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "step_explainer(1)", "next", tooltip="Go to the next explainer", priority=True),
        Binding(
            "shift+tab", "step_explainer(-1)", "back", tooltip="Go to the explainer before", show=False, priority=True
        ),
        Binding("up", "select_control(-1)", "control", key_display="↑↓", tooltip="Choose a control"),
        Binding("down", "select_control(1)", "control", tooltip="Choose a control"),
        Binding("left", "step_value(-1)", "lower", show=False, tooltip="Turn the control down"),
        Binding("right", "step_value(1)", "change", key_display="←→", tooltip="Turn the control up"),
        Binding("enter", "type_value", "type", tooltip="Type a value for the control"),
        Binding("space", "toggle_playback", "play", tooltip="Pause, go on, or play again"),
        Binding("full_stop", "step_frame(1)", "step", tooltip="Show the next frame or round"),
        Binding("comma", "step_frame(-1)", "step back", show=False, tooltip="Show the frame or round before"),
        Binding("r", "rewind", "rewind", show=False, tooltip="Go to the first frame, and pause"),
        Binding("d", "restore_defaults", "defaults", tooltip="Put the controls back to their defaults"),
        Binding("p", "open_planner", "planner", tooltip="Open the Planner on the true dot"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.explainer_name = NAMES[0]
        self.control_index = 0
        self.frame_cache = FrameCache(iter(()))
        self.frame_index = -1
        self.is_playing = False
        self._values_by_explainer: dict[str, ControlValues] = {}
        self._resources_by_explainer: dict[str, ControlValues] = {}

    @property
    def explainer(self) -> Explainer:
        """The explainer on screen."""
        return find_explainer(self.explainer_name)

    @property
    def values(self) -> ControlValues:
        """The values of its controls."""
        return self._values_by_explainer.get(self.explainer_name) or self.explainer.get_defaults()

    @property
    def control(self) -> Control:
        """The selected control."""
        return self.explainer.controls[self.control_index]

    @property
    def HELP(self) -> str:  # type: ignore[override]
        explainer = self.explainer
        usages = (f"{control.name}: {control.usage}" for control in explainer.controls)
        paragraphs = [
            explainer.description,
            explainer.equation,
            explainer.method,
            *usages,
            f"{ANALOGY} The analogy stops here:",
            *LIMITS,
        ]
        return "\n\n".join(paragraphs)

    def compose_body(self) -> ComposeResult:
        with Vertical():
            yield KeyValuePanel(id="names")
            with Horizontal(id="content"):
                yield Canvas(square=True, id="scene")
                with Vertical(id="side"):
                    with Horizontal(id="panels"):
                        yield KeyValuePanel("Controls", id="controls")
                        yield KeyValuePanel(id="fields")
                    yield Canvas(id="chart")
            yield KeyValuePanel(id="legend")
            yield KeyValuePanel(id="equation")
            yield KeyValuePanel(id="description")

    def get_command(self) -> Sequence[object]:
        return ["explain", self.explainer_name, *self.explainer.format_options(self.values)]

    def on_mount(self) -> None:
        self.show_explainer(self.explainer_name)

    def on_screen_suspend(self) -> None:
        if self.lab.tab != "explain":  # another tab, and not a modal over this one
            self.cancel_job()

    def on_screen_resume(self) -> None:
        if self.is_playing:
            self._play(self.frame_index + 1)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "open_planner" or self.explainer_name == "mppi"

    def list_menus(self) -> list[Menu]:
        menus = [Menu("Explainer", {name: find_explainer(name).summary for name in NAMES}, self.show_explainer)]
        for control in self.explainer.controls:
            if isinstance(control, ChoiceControl):
                options = dict.fromkeys(map(control.format_value, control.choices), control.help)
                menus.append(Menu(control.name.title(), options, partial(self._set_value, control)))
        return menus

    def redraw(self) -> None:
        """Show the legend of the scene on screen."""
        scene = self.query_one("#scene", Canvas).drawable
        entries = scene.build_legend(self.lab.capabilities) if isinstance(scene, Scene) else []
        self.query_one("#legend", KeyValuePanel).show({}, entries)

    def show_explainer(self, name: str) -> None:
        """Switch to the explainer `name`, with the values that it last had."""
        self.explainer_name = name
        self.control_index = 0
        explainer = self.explainer
        buttons = (_make_button(f" {option} ", option == name, explainer=option) for option in NAMES)
        self.query_one("#names", KeyValuePanel).show({}, [Text.assemble(*buttons)])
        suggestion = Text.assemble(("Try: ", f"bold {to_css(AMBER)}"), explainer.suggestion)
        self.query_one("#description", KeyValuePanel).show({}, explainer.description, suggestion)
        self.query_one("#equation", KeyValuePanel).show({}, Text(explainer.equation, f"bold {to_css(CYAN)}"))
        for canvas in self.query(Canvas):
            canvas.show(None)
        self.redraw()
        self.query_one("#fields", KeyValuePanel).show({}, "working…")
        self.refresh_bindings()
        self._update_values({})
        if name not in self._resources_by_explainer:
            self._resources_by_explainer[name] = {}
            self.run_job(
                explainer.load_resources,
                lambda resources: self._add_resources(name, resources),
                worker_group=f"resources {name}",
            )

    def _update_values(self, changes: ControlValues) -> None:
        values = self.values | changes
        self._values_by_explainer[self.explainer_name] = values
        self._show_controls()
        resources = self._resources_by_explainer.get(self.explainer_name, {})
        self.frame_cache = FrameCache(self.explainer.iter_frames(**values, **resources))
        self.frame_index = -1
        self._play(0)

    def _set_value(self, control: Control, text: str) -> None:
        self._update_values({control.key: control.parse(text)})

    def _play(self, start: int, frame_count: int | None = None) -> None:
        frame_cache = self.frame_cache
        self.is_playing = frame_count is None
        self.run_job(
            lambda: islice(frame_cache.iter_from(start), frame_count),
            lambda indexed_frame: self._show_frame(*indexed_frame),
            frame_interval=FRAME_INTERVAL,
            on_done=self._stop_playback,
        )

    def _show_frame(self, index: int, frame: ExplainerFrame) -> None:
        self.frame_index = index
        self.query_one("#scene", Canvas).show(frame.scene)
        chart_canvas = self.query_one("#chart", Canvas)
        if chart_canvas.drawable is not frame.chart:
            chart_canvas.show(frame.chart)
        self.query_one("#fields", KeyValuePanel).show(frame.fields)
        self.redraw()

    def _stop_playback(self) -> None:
        self.is_playing = False

    def _add_resources(self, name: str, resources: ControlValues) -> None:
        self._resources_by_explainer[name] |= resources
        if name == self.explainer_name:
            self._update_values({})

    def _show_controls(self) -> None:
        rows = []
        for index, control in enumerate(self.explainer.controls):
            value = control.format_value(self.values[control.key]).rjust(CONTROL_WIDTH - len(control.name) - 1)
            button = _make_button(f"{control.name} {value}", index == self.control_index, control=index)
            button.truncate(CONTROL_WIDTH, overflow="ellipsis")
            rows.append([button])
        self.query_one("#controls", KeyValuePanel).show({}, *rows)

    def action_step_explainer(self, offset: int) -> None:
        self.show_explainer(NAMES[(NAMES.index(self.explainer_name) + offset) % len(NAMES)])

    def action_select_control(self, offset: int) -> None:
        self.control_index = (self.control_index + offset) % len(self.explainer.controls)
        self._show_controls()

    def action_step_value(self, direction: int) -> None:
        control = self.control
        self._update_values({control.key: control.step_value(self.values[control.key], direction)})

    def action_type_value(self) -> None:
        control = self.control
        self.ask_text(
            f"{control.name}: {control.allowed_values}",
            partial(self._set_value, control),
            control.format_value(self.values[control.key]),
        )

    def action_restore_defaults(self) -> None:
        self._update_values(self.explainer.get_defaults())

    def action_toggle_playback(self) -> None:
        if self.is_playing:
            self.cancel_job()
            self._stop_playback()
        else:
            self._play(0 if self.frame_cache.last_index == self.frame_index else self.frame_index + 1)

    def action_step_frame(self, offset: int) -> None:
        self._play(max(self.frame_index + offset, 0), frame_count=1)

    def action_rewind(self) -> None:
        self._play(0, frame_count=1)

    def action_open_planner(self) -> None:
        self.post_message(OpenRequested("planner", format_bundled_name(SIMULATOR)))

    def on_click(self, event: Click) -> None:
        if "explainer" in event.style.meta:
            self.show_explainer(event.style.meta["explainer"])
        elif "control" in event.style.meta:
            self.action_select_control(event.style.meta["control"] - self.control_index)

    def on_canvas_pointer_changed(self, event: Canvas.PointerChanged) -> None:
        is_scene_press = event.phase == "press" and event.canvas.id == "scene"
        if is_scene_press and (changes := self.explainer.handle_click(self.values, event.point)):
            self._update_values(changes)


def _make_button(label: str, is_selected: bool, **meta: Any) -> Text:
    style = SELECTED_STYLE if is_selected else Style(color=to_css(MUTED))
    return Text.assemble((label, style + Style(meta=meta)))
