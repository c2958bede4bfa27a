"""Printing scenes in the terminal, and saving them as PNG or GIF files."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lab_console.cli.wrapping import print_text

if TYPE_CHECKING:
    from rich.text import Text

    from lab_console.draw.cells import Drawable
    from lab_console.draw.scene import Scene

MAX_SCENE_ROWS = 30
MIN_SCENE_ROWS = 6


def check_save_path(path: Path | None) -> None:
    """Refuse a `--save` path that cannot be written, before any work is done."""
    if path is not None:
        from lab_console.draw.image_export import check_image_path

        check_image_path(path)


def print_scenes(scenes: Sequence["Scene"], lines: Iterable[str], ascii: bool) -> None:
    """Print `scenes` side by side, as large as the terminal allows, then their legend and `lines`."""
    from rich.text import Text

    from lab_console.cli.output import get_console
    from lab_console.draw.capabilities import TerminalCapabilities
    from lab_console.draw.cells import draw_side_by_side

    console = get_console()
    capabilities = TerminalCapabilities.from_console(console, ascii)
    lines = list(lines)
    rows = min(console.height - len(lines) - 5, (console.width + 2) // (2 * len(scenes)) - 1, MAX_SCENE_ROWS)
    rows = max(rows, MIN_SCENE_ROWS)
    console.print(draw_side_by_side(scenes, _count_columns(len(scenes), rows), rows + 2, capabilities), crop=True)
    console.print(Text("  ").join(scenes[0].build_legend(capabilities)))
    for line in lines:
        print_text(capabilities.convert_text(line))


def save_scenes(
    path: Path,
    frames: Sequence[tuple[Sequence["Drawable"], str]],
    frame_seconds: float,
    legend: Sequence["Text"] = (),
) -> None:
    """Save `frames`, each some scenes and their caption, as a GIF, or the last of them as a PNG."""
    from rich.text import Text

    from lab_console.cli.output import get_console
    from lab_console.draw.capabilities import TerminalCapabilities
    from lab_console.draw.cells import draw_side_by_side
    from lab_console.draw.image_export import save_image

    columns = _count_columns(len(frames[0][0]), MAX_SCENE_ROWS)
    if path.suffix.lower() != ".gif":
        frames = frames[-1:]
    console = get_console()
    footer = []
    if legend:
        footer = console.render_lines(Text("  ", justify="center").join(legend), console.options.update_width(columns))
    buffers = [
        draw_side_by_side(scenes, columns, MAX_SCENE_ROWS + 2, TerminalCapabilities(), caption)
        for scenes, caption in frames
    ]
    save_image(path, buffers, frame_seconds, footer=footer)


def _count_columns(scene_count: int, rows: int) -> int:
    """A cell is twice as tall as it is wide, and two columns separate the scenes."""
    return scene_count * (2 * rows + 2) - 2
