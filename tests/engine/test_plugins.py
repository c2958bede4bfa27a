import py_compile
from pathlib import Path

import pytest

from engine.errors import InputError
from engine.plugins import list_files_read_by_plugins, load_plugin
from engine.sources import read_plugin_sources


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return f"{directory}/plugin.py:get_value"


@pytest.mark.parametrize(
    "source",
    [
        "from helper import VALUE\ndef get_value(): return VALUE",
        "def get_value():\n    import helper\n    return helper.VALUE",
        "from . import helper\ndef get_value(): return helper.VALUE",
        "import package.inner as inner\ndef get_value(): return inner.VALUE",
        "import package.inner\ndef get_value(): return package.inner.VALUE",
        "from package import *\ndef get_value(): return inner.VALUE",
        "from plain_directory import module\ndef get_value(): return module.VALUE",
    ],
)
def test_siblings_are_separate_and_reloaded(tmp_path, source):
    files = {
        "plugin.py": source,
        "package/__init__.py": "__all__ = ['inner']",
        "package/inner.py": "from .indirect import VALUE",
        "package/indirect.py": "from helper import VALUE",
        "plain_directory/module.py": "from helper import VALUE",
    }
    names = [write_files(tmp_path / str(value), files | {"helper.py": f"VALUE = {value}"}) for value in (1, 2)]
    functions = [load_plugin(name) for name in names]
    (tmp_path / "1" / "helper.py").write_text("VALUE = 3")
    assert load_plugin(names[0])() == 3
    assert [function() for function in functions] == [1, 2]


def test_plugins_of_one_directory_share_classes(tmp_path):
    name = write_files(tmp_path, {"model.py": "class Model: pass", "plugin.py": "from model import Model as get_value"})
    assert load_plugin(f"{tmp_path}/model.py:Model") is load_plugin(name)


def test_siblings_do_not_shadow_installed_modules(tmp_path):
    shadows = {f"{name}.py": "raise SystemExit" for name in ("json", "numpy", "engine")}
    source = "import json, numpy, engine\ndef get_value(): return json.dumps(numpy.pi > 3)"
    assert load_plugin(write_files(tmp_path, shadows | {"plugin.py": source}))() == "true"


def test_cached_bytecode_never_runs(tmp_path):
    name = write_files(tmp_path, {"plugin.py": "from helper import get_value", "helper.py": "get_value = lambda: 1"})
    py_compile.compile(tmp_path / "helper.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    (tmp_path / "helper.py").write_text("get_value = lambda: 2")
    assert load_plugin(name)() == 2


def test_edited_module_on_sys_path_is_reloaded(tmp_path, monkeypatch):
    name = write_files(tmp_path, {"plugin.py": "from on_path import get_value", "lib/on_path.py": "get_value = int"})
    monkeypatch.syspath_prepend(tmp_path / "lib")
    assert load_plugin(name) is int
    (tmp_path / "lib" / "on_path.py").write_text("get_value = float")
    assert load_plugin(name) is float


def test_sources_follow_imports_without_running_them(tmp_path, monkeypatch):
    files = {
        "plugin.py": "import numpy, os, absent\ndef f():\n    import helper\n    importlib.import_module('named')",
        "helper.py": "raise SystemExit\nfrom library.first import x",
        "unused.py": "",
        "lib/named.py": "",
        "lib/library/__init__.py": "raise SystemExit",
        "lib/library/first.py": "from . import second",
        "lib/library/second.py": "",
        "lib/library/unused.py": "",
    }
    write_files(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    sources = read_plugin_sources(tmp_path / "plugin.py")
    assert set(sources.get_digests()) == {tmp_path / name for name in files if "unused" not in name}
    assert sources.libraries == {"numpy"}


def test_files_read_at_run_time_are_listed(tmp_path, monkeypatch):
    source = f"def get_value():\n    __import__('com' + 'puted')\n    open({str(tmp_path / 'data')!r}).close()"
    name = write_files(tmp_path, {"plugin.py": source, "lib/computed.py": "import wave", "data": "", "other": ""})
    monkeypatch.syspath_prepend(tmp_path / "lib")
    load_plugin(name)()
    (tmp_path / "other").read_text()
    assert list_files_read_by_plugins([name]) == {tmp_path / "lib" / "computed.py", tmp_path / "data"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def get_valeu(): pass", "did you mean 'get_valeu'"),
        ("get_value = 3", "must be a class or a function"),
        ("def (", "failed to load: SyntaxError"),
        ("import absent", "No module named 'absent'"),
    ],
)
def test_invalid_plugin_names_the_cause(tmp_path, source, cause):
    with pytest.raises(InputError, match=cause):
        load_plugin(write_files(tmp_path, {"plugin.py": source}))


def test_special_file_is_refused(tmp_path):
    (tmp_path / "plugin.py").symlink_to(Path("/dev/null"))
    with pytest.raises(InputError, match="not a regular file"):
        load_plugin(f"{tmp_path}/plugin.py:get_value")
