"""`lab bench`."""

from typing import TYPE_CHECKING, Annotated

import typer

from engine import __version__
from engine.errors import make_unknown_name_error
from lab_console.bench.sections import DEFAULT_SECTIONS, SECTIONS, check_requirements, run_section
from lab_console.cli.options import Device, Json
from lab_console.cli.wrapping import print_text

if TYPE_CHECKING:
    import torch

    from lab_console.bench.measurement import Measurement

app = typer.Typer()

NAME_WIDTH = 50  # rows are printed before later ones are known, so the columns have fixed widths
VALUE_WIDTH = 13


@app.command(epilog="Example: lab bench wavefront")
def bench(
    sections: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(SECTIONS)}. The default is the first three.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Run every section, which takes over 30 minutes.")] = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Time the lab beside plain PyTorch and other planners.

    Each row is printed as it is measured; with --json, to standard error.
    """
    for name in sections or ():
        if name not in SECTIONS:
            raise make_unknown_name_error("section", name, list(SECTIONS))
    selected_names = [name for name in SECTIONS if full or name in (sections or DEFAULT_SECTIONS)]
    check_requirements(selected_names)

    from engine.devices import find_device
    from lab_console.cli.output import print_json, show_progress

    torch_device = find_device(device)
    hardware = describe_hardware(torch_device)
    print_text(hardware, stderr=as_json)
    results: dict[str, list[Measurement]] = {}
    for section_index, name in enumerate(selected_names):
        print_text(f"\n{format_row(name.capitalize(), 'measured', 'target')}", stderr=as_json)
        results[name] = []
        measurements = run_section(name, torch_device)
        while True:
            # The bar is closed before each row is printed, since it redirects standard output to its own stream.
            with show_progress("sections", len(selected_names), section_index) as update_progress:
                update_progress(note=f"measuring row {len(results[name]) + 1} of {name}")
                measurement = next(measurements, None)
            if measurement is None:
                break
            results[name].append(measurement)
            print_text(format_measurement(measurement), stderr=as_json)
    if as_json:
        print_json({"hardware": hardware, "sections": results})


def describe_hardware(device: "torch.device") -> str:
    """The versions and the processors that a benchmark runs on."""
    import platform

    import torch

    thread_count = torch.get_num_threads()
    threads = "1 thread" if thread_count == 1 else f"{thread_count} threads"
    processors = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {threads}"
    if device.type == "cuda":
        processors = f"{torch.cuda.get_device_name(device)}, {processors}"
    versions = f"Python {platform.python_version()}, PyTorch {torch.__version__}"
    return f"Two Rooms Lab {__version__} on {processors}, {versions}"


def format_measurement(measurement: "Measurement") -> str:
    """One row, with its note on a line below."""
    from lab_console.bench.measurement import format_value

    separator = "" if measurement.unit[0] in "×%" else " "
    value = f"{format_value(measurement.value)}{separator}{measurement.unit}"
    target = "" if measurement.target is None else f"{measurement.target:,g}: {'met' if measurement.met else 'MISSED'}"
    row = format_row(measurement.name, value, target)
    return f"{row}\n    {measurement.note}" if measurement.note else row


def format_row(name: str, value: str, target: str) -> str:
    """The three columns, within 80 characters. A long `name` takes several lines."""
    import textwrap

    *first_lines, last_line = textwrap.wrap(name, NAME_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join([*first_lines, f"{last_line:<{NAME_WIDTH}} {value:>{VALUE_WIDTH}}  {target}".rstrip()])
