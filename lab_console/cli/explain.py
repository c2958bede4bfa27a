"""`lab explain`: one subcommand for each explainer, with its controls as options."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from lab_console.cli.options import Ascii, Json
from lab_console.explain import ANALOGY, LIMITS, NAMES, find_explainer
from lab_console.explain.explainer import FRAME_INTERVAL, ControlValues, Explainer, ExplainerFrame

if TYPE_CHECKING:
    from rich.table import Table

    from lab_console.draw.capabilities import TerminalCapabilities

MAX_SAVED_FRAMES = 200
MAX_COLUMNS = 120

Save = Annotated[Path | None, typer.Option("--save", metavar="FILE", help="Save a .png, or the animation as a .gif.")]


class ExplainerGroup(TyperGroup):
    """Builds an explainer's command on demand, because importing an explainer loads NumPy."""

    def list_commands(self, context: Any) -> list[str]:
        return list(NAMES)

    def get_command(self, context: Any, name: str) -> Any:
        return _build_command(name)


app = typer.Typer()
explain_app = typer.Typer(cls=ExplainerGroup, subcommand_metavar="[NAME [OPTIONS]]")
app.add_typer(explain_app, name="explain")


@explain_app.callback(invoke_without_command=True, epilog="Example: lab explain mirror --strips etched")
def explain(context: typer.Context, as_json: Json = False, ascii: Ascii = False) -> None:
    """See why a planner and a ray of light do nearly the same sum."""
    if context.invoked_subcommand is None:
        _print_explainer_list(as_json, ascii)
    else:  # these options may also precede the explainer's name
        context.default_map = {context.invoked_subcommand: {"as_json": as_json, "ascii": ascii}}


def _build_command(name: str) -> Any:
    explainer = find_explainer(name)

    def command(as_json: Json = False, save: Save = None, ascii: Ascii = False, **option_texts: str) -> None:
        values = {control.key: control.parse(option_texts[control.key]) for control in explainer.controls}
        _run_explainer(name, values, as_json, save, ascii)

    # Typer reads options from the signature, so **option_texts is replaced by one parameter for each control.
    control_parameters = [
        Parameter(
            control.key,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=control.format_value(control.default),
            annotation=Annotated[str, typer.Option(f"--{control.name}", metavar="VALUE", help=control.usage)],
        )
        for control in explainer.controls
    ]
    *common_parameters, _ = Signature.from_callable(command).parameters.values()
    command.__signature__ = Signature([*control_parameters, *common_parameters])  # type: ignore[attr-defined]

    example_control = explainer.controls[0]
    example_value = example_control.format_value(example_control.step_value(example_control.default, 1))
    example = f"Example: lab explain {name} --{example_control.name} {example_value}"
    command_app = typer.Typer(add_completion=False, rich_markup_mode=None)
    command_app.command(name, help=f"{explainer.summary}.", short_help=explainer.summary, epilog=example)(command)
    return typer.main.get_command(command_app)


def _print_explainer_list(as_json: bool, ascii: bool) -> None:
    from lab_console.cli.output import get_console, print_json
    from lab_console.draw.capabilities import TerminalCapabilities

    summaries = {name: find_explainer(name).summary for name in NAMES}
    if as_json:
        explainers = [{"name": name, "summary": summary} for name, summary in summaries.items()]
        print_json({"explainers": explainers, "analogy": ANALOGY, "limits": LIMITS})
        return
    console = get_console()
    capabilities = TerminalCapabilities.from_console(console, ascii)
    console.print(capabilities.convert_text(capabilities.spell_symbols(ANALOGY)), "", sep="\n")
    console.print(_build_table(summaries.items(), capabilities))
    console.print("\nWhere the analogy stops", style="bold")
    console.print(_build_table([("-", limit) for limit in LIMITS], capabilities))
    console.print("\nRun one with lab explain NAME, or play with it in lab tui --tab explain.")


def _run_explainer(name: str, values: ControlValues, as_json: bool, save_path: Path | None, ascii: bool) -> None:
    from lab_console.cli.output import print_json
    from lab_console.cli.scenes import check_save_path

    explainer = find_explainer(name)
    check_save_path(save_path)
    resources = {key: value for update in explainer.load_resources() for key, value in update.items()}
    is_animation = save_path is not None and save_path.suffix.lower() == ".gif"
    frames = deque(explainer.iter_frames(**values, **resources), maxlen=None if is_animation else 1)
    if save_path:
        _save_frames(save_path, list(frames))
    if as_json:
        settings = {
            control.name: values[control.key]
            if isinstance(control.default, int | float)
            else control.format_value(values[control.key])
            for control in explainer.controls
        }
        print_json({"name": name, "settings": settings, **frames[-1].metrics})
    else:
        _print_frame(explainer, values, frames[-1], ascii)


def _save_frames(path: Path, frames: Sequence[ExplainerFrame]) -> None:
    from lab_console.cli.output import get_console
    from lab_console.cli.scenes import save_scenes

    stride = math.ceil(len(frames) / MAX_SAVED_FRAMES)
    saved_frames = frames[::-stride][::-1]  # always includes the last frame
    captioned_scenes = [([frame.scene, frame.chart], _format_caption(frame)) for frame in saved_frames]
    save_scenes(path, captioned_scenes, stride * FRAME_INTERVAL)
    get_console(stderr=True).print(f"Saved {path}", soft_wrap=True)


def _print_frame(explainer: Explainer, values: ControlValues, frame: ExplainerFrame, ascii: bool) -> None:
    from lab_console.cli.output import get_console
    from lab_console.draw.capabilities import TerminalCapabilities
    from lab_console.draw.cells import draw_side_by_side

    console = get_console()
    capabilities = TerminalCapabilities.from_console(console, ascii)
    columns = min(console.width, MAX_COLUMNS)
    options = [f"--{control.name}={control.format_value(values[control.key])}" for control in explainer.controls]
    notes = {
        "Shows": explainer.description,
        "Equation": explainer.equation,
        "Try": explainer.suggestion,
        "Method": explainer.method,
        "Options": "  ".join(options),
    }
    console.print(explainer.summary, style="bold")
    console.print(draw_side_by_side([frame.scene, frame.chart], columns, columns // 4, capabilities))
    console.print(*frame.scene.build_legend(capabilities), sep="  ")
    console.print(_build_table(frame.fields.items(), capabilities))
    console.print()
    console.print(_build_table(notes.items(), capabilities))


def _format_caption(frame: ExplainerFrame) -> str:
    """The fields on exactly two lines, so that all frames of an animation have the same height."""
    fields = [f"{label} {value}" for label, value in frame.fields.items()]
    return "\n".join("  ·  ".join(line_fields) or " " for line_fields in (fields[:3], fields[3:]))


def _build_table(rows: Iterable[tuple[str, str]], capabilities: "TerminalCapabilities") -> "Table":
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True, overflow="crop")
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*(capabilities.convert_text(capabilities.spell_symbols(text)) for text in row))
    return table
