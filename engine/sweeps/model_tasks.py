"""Tasks that train a model or use one. The user's files that they name become their inputs."""

import os
from pathlib import Path
from typing import Any

import tomli_w

from engine.card import BUNDLED_PREFIX, MODEL_FILE, SIMULATOR, find_checkpoint, is_simulator, parse_model_name
from engine.entry_points import EVAL_TASK, TRAIN_TASK
from engine.envs.presets.catalog import FILE_ARGUMENTS, PRESETS
from engine.envs.spec import EnvSpec, resolve_env
from engine.files import expand_user, read_toml
from engine.plugins import is_plugin, read_sources, split_plugin
from engine.settings import EvalSettings, TrainSettings
from engine.sources import Sources
from engine.sweeps.task import FileInput, SweepTask

CHECKPOINT_SUFFIX = ".safetensors"
DATASET_LIBRARIES = ("h5py", "pylance", "minari", "pillow")
ENV_LIBRARIES = ("gymnasium", "mujoco", "pygame")  # that a registered Gymnasium id may use


class TaskInputs:
    """Gathers a task's inputs. Each `add_` method takes what the user named, and returns its name on the worker."""

    def __init__(self) -> None:
        self.inputs: dict[str, SweepTask | FileInput | bytes] = {}
        self.external_modules: dict[str, dict[str, str]] = {}
        self.libraries: set[str] = set()
        self.model_plugin: str | None = None
        self._plugin_directories: dict[Path, Path] = {}  # plug-ins of one directory share one on the worker too

    def make_task(self, function: str, arguments: dict[str, Any], suffix: str) -> SweepTask:
        """The task that calls `function` with these inputs."""
        libraries = frozenset(self.libraries)
        return SweepTask(function, arguments, self.inputs, suffix, self.external_modules, libraries, self.model_plugin)

    def add_file(self, path: Path) -> str:
        """A file or a directory."""
        file = FileInput.from_path(path)
        name = f"{file.fingerprint[:8]}/{path.resolve().name}"
        self.inputs[name] = file
        return name

    def add_room(self, name: str) -> str:
        """A room file; a bundled room or a maze needs no input."""
        path = expand_user(name)
        return self.add_file(path) if path.is_absolute() or path.suffix else name

    def add_plugin(self, name: str) -> str:
        """A `file.py:Name` with the modules beside it that it imports. A built-in name needs no input."""
        if not is_plugin(name):
            return name
        path, attribute = split_plugin(name)
        path = path.resolve()
        sources = read_sources(name)
        directory = self._plugin_directories.setdefault(path.parent, Path(sources.get_digests()[path][:8]))
        if any(other != path.parent and value == directory for other, value in self._plugin_directories.items()):
            directory = directory.with_suffix(f".{len(self._plugin_directories)}")  # an equal file, other siblings
            self._plugin_directories[path.parent] = directory
        return self._add_code(f"{directory / path.name}:{attribute}", sources, path.parent, directory)

    def add_model(self, model: SweepTask | str) -> str:
        """A MODEL, or the task whose result is the checkpoint."""
        if isinstance(model, SweepTask):
            self.inputs[MODEL_FILE] = model
            self.model_plugin = model.model_plugin
        elif is_simulator(model):
            return BUNDLED_PREFIX + SIMULATOR
        else:
            checkpoint_name, self.model_plugin = parse_model_name(model)
            self.inputs[MODEL_FILE] = FileInput.from_path(find_checkpoint(checkpoint_name))
        return f"{MODEL_FILE}@{self.add_plugin(self.model_plugin)}" if self.model_plugin else MODEL_FILE

    def add_env(self, name: str) -> str:
        """An environment with its TOML file, code and data files, which keep their relative locations."""
        spec = resolve_env(name)
        self.libraries.update(PRESETS[spec.preset].modules if spec.preset else ENV_LIBRARIES)
        is_toml = name.lower().endswith(".toml")
        if ":" in spec.env and not is_plugin(spec.env):
            self._add_code(spec.env, read_sources(spec.env), Path(), Path())
        return self._add_env_file(spec) if is_toml else self.add_plugin(name)

    def _add_env_file(self, spec: EnvSpec) -> str:
        config_path, *other_paths = (path.parent.resolve() / path.name for path in spec.files)
        plugin_path = split_plugin(spec.env)[0].resolve() if is_plugin(spec.env) else None
        root = Path(os.path.commonpath([path.parent for path in (config_path, *other_paths, plugin_path) if path]))
        directory = Path("env")

        def add_data_file(name: str) -> str:
            path = Path(name).parent.resolve() / Path(name).name
            self.inputs[str(directory / path.relative_to(root))] = FileInput.from_path(path)
            return os.path.relpath(path, config_path.parent)

        config = read_toml(config_path)  # it is rewritten, since its paths may be absolute
        config["data_files"] = [add_data_file(name) for name in spec.data_files]
        for key in FILE_ARGUMENTS:
            if spec.preset and key in spec.arguments:
                config["arguments"][key] = add_data_file(str(spec.arguments[key]))
        if plugin_path:
            function_name = split_plugin(spec.env)[1]
            config["env"] = f"{os.path.relpath(plugin_path, config_path.parent)}:{function_name}"
            plugin_name = f"{directory / plugin_path.relative_to(root)}:{function_name}"
            self._add_code(plugin_name, read_sources(spec.env), root, directory)
        config_name = str(directory / config_path.relative_to(root))
        self.inputs[config_name] = tomli_w.dumps(config).encode()
        return config_name

    def _add_code(self, name: str, sources: Sources, root: Path, directory: Path) -> str:
        for source in sources.local.values():
            self.inputs[str(directory / source.path.relative_to(root))] = source.content
        self.external_modules[name] = {module: source.digest for module, source in sources.external.items()}
        self.libraries.update(sources.libraries)
        return name


def make_train_task(settings: TrainSettings) -> SweepTask:
    """A task whose result is a checkpoint."""
    inputs = TaskInputs()
    inputs.model_plugin = settings.model if is_plugin(settings.model) else None
    values = settings.model_dump(mode="json")
    values["model"] = inputs.add_plugin(settings.model)
    values["losses"] = [inputs.add_plugin(name) for name in settings.losses]
    if settings.data:
        values["data"] = inputs.add_file(expand_user(settings.data))
        inputs.libraries.update(DATASET_LIBRARIES)
    if settings.env:
        values["env"] = inputs.add_env(settings.env)
    if settings.room:
        values["room"] = inputs.add_room(settings.room)
    return inputs.make_task(TRAIN_TASK, {"settings": values}, CHECKPOINT_SUFFIX)


def make_eval_task(model: SweepTask | str, settings: EvalSettings) -> SweepTask:
    """A task whose result is the JSON of an `EvaluationResult`."""
    inputs = TaskInputs()
    model_name = inputs.add_model(model)
    values = settings.model_dump(mode="json", exclude_none=True)
    values |= {key: inputs.add_plugin(values[key]) for key in ("measure", "planner") if key in values}
    values["rooms"] = [inputs.add_room(name) for name in settings.rooms]
    if settings.env:
        values["env"] = inputs.add_env(settings.env)
    return inputs.make_task(EVAL_TASK, {"model": model_name, "settings": values}, ".json")


def make_model_task(function: str, model: SweepTask | str, suffix: str, **arguments: Any) -> SweepTask:
    """A task that calls the entry point `function` with `model` as a MODEL, and with `arguments`."""
    inputs = TaskInputs()
    return inputs.make_task(function, {"model": inputs.add_model(model), **arguments}, suffix)
