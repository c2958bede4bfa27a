"""One `lab` command in a new process: its time, including imports and compilation, and its peak memory."""

import json
import os
import subprocess
import sys
from time import perf_counter
from typing import Any, NamedTuple

# A child inherits its parent's peak resident size, so the command is started from a small intermediate process.
PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; status = subprocess.run(sys.argv[1:]).returncode;"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)
MAXRSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


class CommandResult(NamedTuple):
    """The cost of one command, and its `--json` output."""

    seconds: float
    peak_megabytes: int
    output: Any


def run_command(*arguments: object, **environment: str) -> CommandResult:
    """Run `lab` with `arguments` and `--json`, with `environment` added to this process's."""
    words = [*map(str, arguments), "--json"]
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, sys.executable, "-m", "lab_console", *words]
    start = perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    seconds = perf_counter() - start
    if process.returncode:
        raise RuntimeError(f"lab {' '.join(words)} exited with status {process.returncode}:\n{process.stderr}")
    json_line, peak_memory = process.stdout.splitlines()
    return CommandResult(seconds, int(peak_memory) // MAXRSS_UNITS_PER_MEGABYTE, json.loads(json_line))
