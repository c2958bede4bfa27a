"""The registry of benchmark sections. Importing it loads no torch, since `lab --help` lists the sections."""

import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from engine.errors import InputError

if TYPE_CHECKING:
    import torch

    from lab_console.bench.measurement import Measurement


class Section(NamedTuple):
    """What a section's module needs."""

    in_process: bool = False  # whether it uses the device from this process, so that its GPU memory can be measured
    required_modules: tuple[str, ...] = ()


SECTIONS = {
    "plans": Section(in_process=True),
    "wavefront": Section(in_process=True),
    "learning": Section(in_process=True),
    "peer": Section(in_process=True, required_modules=("stable_worldmodel",)),
    "baselines": Section(in_process=True),
    "training": Section(),
    "scaling": Section(in_process=True),
    "grid": Section(in_process=True),
    "commands": Section(),
    "terminal": Section(required_modules=("pyte",)),
    "explainers": Section(required_modules=("pyte",)),
    "sweeps": Section(required_modules=("distributed",)),
    "datasets": Section(required_modules=("h5py",)),
    "environments": Section(required_modules=("mujoco", "gymnasium_robotics")),
}
DEFAULT_SECTIONS = ("plans", "wavefront", "learning")


def check_requirements(names: Iterable[str]) -> None:
    """Raise InputError if one of the sections `names` needs a module that is not installed."""
    from engine.envs.presets.catalog import INSTALL_COMMANDS

    for name in names:
        for module in SECTIONS[name].required_modules:
            if not find_spec(module):
                command = INSTALL_COMMANDS.get(module, f"pip install {module}")
                raise InputError(f"the {name} section needs {module}: {command}")


def run_section(name: str, device: "torch.device") -> "Iterator[Measurement]":
    """Yield each row as it is measured. The sections from `terminal` on ignore `device`."""
    import torch

    from lab_console.bench.measurement import Measurement

    measures_gpu_memory = device.type == "cuda" and SECTIONS[name].in_process
    if measures_gpu_memory:
        torch.cuda.reset_peak_memory_stats(device)
    with warnings.catch_warnings(action="ignore"):  # stable-worldmodel warns of each environment that it cannot load
        module = import_module(f"lab_console.bench.{name}")
    yield from module.run_benchmarks(device)
    if measures_gpu_memory:
        peak_megabytes = torch.cuda.max_memory_allocated(device) / 2**20
        yield Measurement("peak GPU memory", peak_megabytes, "MB", note="baselines included")
