"""Snapshots that detect changes to an `nn.Module`, for invalidating whatever was derived from it.

A fused kernel, a CUDA graph and a cached matrix all replace the module's Python code. They are valid only while the
module is as it was when they were derived, and only if it runs no code that was attached from outside.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

PLAIN_TENSOR_TYPES = (Tensor, nn.Parameter)
ENTRY_POINTS = ("forward", "encode", "predictor", "rollout", "get_smoothing_fn")
_CALL_METHODS = ("__call__", "_call_impl", "__getattr__", "__iter__")
_HOOK_REGISTRIES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LIBRARY_PACKAGES = ("torch", "engine")
_END = (object(),)
_get_tensor_metadata = attrgetter("__class__", "dtype", "shape", "requires_grad")


class ModuleSnapshot:
    """The structure of `root`: its submodules, attributes, hooks, tensor metadata and the code that it would run.

    `child_names` restricts the snapshot to those children and their descendants, and `entry_points` names the methods
    of `root` from which code is traced. In its descendants, those are `ENTRY_POINTS` and `child_methods`. Tensor values
    are not included: see `TensorSnapshot`.

    `has_custom_code` is True if running the module involves a hook, a patched method or function, or a tensor
    subclass. Such code may have side effects and hidden state, so nothing may run in its place.
    """

    def __init__(
        self,
        root: nn.Module,
        child_names: Sequence[str] | None = None,
        entry_points: Sequence[str] = ENTRY_POINTS,
        child_methods: Sequence[str] = (),
    ) -> None:
        children = [child for name, child in root.named_children() if child_names is None or name in child_names]
        self._root = weakref.ref(root)  # so that a cache keyed weakly by `root` can hold this snapshot
        self._descendants = [module for child in children for module in child.modules()]
        modules = [root, *self._descendants]
        self._types = list(map(type, modules))

        namespaces = [
            namespace
            for module in modules
            for namespace in (vars(module), module._modules, module._parameters, module._buffers)
        ]
        self._value_views = [namespace.values() for namespace in namespaces if namespace]
        self._values = list(chain(*self._value_views, _END))
        hook_registries = [getattr(module, name) for module in modules for name in _HOOK_REGISTRIES]
        hook_registries += [getattr(nn.modules.module, f"_global{name}") for name in _HOOK_REGISTRIES]
        self._containers = hook_registries + [namespace for namespace in namespaces if not namespace]
        self._container_sizes = list(map(len, self._containers))

        tensors = [value for value in self._values if isinstance(value, Tensor)]
        self.tensors = list(filter(is_plain_tensor, tensors))
        self._tensor_metadata = list(map(_get_tensor_metadata, self.tensors))
        self._tensor_addresses = list(map(Tensor.data_ptr, self.tensors))

        code = _CodeTrace()
        code.add_module(root, entry_points)
        for module in self._descendants:
            code.add_module(module, (*ENTRY_POINTS, *child_methods))
        self._binding_owners = [owner for owner, _ in code.bindings]
        self._binding_names = [name for _, name in code.bindings]
        self.bindings = list(code.bindings.values())  # the methods, code objects and globals that running it uses
        self.has_custom_code = code.is_patched or any(hook_registries) or len(self.tensors) < len(tensors)

    def is_current(self) -> bool:
        """Whether the module is unchanged. This runs before every kernel call, so all its loops are in C."""
        return (
            all(map(is_, chain(*self._value_views, _END), self._values))
            and list(map(len, self._containers)) == self._container_sizes
            and [type(self._root()), *map(type, self._descendants)] == self._types
            and list(map(_get_tensor_metadata, self.tensors)) == self._tensor_metadata
            and list(map(Tensor.data_ptr, self.tensors)) == self._tensor_addresses
            and all(map(is_, self._read_bindings(), self.bindings))
        )

    def _read_bindings(self) -> Iterator[object]:
        return map(getattr, self._binding_owners, self._binding_names, repeat(None))


class TensorSnapshot:
    """The values of `tensors`, for detecting in-place writes.

    CPU tensors are compared by value. Reading a GPU tensor would synchronize the device, so its version counter is
    compared instead, which writes through `.data` do not increment.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._cpu_tensors = [tensor for tensor in tensors if tensor.is_cpu]
        self._cpu_copies = [tensor.detach().clone() for tensor in self._cpu_tensors]
        self._gpu_tensors = [tensor for tensor in tensors if not tensor.is_cpu and not tensor.is_inference()]
        self._gpu_versions = self._read_versions()

    def is_current(self) -> bool:
        """Whether no tensor has been written to."""
        return self._read_versions() == self._gpu_versions and all(
            map(torch.equal, self._cpu_tensors, self._cpu_copies)
        )

    def _read_versions(self) -> list[int]:
        return [tensor._version for tensor in self._gpu_tensors]


_clean_snapshots: weakref.WeakKeyDictionary[nn.Module, ModuleSnapshot] = weakref.WeakKeyDictionary()


def has_custom_code(module: nn.Module) -> bool:
    """`ModuleSnapshot(module).has_custom_code`, without a new snapshot while `module` is unchanged."""
    snapshot = _clean_snapshots.pop(module, None)
    if snapshot is None or not snapshot.is_current():
        snapshot = ModuleSnapshot(module)
    if not snapshot.has_custom_code:  # a patch may refer to `module`, and a cached one would keep it alive
        _clean_snapshots[module] = snapshot
    return snapshot.has_custom_code


def is_plain_tensor(value: object) -> bool:
    """Whether `value` is dense memory with standard semantics: no subclass, sparse layout or `torch.func` wrapper."""
    return (
        isinstance(value, Tensor)
        and type(value) in PLAIN_TENSOR_TYPES
        and value.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


class _CodeTrace:
    """The methods and globals that running some modules refers to, found by following the names in their bytecode.

    A patch may precede the first snapshot, so comparing with earlier values cannot detect it. Instead, each function
    of PyTorch and of the engine is checked to be bound where it was defined.
    """

    def __init__(self) -> None:
        self.bindings: dict[tuple[Any, str], object] = {}  # (class, Python module or function; attribute name): value
        self.is_patched = False
        self._referenced_names: dict[tuple[type, Sequence[str]], set[str]] = {}

    def add_module(self, module: nn.Module, entry_points: Sequence[str]) -> None:
        key = (type(module), entry_points)
        if key not in self._referenced_names:
            self._referenced_names[key] = self._add_class(*key)
        overridden_names = self._referenced_names[key] & vars(module).keys()
        has_instance_patch = any(callable(getattr(type(module), name, None)) for name in overridden_names)
        self.is_patched |= has_instance_patch or module._compiled_call_impl is not None

    def _add_class(self, module_class: type, entry_points: Sequence[str]) -> set[str]:
        visited_names: set[str] = set()
        pending_names = [*entry_points, *_CALL_METHODS]
        while pending_names:
            name = pending_names.pop()
            owner = _find_owner(module_class, name)
            if name in visited_names or owner is None:
                continue
            visited_names.add(name)
            value = getattr(module_class, name)
            if value is not getattr(module_class, name):  # a descriptor that makes a new object on each access
                continue
            self.bindings[module_class, name] = value
            function = _unwrap_function(value)
            if callable(function) and _is_library_name(owner.__module__):
                self.is_patched |= not _is_original_method(function, owner, name)
            if isinstance(function, FunctionType) and owner is not nn.Module:
                pending_names += self._add_function(function)
        return visited_names

    def _add_function(self, function: FunctionType) -> set[str]:
        """Record the globals of `function`, and return all the names that it refers to."""
        names = set(_iterate_names(function.__code__))
        self.bindings[function, "__code__"] = function.__code__
        defining_module = sys.modules.get(function.__globals__.get("__name__", ""))
        if defining_module is not None:
            self._add_globals(defining_module, names)
        if any(function.__globals__.get(name) is nn.functional for name in names):
            self._add_globals(nn.functional, names)
        return names

    def _add_globals(self, python_module: Any, names: Iterable[str]) -> None:
        for name in vars(python_module).keys() & names:
            if (python_module, name) in self.bindings:
                continue
            value = self.bindings[python_module, name] = getattr(python_module, name)
            if callable(value) and _is_library_name(python_module.__name__):
                self.is_patched |= not _is_original_global(value, name)
            if isinstance(value, FunctionType) and _get_defining_module_name(value).startswith("engine."):
                self._add_function(value)


def _find_owner(module_class: type, name: str) -> type | None:
    """The class that defines `name`. Undoing a patch by assignment leaves an inherited method in a subclass."""
    owners = [base for base in module_class.__mro__ if name in vars(base)]
    return next((base for base in reversed(owners) if vars(base)[name] is vars(owners[0])[name]), None)


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _unwrap_function(value: Any) -> Any:
    """The function behind a property, or behind PyTorch's own decorators such as `torch.no_grad`."""
    if isinstance(value, property):
        value = value.fget
    while hasattr(value, "__wrapped__") and _get_defining_module_name(value).startswith("torch."):
        value = value.__wrapped__
    return value


def _get_defining_module_name(function: object) -> str:
    """Unlike `__module__`, this is not copied by `functools.wraps`."""
    return function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""


def _is_library_name(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARY_PACKAGES


def _is_original_method(function: object, owner: type, name: str) -> bool:
    if not isinstance(function, FunctionType) or _get_defining_module_name(function) != owner.__module__:
        return False
    # nn.Module defines `__call__` and `forward` under other names.
    return owner is nn.Module or function.__code__.co_qualname == f"{owner.__qualname__}.{name}"


def _is_original_global(value: object, name: str) -> bool:
    if getattr(value, "__name__", None) != name:
        return False
    is_defined_by_library = _is_library_name(_get_defining_module_name(value))
    return is_defined_by_library or isinstance(value, (BuiltinFunctionType, type))
