"""The form that configures a training run."""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widgets import Input, Label, Static

from engine.errors import InputError
from engine.files import expand_user
from engine.runs.directory import iter_default_directories
from engine.runs.gpus import list_gpus
from engine.schema import DEVICE_PATTERN
from engine.settings import TrainSettings
from lab_console.formatting.numbers import parse_numbers
from lab_console.formatting.runs import format_setting
from lab_console.tui.widgets.modals import Modal

FIELD_HINTS = {
    "model": "keypoint, vector or file.py:Name",
    "steps": "updates of the weights",
    "env": "a preset, Gymnasium id or file",
    "data": "or the path of a dataset",
    "doors": "or the room's doors: 0.3,0.7",
    "ts_weight": "of time-similarity: 0 is off",
    "ts_target": "spatial: smoothing or encoder",
    "seed": "",
    "device": "auto, cpu, cuda or cuda:N",
    "more": "such as rate=0.003 width=16",
    "directory": "",
}
NON_SETTING_FIELDS = "device", "more", "directory"
TEXT_SETTINGS = "model", "data", "env", "room", "frames_key", "actions_key"  # a value such as 2024 is not a number


class TrainRequest(NamedTuple):
    """The form's answer."""

    settings: TrainSettings
    device: str
    run_directory: Path | None


class TrainForm(Modal[TrainRequest]):
    """An empty field shows its default for the model. The form stays open, with the error, until it is valid."""

    DEFAULT_CSS = """
    TrainForm Horizontal { height: 1; }
    TrainForm Label { width: 11; }
    TrainForm Input { width: 1fr; }
    TrainForm Input:focus { background: $panel; }
    TrainForm Input > .input--placeholder { color: $primary; }
    TrainForm .hint { width: 34; padding-left: 1; color: $muted; }
    TrainForm #error { color: $error; min-height: 1; }
    """
    # With priority, characters that arrive in the same burst as the key go to the next field.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,shift+tab", "app.focus_previous", priority=True),
        Binding("down,tab", "app.focus_next", priority=True),
    ]

    def __init__(self, field_texts: dict[str, str], default_device: str) -> None:
        """`field_texts` is updated on submission, so that the next form starts with the same values."""
        self._field_texts = field_texts
        self._default_device = default_device
        self._inputs = {name: Input(field_texts.get(name, ""), id=name, compact=True) for name in FIELD_HINTS}
        rows = []
        for name, field in self._inputs.items():
            field.cursor_blink = False
            rows.append(Horizontal(Label(name), field, Label(FIELD_HINTS[name], classes="hint")))
        body = Vertical(*rows, Static(id="error", markup=False))
        super().__init__("Train a model", "↑↓ field · enter start · esc close", body)

    def on_mount(self) -> None:
        self._show_defaults("")
        self.on_input_changed()

    def on_input_changed(self) -> None:
        with suppress(InputError):  # the model's name is still being typed
            self._show_defaults(self._inputs["model"].value.strip())

    def _show_defaults(self, model: str) -> None:
        settings = TrainSettings.parse({"model": model} if model else {})
        defaults = {name: format_setting(value) for name, value in settings if value is not None}
        if self._inputs["env"].value or self._inputs["data"].value:
            del defaults["doors"]
        defaults["device"] = self._default_device
        defaults["directory"] = str(next(path for path in iter_default_directories(settings) if not path.exists()))
        for name, field in self._inputs.items():
            field.placeholder = defaults.get(name, "none")

    def on_input_submitted(self) -> None:
        texts = self._field_texts
        texts.update({name: field.value.strip() for name, field in self._inputs.items()})
        try:
            settings = parse_train_settings(texts)
            if texts["device"]:
                _check_device(texts["device"])
        except InputError as error:
            self.query_one("#error", Static).update(str(error))
            return
        directory = expand_user(texts["directory"]) if texts["directory"] else None
        self.action_close(TrainRequest(settings, texts["device"] or self._default_device, directory))


def parse_train_settings(field_texts: Mapping[str, str]) -> TrainSettings:
    """Parse the form's fields. Empty ones get their defaults."""
    texts = {name: text for name, text in field_texts.items() if text and name not in NON_SETTING_FIELDS}
    try:
        texts |= dict(pair.split("=", 1) for pair in shlex.split(field_texts["more"]))
    except ValueError:
        raise InputError(f"more takes name=value pairs separated by spaces, not {field_texts['more']!r}") from None
    return TrainSettings.parse({name: _parse_value(name, text) for name, text in texts.items()})


def _check_device(device: str) -> None:
    """Asks the driver, since importing torch would block the form for seconds."""
    if not re.fullmatch(DEVICE_PATTERN, device):
        raise InputError(f"device must be {FIELD_HINTS['device']}, not {device!r}")
    if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= (gpu_count := len(list_gpus())):
        raise InputError(f"device {device!r} is absent: the number of NVIDIA GPUs here is {gpu_count}")


def _parse_value(name: str, text: str) -> Any:
    if name in TEXT_SETTINGS:
        return text
    if name == "doors":
        return parse_numbers(text, name)
    try:
        return json.loads(text)
    except ValueError:
        return text
