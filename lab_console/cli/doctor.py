"""`lab doctor`."""

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from lab_console.cli.options import Device, Json
from lab_console.cli.wrapping import print_text

if TYPE_CHECKING:
    from lab_console.draw.capabilities import TerminalCapabilities

app = typer.Typer()

LIBRARIES = ("torch", "numpy", "scikit-fmm", "textual", "distributed")
COLOR_DESCRIPTIONS = {2**24: "true color", 256: "256 colors", 16: "16 colors", 0: "no color"}


@app.command(epilog="Example: lab doctor")
def doctor(device: Device = "auto", as_json: Json = False) -> None:
    """Report the devices, versions, fast path and terminal that the lab finds here."""
    from lab_console.cli.output import print_json

    system_info = collect_system_info(device)
    if as_json:
        print_json(system_info)
    else:
        print_text("\n".join(format_system_info(system_info)))


def collect_system_info(device_name: str) -> dict[str, Any]:
    """What `lab doctor --json` prints."""
    import platform
    from importlib.metadata import version

    import psutil
    import torch

    from engine import __version__
    from engine.card import BUNDLED_PREFIX, list_bundled_models
    from engine.devices import find_device, has_bfloat16
    from engine.models.checkpoint import load_checkpoint
    from engine.models.dispatch import get_backend_name
    from engine.runs.gpus import list_gpus
    from lab_console.cli.output import get_console
    from lab_console.draw.capabilities import TerminalCapabilities

    device = find_device(device_name)
    console = get_console()
    capabilities = TerminalCapabilities.from_console(console)
    gpus = list_gpus()
    advice = list(_iter_terminal_advice(capabilities, console.width, console.height))
    if gpus and not torch.cuda.device_count():
        remedy = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
        advice.insert(0, f"PyTorch cannot use this machine's GPUs: {remedy}.")
    return {
        "versions": {
            "two-rooms-lab": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in LIBRARIES},
            "cuda": torch.version.cuda,
        },
        "device": str(device),
        "bfloat16": has_bfloat16(device),
        "cpu": {
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "free_bytes": psutil.virtual_memory().available,
        },
        "gpus": gpus,
        "fast_path": {
            name: get_backend_name(load_checkpoint(BUNDLED_PREFIX + name, device).model)
            for name in list_bundled_models()
        },
        "terminal": {
            "attached": sys.stdout.isatty(),
            "columns": console.width,
            "rows": console.height,
            "term": os.environ.get("TERM"),
            "colours": capabilities.color_count,
            "unicode": not capabilities.ascii,
        },
        "advice": advice,
    }


def _iter_terminal_advice(capabilities: "TerminalCapabilities", columns: int, rows: int) -> Iterator[str]:
    if capabilities.ascii:
        yield "The locale is not UTF-8, so drawings are ASCII: export LC_ALL=C.UTF-8 for finer ones."
    if capabilities.color_count in (16, 256):
        yield "If your terminal has true color, export COLORTERM=truecolor: SSH does not pass it on."
    if columns < 80 or rows < 24:
        yield "The TUI needs 80 columns and 24 rows."


def format_system_info(system_info: dict[str, Any]) -> list[str]:
    """The result of `collect_system_info` as labeled lines."""
    from lab_console.formatting.runs import format_gpu_usage
    from lab_console.formatting.tables import format_table

    cpu = system_info["cpu"]
    terminal = system_info["terminal"]
    features = f"{COLOR_DESCRIPTIONS[terminal['colours']]}, {'Unicode' if terminal['unicode'] else 'ASCII'}"
    sections = {
        "versions": [f"{name} {version}" for name, version in system_info["versions"].items() if version],
        "device": [f"{system_info['device']}, {'with' if system_info['bfloat16'] else 'without'} native bfloat16"],
        "cpu": [f"{cpu['instructions']}, threads: {cpu['threads']}, {cpu['free_bytes'] / 1e9:.1f} GB free"],
        "gpus": [f"{gpu.index} {gpu.name}: {format_gpu_usage(gpu)}" for gpu in system_info["gpus"]] or ["none"],
        "fast path": [f"{name}: {backend}" for name, backend in system_info["fast_path"].items()],
        "terminal": [f"{terminal['columns']}x{terminal['rows']}, {features}" if terminal["attached"] else "none"],
        "advice": system_info["advice"],
    }
    rows = [("" if index else label, line) for label, lines in sections.items() for index, line in enumerate(lines)]
    return format_table(rows[0], rows[1:], "<<")
