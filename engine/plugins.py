"""Users' own cost functions, planners, losses, models and environments, named as `file.py:Name`.

The modules of a plug-in's directory are imported into a private package, from the bytes that were read and hashed when
the plug-in was loaded. Equally named modules of two directories therefore never mix, and no cached bytecode runs.
"""

import builtins
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import source_from_cache
from itertools import count
from pathlib import Path
from threading import RLock
from types import FrameType, ModuleType
from typing import Any

from engine.errors import InputError, make_unknown_name_error
from engine.files import expand_user
from engine.sources import SourceFile, Sources, get_module_name, is_installed, read_module_sources, read_plugin_sources

PACKAGE_PREFIX = "lab_plugin_"
SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/", "/etc/")

_load_lock = RLock()
_package_indices = count()
_packages: dict[str, "_PluginPackage"] = {}  # by package name, oldest first
_external_digests: dict[str, tuple[Path, str]] = {}  # of the modules from sys.path that plug-ins have imported


def is_plugin(name: str) -> bool:
    """Whether `name` has the form `file.py:Name`."""
    return ".py:" in name


def split_plugin(name: str) -> tuple[Path, str]:
    """The file and the attribute of `file.py:Name`."""
    file, _, attribute = name.rpartition(":")
    return expand_user(file), attribute


def read_sources(name: str) -> Sources:
    """The modules behind a `file.py:Name` or a Gymnasium `module:Id`. This runs none of them."""
    if is_plugin(name):
        return read_plugin_sources(split_plugin(name)[0])
    return read_module_sources(name.partition(":")[0])


def load_plugin(name: str) -> Any:
    """Return the attribute that `file.py:Name` names. The file runs again if it or a module that it imports changed.

    `name` must come from the user. One that was read from a stored file must pass `engine.trust` first.
    """
    path, attribute = split_plugin(name)
    sources = read_plugin_sources(path)
    with _load_lock:
        package = _get_package(path.resolve().parent, sources)
        try:
            module = import_module(f"{package.name}.{get_module_name(path.resolve())}")
        except Exception as error:
            raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    members = vars(module)
    if attribute not in members:
        own_names = [key for key, value in members.items() if getattr(value, "__module__", None) == module.__name__]
        raise make_unknown_name_error(f"name in {path}", attribute, own_names)
    if not callable(members[attribute]):
        raise InputError(f"{name} must be a class or a function")
    return members[attribute]


def list_files_read_by_plugins(names: Iterable[str] | None = None) -> set[Path]:
    """The users' files that were read or imported while these plug-ins ran, or while any did if `names` is None.

    This finds what no reading of the source can: modules with computed names, and data files.
    """
    directories = None if names is None else {split_plugin(name)[0].resolve().parent for name in names}
    packages = [package for package in _packages.values() if directories is None or package.directory in directories]
    paths = {Path(path) for package in packages for path in tuple(package.opened_paths)}
    paths = {Path(source_from_cache(str(path))) if _is_cached_bytecode(path) else path for path in paths}
    return {path for path in paths if not is_installed(path) and path.is_file()}


def is_plugin_frame(frame: FrameType) -> bool:
    """Whether `frame` runs a plug-in or a module beside one."""
    return str(frame.f_globals.get("__name__")).startswith(PACKAGE_PREFIX)


class _PluginPackage(Loader):
    """One version of the modules of one directory."""

    def __init__(self, directory: Path) -> None:
        self.name = f"{PACKAGE_PREFIX}{next(_package_indices)}"
        self.directory = directory
        self.sources = Sources()
        self.opened_paths: set[str] = set()

    def is_consistent_with(self, sources: Sources) -> bool:
        old_modules = (self.sources.local, self.sources.external)
        new_modules = (sources.local, sources.external)
        return all(
            old[name] == new[name]
            for old, new in zip(old_modules, new_modules, strict=True)
            for name in old.keys() & new.keys()
        ) and sources.local_imports.isdisjoint(self.sources.external)

    def add_sources(self, sources: Sources) -> None:
        self.sources.local.update(sources.local)
        self.sources.external.update(sources.external)
        self.sources.local_imports.update(sources.local_imports)

    def find_spec(self, full_name: str) -> ModuleSpec | None:
        name = full_name.partition(".")[2]
        if source := self.sources.local.get(name):
            return ModuleSpec(full_name, self, origin=str(source.path), is_package=source.is_package)
        if not name or any(module_name.startswith(f"{name}.") for module_name in self.sources.local):
            return ModuleSpec(full_name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if source := self.sources.local.get(module.__name__.partition(".")[2]):
            module.__file__ = str(source.path)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(source.content, source.path, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top_name = name.partition(".")[0]
        if level or top_name not in self.sources.local_imports:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{top_name}"]


class _PluginFinder(MetaPathFinder):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = _packages.get(fullname.partition(".")[0])
        return package.find_spec(fullname) if package else None


def _get_package(directory: Path, sources: Sources) -> _PluginPackage:
    """The directory's latest package, so that its plug-ins share classes and state, or a new one after an edit."""
    _install_hooks()
    _unload_changed_modules(sources.external)
    package = next((package for package in reversed(_packages.values()) if package.directory == directory), None)
    if package is None or not package.is_consistent_with(sources):
        package = _PluginPackage(directory)
        _packages[package.name] = package
    package.add_sources(sources)
    return package


def unload_plugins(directory: Path) -> None:
    """Forget the plug-ins below `directory`, which is about to be deleted, so that their memory can be freed."""
    for package in _packages.values():
        if package.directory.is_relative_to(directory):
            for name in [name for name in sys.modules if name.partition(".")[0] == package.name]:
                del sys.modules[name]
            package.sources = Sources()


def _unload_changed_modules(modules: Mapping[str, SourceFile]) -> None:
    digests = {name: (source.path, source.digest) for name, source in modules.items()}
    if any(_external_digests.get(name, digest) != digest for name, digest in digests.items()):
        for name in _external_digests:  # all of them, since any may hold values of the changed one
            sys.modules.pop(name, None)
        _external_digests.clear()
    _external_digests.update(digests)


@cache
def _install_hooks() -> None:
    sys.meta_path.insert(0, _PluginFinder())
    sys.addaudithook(_record_opened_path)


def _record_opened_path(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_plugin_frame(frame):
        frame = frame.f_back
    if frame is not None and (package := _packages.get(frame.f_globals["__name__"].partition(".")[0])):
        path = str(Path(os.fsdecode(arguments[0])).absolute())
        if not path.startswith(SYSTEM_DIRECTORIES):
            package.opened_paths.add(path)


def _is_cached_bytecode(path: Path) -> bool:
    return path.parent.name == "__pycache__" and path.name.endswith(f".{sys.implementation.cache_tag}.pyc")
