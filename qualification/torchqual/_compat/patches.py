"""Changes made to torch from outside, in the parts that run between a graph's cache key and its generated code.

What dynamo runs needs no search: its result is the graph, which the key holds.
"""

import dis
import functools
import itertools
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from unittest.mock import Mock

import torch

from torchqual._compat.probe import Feature, require
from torchqual._util.hashing import hash_file

SEARCHED = re.compile(
    r"torch\.(_C\._nn|_decomp|_export|_functorch|_higher_order_ops|_inductor|_meta_registrations|_prims|_prims_common|"
    r"_refs|_subclasses|_tensor|export|fft|functional|fx|linalg|nn\.functional|special)(\..*)?"
)
IMPORTED_BY_TORCH = {"filelock", "numpy", "optree", "sympy", "tqdm", "triton", "typing_extensions"}
NOT_PATCHERS = {"torch", "torchgen", "functorch", "torchqual", *IMPORTED_BY_TORCH, *sys.stdlib_module_names}
USES_INDUCTORS_INSIDES = re.compile(r"_inductor(\.|\s+import\s+)(?!config\b)")


@dataclass(frozen=True, order=True)
class Patch:
    place: str
    library: str
    """Whose code it is."""
    version: str = ""
    """Only an installed library has one. The user's own code may depend on anything, and no key can hold that."""


def patches() -> set[Patch]:
    require(Feature.CACHE_KEYS)
    found = set(_kernels(frozenset(torch.library._impls), frozenset(torch.ops.loaded_libraries), len(sys.modules)))
    for place, namespace in _namespaces():
        for name, value in list(namespace.items()):
            for library, version in _authors(value):
                found.add(Patch(f"{place}.{name}", library, version))
    for name, module in _searched_modules():
        if name.startswith("torch._inductor."):
            found |= {Patch(f"{name}.{place}", f"{name}.{place}") for place in _rewritten(module)}
    return found


def patchers_sources() -> list[str]:
    """Hashes of the user's files that reach into Inductor. They may change its data in ways that leave no trace."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] != "torchqual"]
    files = {vars(module).get("__file__") for module in modules if type(module) is ModuleType}
    return sorted(filter(None, (_hash_if_it_reaches_inductor(file) for file in files if isinstance(file, str))))


@functools.cache
def _hash_if_it_reaches_inductor(file: str) -> str | None:
    # Inductor's generated modules are among those that were imported, and it names each after its content.
    generated = re.fullmatch(r"c[a-z2-7]{51}\.py", os.path.basename(file))
    if generated or _is_installed(file) or not file.endswith(".py") or not os.path.isfile(file):
        return None
    return hash_file(Path(file)) if USES_INDUCTORS_INSIDES.search(Path(file).read_text(errors="replace")) else None


def _searched_modules() -> Iterator[tuple[str, ModuleType]]:
    """Nobody has patched a module that nobody imported."""
    for name, module in list(sys.modules.items()):
        if SEARCHED.fullmatch(name) and module is not None and ".compile_tasks." not in name:
            yield name, module


def _namespaces() -> Iterator[tuple[str, Any]]:
    operators = {*dir(torch._C._VariableFunctions), *torch.functional.__all__}
    yield "torch", {name: value for name, value in vars(torch).items() if name in operators}
    yield "torch.Tensor", vars(torch.Tensor)
    for name, module in _searched_modules():
        yield name, vars(module)
        yield from ((f"{name}.{kind.__name__}", vars(kind)) for kind in _classes(module))
    yield "aten", vars(torch.ops.aten)
    for packet in list(vars(torch.ops.aten).values()):
        if type(packet) is torch._ops.OpOverloadPacket:
            yield str(packet), vars(packet)
            for overload in list(vars(packet).values()):
                if type(overload) is torch._ops.OpOverload and overload.py_kernels:
                    yield str(overload), overload.py_kernels
    for stage, table in torch._decomp.global_decomposition_table.items():
        yield stage, {key: value for key, value in table.items() if getattr(key, "namespace", None) == "aten"}
    backends = getattr(sys.modules.get("torch._inductor.codegen.common"), "device_codegens", {})
    yield from ((f"{device} back end", vars(backend)) for device, backend in backends.items())


def _classes(module: ModuleType) -> list[type]:
    values = list(vars(module).values())
    return [each for each in values if issubclass(type(each), type) and each.__module__ == module.__name__]


def _authors(value: Any) -> set[tuple[str, str]]:
    """The libraries outside torch whose code runs when this is called, each with its version."""
    kind = type(value)
    if kind is FunctionType:
        return _function_authors(value)
    if kind in (staticmethod, classmethod, MethodType):
        return _authors(value.__func__)
    if kind is property:
        return _authors(value.fget)
    if kind is functools.partial:
        return _authors(value.func)
    if not callable(value):
        return set()
    if issubclass(kind, Mock):
        return {("a mock", "")}
    if issubclass(kind, type):
        return _module_author(value.__module__)
    return _module_author(kind.__module__) | _authors(getattr(value, "__dict__", {}).get("__wrapped__"))


@functools.cache
def _function_authors(function: FunctionType) -> set[tuple[str, str]]:
    """By its globals and those of what it wraps: `functools.wraps` makes `__module__` name the original's."""
    authors, pending, seen = set(), [function], set()
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        module = each.__globals__.get("__name__", "torch")
        authors |= _module_author(module)
        inner = [vars(each).get("__wrapped__")]
        if not module.startswith("torchqual."):  # our watchers hold their listeners, which change nothing
            inner += _cells(each)
        pending += [value for value in inner if type(value) is FunctionType]
    return authors


def _cells(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet filled
            continue


@functools.cache
def _module_author(module: str) -> set[tuple[str, str]]:
    library = str(module).partition(".")[0]
    if library in NOT_PATCHERS or library.startswith(("namedtuple_", "pybind11")):
        return set()
    return {(library, _version(getattr(sys.modules.get(module), "__file__", None) or "", library))}


def _version(file: str, library: str) -> str:
    if not (_is_installed(file) and os.path.isfile(file)):
        return ""
    return f"{getattr(sys.modules.get(library), '__version__', '')} {hash_file(Path(file))}"


def _is_installed(file: str) -> bool:
    return file.startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), *torch.__path__)
    return tuple(os.path.join(folder, "") for folder in folders)


@functools.lru_cache(maxsize=1)
def _kernels(*registrations_so_far: object) -> frozenset[Patch]:
    """Kernels for aten's operators, from Python or C++. The dispatcher knows the file that registered each."""
    dumps = [
        torch._C._dispatch_dump(name) for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    ]
    files = set(re.findall(r"registered at (.+?):\d+", "".join(dumps)))
    built_in = next(file for file in sorted(files) if file.endswith("/RegisterSchema.cpp"))
    sources, package = re.sub(r"(build/)?aten/src/ATen/RegisterSchema.cpp", "", built_in), torch.__path__[0]
    # torch.library's functions register under their own file's name, whoever calls them.
    on_behalf = {file for file in files if file.startswith((f"{package}/library.py", f"{package}/_library/"))}
    foreign = {file for file in files if not file.startswith((f"{package}/", sources))}
    return frozenset(
        {Patch("aten", "a kernel registered for an aten operator") for _ in on_behalf}
        | {Patch("aten", Path(file).stem, _version(file, "")) for file in foreign}
    )


def _rewritten(module: ModuleType) -> Iterator[str]:
    """Templates, and methods swapped for their neighbours, that differ from the module's source."""
    for name, value in list(vars(module).items()):
        if type(value) is str and "\n" in value and name != "__doc__" and _literals(module).get(name, value) != value:
            yield name
    for kind in _classes(module):
        for name, value in list(vars(kind).items()):
            function = value.__func__ if type(value) is staticmethod else value
            is_alias = type(function) is FunctionType and function.__name__ != name
            if is_alias and {f"{kind.__name__}.{name}", function.__qualname__} <= _methods(module):
                yield f"{kind.__name__}.{name}"


@functools.cache
def _literals(module: ModuleType) -> dict[str, object]:
    """The globals that were last assigned a constant."""
    steps = [step for step in dis.get_instructions(_code(module)) if step.opname != "EXTENDED_ARG"]
    before = {store.argval: load for load, store in itertools.pairwise(steps) if store.opname == "STORE_NAME"}
    return {name: load.argval for name, load in before.items() if load.opname == "LOAD_CONST"}


@functools.cache
def _methods(module: ModuleType) -> set[str]:
    """Their qualified names."""
    bodies = [each for each in _code(module).co_consts if isinstance(each, CodeType)]
    return {each.co_qualname for body in bodies for each in body.co_consts if isinstance(each, CodeType)}


def _code(module: Any) -> CodeType:
    return module.__spec__.loader.get_code(module.__name__)
