"""The `lab` command: its subcommands, and how it ends when something goes wrong."""

import atexit
import os
import sys
import textwrap
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from engine import __version__
from lab_console.cli.wrapping import print_text

# A module of this package for each command, in the order of `lab --help`.
COMMAND_MODULES = (
    "tui",
    "plan",
    "field",
    "train",
    "evaluate",
    "compare",
    "diagnose",
    "adapt",
    "envs",
    "collect",
    "data",
    "reproduce",
    "report",
    "sweep",
    "bench",
    "doctor",
    "explain",
    "runs",
)

# Plain help, since rich alone takes longer to load than all the rest.
app = typer.Typer(name="lab", rich_markup_mode=None, pretty_exceptions_enable=False)
for module_name in COMMAND_MODULES:
    command_app = import_module(f"lab_console.cli.{module_name}").app
    for command in command_app.registered_commands:
        command.short_help = command.callback.__doc__.partition("\n")[0]  # by default it is cut to one line
    app.add_typer(command_app)


@app.callback(invoke_without_command=True, epilog="Example: lab plan --door 0.8")
def lab(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Two Rooms Lab: train a JEPA world model, plan with it, then move the door."""
    if version or context.invoked_subcommand is None:
        print(f"two-rooms-lab {__version__}" if version else context.get_help())
        raise typer.Exit


def program() -> None:
    """`main`, in a process of its own. That ends without the half second which Python takes to dismantle torch."""
    exit_codes: list[int] = []
    atexit.register(lambda: exit_codes and os._exit(exit_codes[0]))  # the first to be registered runs last
    try:
        main()
    except SystemExit as exit_request:
        if isinstance(exit_request.code, int):
            exit_codes.append(exit_request.code)
        raise


def main() -> NoReturn:
    """Run the command line. A user's error becomes one line and exit status 2."""
    # Typer has no setting for this, and would split `--env` and `cem-reduced` across two lines of help.
    textwrap.TextWrapper.wordsep_re = textwrap.TextWrapper.wordsep_simple_re
    try:
        status = app(prog_name="lab", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        _exit_with_error(error.format_message())
    except BrokenPipeError:
        os._exit(1)  # Python would try to flush again on its way out, and complain
    except Exception as error:
        from engine.runs.failures import format_error, is_user_error  # not at the top, where it would slow `--help`

        if is_user_error(error):
            _exit_with_error(format_error(error))
        raise
    sys.exit(status or 0)


def _exit_with_error(message: str) -> NoReturn:
    print_text(f"lab: {' '.join(message.splitlines())}", stderr=True)
    sys.exit(2)
