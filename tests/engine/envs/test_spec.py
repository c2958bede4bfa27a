import shutil
import subprocess
import sys

import pytest

from engine.envs.spec import EnvSpec, resolve_env
from engine.errors import InputError
from tests.engine.envs.helpers import write_config


def test_preset_defaults_do_not_change_identity(tmp_path):
    path = write_config(tmp_path, "swm-tworoom", max_steps=50, timeout_seconds=5, arguments={"color_seed": 0})
    spec = resolve_env(path)
    assert (spec.identity, spec.preset, spec.files) == ("swm-tworoom", "swm-tworoom", (path,))


def test_each_protocol_setting_changes_identity(tmp_path):
    settings = [
        {},
        {"max_steps": 7},
        {"action_repeat": 2},
        {"arguments": {"image_format": "gray"}},
        {"reset_options": {"goal": [1, 1]}},
        {"keys": {"success": "terminated"}},
    ]
    identities = {resolve_env(write_config(tmp_path, "DotEnv", **values)).identity for values in settings}
    assert len(identities) == len(settings)


def test_band_suffix_equals_band_argument(tmp_path):
    path = write_config(tmp_path, "diverse-maze-large", arguments={"band": [9, 12]})
    assert resolve_env("diverse-maze-large:9-12").identity == resolve_env(path).identity != "diverse-maze-large"


def test_identity_depends_on_content_and_not_on_paths(tmp_path):
    original = tmp_path / "original"
    original.mkdir()
    (original / "world.py").write_text("import physics\nraise SystemExit('resolving must not run this')")
    (original / "physics.py").write_text("GRAVITY = 1")
    (original / "level.txt").write_text("1")
    spec = resolve_env(write_config(original, "world.py:make_env", data_files=["level.txt"]))
    assert [path.name for path in spec.files] == ["env.toml", "world.py", "level.txt"]
    assert spec.env == f"{original / 'world.py'}:make_env"
    assert EnvSpec.model_validate_json(spec.model_dump_json()) == spec

    copy = shutil.copytree(original, tmp_path / "copy")
    identities = [resolve_env(copy / "env.toml").identity]
    assert identities == [spec.identity]
    for name in ("physics.py", "world.py", "level.txt"):
        (copy / name).write_text("2")
        identities.append(resolve_env(copy / "env.toml").identity)
    assert len(set(identities)) == 4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("diverse-mase", "did you mean 'diverse-maze'"),
        ("world.py", "write world.py:make_env"),
        ("missing.py:make_env", "cannot read .*missing.py"),
        ("missing.toml", "cannot read .*missing.toml"),
        ("diverse-maze:9-5", r"band must be .* got \[9, 5\]"),
    ],
)
def test_invalid_name(name, message):
    with pytest.raises(InputError, match=message):
        resolve_env(name)


@pytest.mark.parametrize(
    ("env", "values", "message"),
    [
        ("DotEnv", {"max_step": 5}, "did you mean 'max_steps'"),
        ("DotEnv", {"keys": {"gaol": "target"}}, "did you mean 'goal'"),
        ("DotEnv", {"timeout_seconds": 0}, "timeout_seconds"),
        ("diverse-maze", {"arguments": {"train_layout": 1}}, "did you mean 'train_layouts'"),
        ("diverse-maze", {"keys": {"goal": "target"}}, "takes neither"),
        ("pendulum", {"arguments": {"g": 1}}, "takes no arguments"),
        ("swm-tworoom", {"arguments": {"agent_color": [0, 0, 256]}}, "agent_color"),
    ],
)
def test_invalid_config(tmp_path, env, values, message):
    with pytest.raises(InputError, match=f"env.toml: .*{message}"):
        resolve_env(write_config(tmp_path, env, **values))


def test_resolving_and_collection_import_no_heavy_package():
    program = (
        "import sys, engine.data.collection; from engine.envs.spec import resolve_env; resolve_env('diverse-maze');"
        "assert not {'torch', 'gymnasium', 'mujoco'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
