"""`lab data`: describe and check a dataset."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from engine.errors import InputError
from lab_console.cli import options

if TYPE_CHECKING:
    from engine.action_space import ActionSpace
    from engine.data.episodes import EpisodeDataset
    from engine.data.summary import DatasetSummary

FRAME_COLUMNS = 26  # the least width of one frame of the filmstrip
MAX_FILMSTRIP_FRAMES = 6

app = Typer()


@app.command("data", epilog="Example: lab data recordings.npz")
def show_dataset(
    path: Annotated[Path, Argument(metavar="DATA", help="HDF5, Lance, Minari, .npz, or what lab collect wrote.")],
    frames_key: Annotated[str | None, Option(metavar="KEY", help="The array that holds the frames.")] = None,
    actions_key: Annotated[str | None, Option(metavar="KEY", help="The array that holds the actions.")] = None,
    episode: Annotated[int, Option(min=0, help="The episode that the filmstrip shows.")] = 0,
    ascii: options.Ascii = False,
    as_json: options.Json = False,
) -> None:
    """Show what a dataset holds, and check it."""
    from engine.data.readers import open_dataset
    from engine.data.summary import summarize_dataset
    from lab_console.cli.output import print_json, print_lines

    dataset = open_dataset(path, frames_key, actions_key)
    if episode >= len(dataset.episode_lengths):
        raise InputError(f"--episode must be below {len(dataset.episode_lengths)}, the episode count, not {episode}")
    summary = summarize_dataset(dataset)
    if as_json:
        print_json(summary)
    else:
        print_lines([*_format_contents(summary), ""], ascii)
        _print_filmstrip(dataset, episode, ascii)
        print_lines(["", *_format_checks(summary)], ascii)
    for check in summary.checks:
        if check.status == "failed":
            raise InputError(f"{dataset.path}: {check.message}")


def _format_contents(summary: "DatasetSummary") -> list[str]:
    lengths = summary.episode_length
    length_text = f"{lengths['min']:,}"
    if lengths["min"] != lengths["max"]:
        length_text += f" to {lengths['max']:,} (median {lengths['median']:,})"
    fields = {
        "dataset": f"{summary.path} ({summary.format})",
        "episodes": f"{summary.episodes:,}, each of {length_text} frames",
        "frames": f"{summary.frames:,} of {'×'.join(map(str, summary.frame_shape))}, {summary.dtype}",
        "actions": f"size {summary.action_size}, from {_format_bounds(summary.action_range)}",
        "neutral": _format_vector(summary.neutral_action),
    }
    if _format_bounds(summary.action_bounds) != _format_bounds(summary.action_range):
        fields["clipped"] = f"by the environment, from {_format_bounds(summary.action_bounds)}"
    if summary.env:
        fields["env"] = summary.env
    return [f"{name:<10}{value}" for name, value in fields.items()]


def _format_checks(summary: "DatasetSummary") -> list[str]:
    lines = [f"{check.name:<18}{check.status:<14}{check.message}" for check in summary.checks]
    return [f"Checks on {summary.sampled_frames:,} frames", *lines]


def _format_bounds(bounds: "ActionSpace") -> str:
    return f"{_format_vector(bounds.low)} to {_format_vector(bounds.high)}"


def _format_vector(values: tuple[float, ...]) -> str:
    return f"[{', '.join(f'{value:.3g}' for value in values)}]"


def _print_filmstrip(dataset: "EpisodeDataset", episode_index: int, ascii: bool) -> None:
    import numpy as np

    from engine.data.summary import read_filmstrip
    from engine.envs.frames import convert_to_rgb
    from lab_console.cli.output import get_console
    from lab_console.draw.capabilities import TerminalCapabilities
    from lab_console.draw.cells import draw_side_by_side
    from lab_console.draw.scene import Scene

    console = get_console()
    max_count = min(max((console.width + 2) // FRAME_COLUMNS, 1), MAX_FILMSTRIP_FRAMES)
    steps, frames = read_filmstrip(dataset, episode_index, max_count)
    frames = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
    low = min(float(frames.min()), 0)
    images = convert_to_rgb(frames, (low, max(float(frames.max()), low + 1e-6)))
    scenes = [
        Scene.from_image(image, title=f"episode {episode_index}, step {step}")
        for step, image in zip(steps, images, strict=True)
    ]
    frame_columns = min((console.width + 2) // len(scenes) - 2, 2 * FRAME_COLUMNS)
    height, width, _ = dataset.frame_shape
    rows = 1 + min(max(frame_columns * height // (2 * width), 1), FRAME_COLUMNS)
    capabilities = TerminalCapabilities.from_console(console, ascii)
    console.print(draw_side_by_side(scenes, len(scenes) * (frame_columns + 2) - 2, rows, capabilities), crop=True)
