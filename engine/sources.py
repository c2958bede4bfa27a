"""The source files behind a plug-in and behind the engine itself, found without running any code."""

import ast
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from hashlib import sha256
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path

from engine.errors import InputError
from engine.files import get_asset_path

OWN_PACKAGES = ("engine", "lab_console", "lab_assets")
ENGINE_DIRECTORY = Path(__file__).resolve().parent
MAX_MODULE_BYTES = 200_000_000  # a compiled extension can be large


@dataclass(frozen=True)
class SourceFile:
    """A module's file, as it was when it was read."""

    path: Path
    content: bytes = field(repr=False)

    @cached_property
    def digest(self) -> str:
        return sha256(self.content).hexdigest()

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"


@dataclass(frozen=True)
class Sources:
    """Every module that some code can import, directly or not, and that is not installed. Keys are module names."""

    local: dict[str, SourceFile] = field(default_factory=dict)  # the plug-in, and modules in its directory
    external: dict[str, SourceFile] = field(default_factory=dict)  # found through sys.path, such as PYTHONPATH
    local_imports: set[str] = field(default_factory=set)  # top-level names that `import name` finds in `local`
    libraries: set[str] = field(default_factory=set)  # installed top-level modules, except the standard library

    def get_digests(self) -> dict[Path, str]:
        """The SHA-256 of each file."""
        return {source.path: source.digest for source in (*self.local.values(), *self.external.values())}


def read_plugin_sources(path: Path) -> Sources:
    """Read the plug-in at `path` and follow its imports, also those inside functions.

    An installed module wins over one beside the plug-in, which wins over one elsewhere on sys.path.
    """
    source = _read_source(path)
    source = SourceFile(path.resolve(), source.content)
    walker = _ImportWalker(source.path.parent)
    walker.sources.local[get_module_name(source.path)] = source
    walker.follow_imports(source, package="", is_local=True)
    return walker.sources


def read_module_sources(module_name: str) -> Sources:
    """Read what `import module_name` would run, apart from installed code."""
    walker = _ImportWalker(None)
    walker.add_import(module_name, is_local=False)
    return walker.sources


def get_module_name(path: Path) -> str:
    """The name of a plug-in file among the modules in its directory."""
    return path.stem.replace(".", "-")


def is_installed(path: Path) -> bool:
    """Whether the absolute `path` belongs to Python, to an installed distribution or to the engine."""
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    return any(path.is_relative_to(directory) for directory in _get_installation_directories())


def hash_engine() -> str:
    """A hash of the engine's source and of the bundled rooms, as they are on disk now."""
    digest = sha256()
    for directory, pattern in ((ENGINE_DIRECTORY, "**/*.py"), (get_asset_path("rooms"), "*")):
        for path in sorted(directory.glob(pattern)):
            if not path.name.startswith("."):  # editors' lock files
                digest.update(f"{path.relative_to(directory)}\0".encode() + sha256(path.read_bytes()).digest())
    return digest.hexdigest()


class _ImportWalker:
    def __init__(self, local_directory: Path | None) -> None:
        self.local_directory = local_directory
        self.sources = Sources()

    def follow_imports(self, source: SourceFile, package: str, is_local: bool) -> None:
        if source.path.suffix != ".py":
            return
        for name in _list_imports(source.content):
            if not name.startswith("."):
                self.add_import(name, is_local)
                continue
            try:
                absolute_name = resolve_name(name, f"_.{package}".rstrip(".")).removeprefix("_").lstrip(".")
            except ImportError:  # it reaches beyond the top-level package, and fails when it runs
                continue
            if is_local and self.local_directory:
                self._add_modules(absolute_name.split("."), [self.local_directory], is_local=True)
            elif absolute_name:
                self.add_import(absolute_name, is_local=False)

    def add_import(self, name: str, is_local: bool) -> None:
        parts = name.split(".")
        top_name = parts[0]
        if top_name in OWN_PACKAGES or top_name in sys.stdlib_module_names or top_name == "__main__":
            return
        spec = _find_top_level_spec(top_name)
        locations = [Path(location).resolve() for location in _list_locations(spec)]
        if spec and all(map(is_installed, locations)):
            self.sources.libraries.add(top_name)
            return
        if is_local and self.local_directory:
            is_namespace_package = (self.local_directory / top_name).is_dir() and not (spec and spec.origin)
            if is_namespace_package or _find_module_file(self.local_directory, top_name):
                self.sources.local_imports.add(top_name)
                self._add_modules(parts, [self.local_directory], is_local=True)
                return
        if spec and spec.origin:
            self._add_module(top_name, Path(spec.origin), is_local=False)
        if spec and spec.submodule_search_locations:
            self._add_modules(parts[1:], locations, is_local=False, parent=top_name)

    def _add_modules(self, parts: Sequence[str], directories: Sequence[Path], is_local: bool, parent: str = "") -> None:
        """Add each module on the way to `parts`. The last part may be an attribute instead, or `*`."""
        if not parts or not parts[0]:
            return
        for directory in directories:
            names = [parts[0]]
            if parts[0] == "*":
                names = [path.stem for path in sorted(directory.glob("[!._]*"))] if parent else []
            for name in names:
                full_name = f"{parent}.{name}".lstrip(".")
                if path := _find_module_file(directory, name, allow_extension=not is_local):
                    self._add_module(full_name, path, is_local)
                self._add_modules(parts[1:], [directory / name], is_local, full_name)

    def _add_module(self, name: str, path: Path, is_local: bool) -> None:
        modules = self.sources.local if is_local else self.sources.external
        if name not in modules:
            source = modules[name] = _read_source(path.absolute())
            self.follow_imports(source, name if source.is_package else name.rpartition(".")[0], is_local)


def _read_source(path: Path) -> SourceFile:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"cannot read {path}: it is not a regular file")
        if size > MAX_MODULE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_MODULE_BYTES:,} bytes for a module")
        return SourceFile(path, path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _find_module_file(directory: Path, name: str, allow_extension: bool = False) -> Path | None:
    candidates = [directory / name / "__init__.py", directory / f"{name}.py"]
    if allow_extension:
        candidates += directory.glob(f"{name}.*so")
    return next((path for path in candidates if path.is_file()), None)


def _find_top_level_spec(name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this ignores sys.modules, which may be out of date."""
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


def _list_locations(spec: ModuleSpec | None) -> list[str]:
    if spec and spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec and spec.origin and spec.has_location else []


@lru_cache(maxsize=2048)
def _list_imports(content: bytes) -> tuple[str, ...]:
    """Every name that the source may import as a module. Relative names keep their leading dots."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ()  # running it reports the error
    return tuple(dict.fromkeys(name for node in ast.walk(tree) for name in _iter_imported_names(node)))


def _iter_imported_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        prefix = "." * node.level + (f"{node.module}." if node.module else "")
        yield from (prefix + alias.name for alias in node.names)
    elif isinstance(node, ast.Call) and node.args and isinstance(argument := node.args[0], ast.Constant):
        function_name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if function_name in ("import_module", "__import__") and isinstance(argument.value, str):
            yield from [argument.value] if argument.value.replace(".", "").isidentifier() else []


@cache
def _get_installation_directories() -> list[Path]:
    paths = sysconfig.get_paths()
    directories = [Path(paths[key]) for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    directories += [ENGINE_DIRECTORY, ENGINE_DIRECTORY.with_name("lab_console"), get_asset_path()]
    return [*directories, *(directory.resolve() for directory in directories)]
