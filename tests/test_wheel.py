"""The built wheel works outside the checkout, and its requirements agree with the constraints and the hints."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from engine.envs.presets.catalog import INSTALL_COMMANDS
from lab_console.bench.session import READY, PtySession

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_constraints_pin_and_satisfy_every_requirement():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    versions = dict(line.split("==") for line in lines if not line.startswith("#"))
    for texts in PROJECT["dependencies"], *PROJECT["optional-dependencies"].values():
        for requirement in map(Requirement, texts):
            if requirement.name != PROJECT["name"]:
                assert versions[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_install_hints_name_the_packages_of_each_extra():
    for module, extra in {
        "gymnasium": "gym",
        "pygame": "pendulum",
        "stable_worldmodel": "swm",
        "mujoco": "mujoco",
    }.items():
        names = {Requirement(text).name for text in PROJECT["optional-dependencies"][extra]} - {PROJECT["name"]}
        assert names <= set(INSTALL_COMMANDS[module].split())


def test_wheel_runs_outside_the_checkout(tmp_path):
    source, installed, work = (tmp_path / name for name in ("source", "installed", "work"))
    for directory in ("engine", "lab_console", "assets"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    work.mkdir()

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(installed)}
        process = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=work, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--target", installed, *tmp_path.glob("*.whl"))
    shipped, written = (
        {file.relative_to(top) for file in (top / "lab_console").rglob("*.*")} for top in (installed, source)
    )
    assert written <= shipped
    paths = run_python(
        "-c", "import engine.files as f, lab_console as c; print(f.__file__, f.get_asset_path(), c.__file__, sep='|')"
    )
    assert all(Path(path.strip()).is_relative_to(installed) for path in paths.split("|"))

    lab = installed / "bin" / "lab"
    run_python(lab, "train", "vector", "--steps", 10, "--out", "run")
    assert (work / "run" / "model.safetensors").exists()
    assert json.loads(run_python(lab, "eval", "--room", "zigzag", "--trips", 2, "--json"))["reached"] == 2
    assert len(json.loads(run_python(lab, "report", "--json"))["studies"]) >= 12
    with PtySession("tui", cwd=work, PYTHONPATH=str(installed)) as session:
        session.wait_for_text(READY)
