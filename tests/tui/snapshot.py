"""Snapshots of a screen at two sizes, in true color, 256 colors and ASCII. One text file holds all six.

To rewrite the files: UPDATE_SNAPSHOTS=1 pytest tests/tui -k snapshot -m ''

The 80×24 screen in true color is stored as it looks. Elsewhere, `─{30}` stands for 30 of that character, and equal rows
share a line. The other two modes list only the rows that are not the same, or not the plain ASCII conversion. Each
mode ends with the number of cells of each foreground and background color.
"""

import difflib
import os
import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from rich.color import ColorSystem
from rich.text import Text
from textual._compositor import Compositor

from lab_console.draw.capabilities import TerminalCapabilities, to_ascii
from lab_console.draw.chart import Chart
from lab_console.draw.rgb_image import RgbImage
from lab_console.draw.scene import Scene
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.key_value_panel import KeyValuePanel

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
SIZES = (80, 24), (160, 48)
MODES = {
    "true color": TerminalCapabilities(),
    "256 colors": TerminalCapabilities(256),
    "ASCII": TerminalCapabilities(256, ascii=True),
}
NUMBER_PATTERN = re.compile(r"-?\d[\d,]*(\.\d+)?(e[-+]\d+)?|[▁▂▃▄▅▆▇█]+")
RUN_PATTERN = re.compile(r"(.)\1{5,}")
FIXED_HEATMAP = np.array([[0.13, 0.37], [0.63, 0.87]])  # no value is near a boundary between two palette levels
FIXED_PIXELS = np.array([[(200, 60, 60), (60, 200, 60)], [(60, 60, 200), (200, 200, 200)]], np.uint8)


class SnapshotChecker:
    """Compares screens with their files."""

    async def check(self, tui, name, volatile=""):
        """Compare the idle screen with the snapshot `name`. The terminal is left at either of the `SIZES`.

        `volatile` is a CSS selector for the widgets that show a model's output or a timing, which vary with the CPU.
        In such a `KeyValuePanel`, each number becomes #. Such a `Canvas` keeps its walls, labels and legend, and
        draws fixed data. The check also fails if a panel, with its real content, has more lines than it can show.
        """
        sections = {}
        # Nobody sees the repaints between two captures, which would take most of the time.
        with patch.object(Compositor, "render_update", return_value=None):
            for size in sorted(SIZES, key=lambda size: size != tuple(tui.app.size)):
                if size != tuple(tui.app.size):
                    await tui.pilot.resize_terminal(*size)
                await _wait_for_layout(tui)
                _assert_panels_fit(tui)
                sections[size] = _format_captures(size, await _capture_modes(tui, volatile))
        _compare(SNAPSHOT_DIRECTORY / f"{name}.txt", "\n".join(sections[size] for size in SIZES))


async def _capture_modes(tui, volatile):
    original_capabilities = tui.app.capabilities
    captures = {}
    with tui.app._context(), ExitStack() as patches:
        patches.callback(tui.app.set_capabilities, original_capabilities)
        for screen in tui.app.screen_stack:
            for widget in screen.query(volatile) if volatile else ():
                _replace_content(widget, patches)
        for mode, capabilities in MODES.items():
            tui.app.set_capabilities(capabilities)
            await _wait_for_layout(tui)
            captures[mode] = tui.render_lines()
    return captures


async def _wait_for_layout(tui):
    """A resize can cause another, as when a square canvas follows its height."""
    previous_regions = None
    while True:
        await tui.pilot.pause(0)
        widgets = [widget for screen in tui.app.screen_stack for widget in screen.walk_children(with_self=True)]
        regions = [widget.region for widget in widgets]
        if regions == previous_regions and not any(widget._layout_required for widget in widgets if widget.display):
            return
        previous_regions = regions


def _assert_panels_fit(tui):
    for panel in tui.screen.query(KeyValuePanel):
        if panel.region and not panel.parent.allow_vertical_scroll:
            is_whole = panel.line_count <= panel.size.height and panel.parent.region.contains_region(panel.region)
            assert is_whole, f"{panel} is cut off at {tui.app.size}:\n{tui.text}"


def _replace_content(widget, patches):
    """Until `patches` closes, make `widget` show fixed data in place of whatever it is given."""
    show = widget.show
    if isinstance(widget, Canvas):

        def show_fixed(drawable):
            show(_make_fixed_drawable(drawable))
            widget.drawable = drawable

    else:

        def show_fixed(fields, *notes):
            show({label: _mask_numbers(value) for label, value in fields.items()}, *map(_mask_numbers, notes))
            widget.fields, widget.notes = fields, notes

    patches.enter_context(patch.object(widget, "show", show_fixed))


def _make_fixed_drawable(drawable):
    if isinstance(drawable, Chart):
        curves = {name: ([0, 1], [0.07 + 0.11 * index] * 2) for index, name in enumerate(drawable.curves)}
        return replace(
            drawable,
            curves=curves,
            x_limits=(0, 1),
            y_limits=(0, 1),
            log_y=False,
            vertical_lines=[0.51] if len(drawable.vertical_lines) else [],
            baselines=dict.fromkeys(drawable.baselines, 0.93),
        )
    if isinstance(drawable, Scene):
        return replace(
            drawable,
            heatmap=drawable.heatmap and replace(drawable.heatmap, values=FIXED_HEATMAP, limits=(0, 1), smooth=False),
            image=drawable.image and RgbImage(FIXED_PIXELS),
            lines=(),
            marks=(),
        )
    return None


def _mask_numbers(content):
    if isinstance(content, list):
        return [_mask_numbers(item) for item in content]
    text = Text.assemble(content)
    for match in reversed(list(NUMBER_PATTERN.finditer(text.plain))):
        mask = text[match.start()]
        mask.plain = "#"
        text = text[: match.start()] + mask + text[match.end() :]
    return text


def _format_captures(size, captures):
    texts = {mode: ["".join(segment.text for segment in line) for line in lines] for mode, lines in captures.items()}
    reference = texts["true color"]
    output = []
    for mode, rows in texts.items():
        output.append("== {}x{}, {}".format(*size, mode))
        if MODES[mode].ascii:
            assert all(row.isascii() and "??" not in row for row in rows), "\n".join(rows)
        if rows is not reference:
            converted = list(map(to_ascii, reference)) if MODES[mode].ascii else reference
            output += _condense_rows([row if row != converted[index] else None for index, row in enumerate(rows)])
        else:
            output += [row.rstrip() for row in rows] if size == SIZES[0] else _condense_rows(rows)
        output += _count_colors(captures[mode], MODES[mode].color_count == 256)
    return "\n".join([*output, ""])


def _condense_rows(rows):
    lines = []
    for row, group in groupby(enumerate(rows), lambda pair: pair[1]):
        first, *others = (index for index, _ in group)
        if row is not None:
            label = f"{first}-{others[-1]}" if others else first
            lines.append(f"{label}:" + RUN_PATTERN.sub(lambda run: f"{run[1]}{{{len(run[0])}}}", row.rstrip()))
    return lines


def _count_colors(lines, is_256):
    counts = {"foreground": Counter(), "background": Counter()}
    for line in lines:
        for text, style, _ in line:
            if style:
                counts["foreground"][style.color] += len(text.replace(" ", ""))
                counts["background"][style.bgcolor] += len(text)
    output = []
    for plane, color_counts in counts.items():
        totals = Counter()
        for color, count in color_counts.items():
            if color and count:
                name = color.downgrade(ColorSystem.EIGHT_BIT).number if is_256 else color.get_truecolor().hex
                totals[name] += count
        output.append(" ".join([plane, *(f"{name}:{count}" for name, count in sorted(totals.items()))]))
    return output


def _compare(path, actual):
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(actual, "utf-8")
    expected = path.read_text("utf-8") if path.exists() else ""
    if actual != expected:
        difference = difflib.unified_diff(expected.splitlines(), actual.splitlines(), path.name, "screen", lineterm="")
        pytest.fail("\n".join([*difference, "If this is intended, run again with UPDATE_SNAPSHOTS=1."]), pytrace=False)
