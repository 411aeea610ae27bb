"""A package's generated C++. Each stop tests one pointer, which is null unless a qualification has set it.

So the file that is observed is the file that ships.
"""

import ctypes
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from torchqual._compat.aoti import watch_package_runs
from torchqual._compat.kernels.maps import MARK, GraphObserver, KernelMap, KernelObserver, decode, encode

Call = Callable[..., Any]
POINTER = "torchqual_observer"
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
_RUN = re.compile(r"^void AOTInductorModel::run_impl\(", re.MULTILINE)
_DECLARED = re.compile(r"(?:RAIIAtenTensorHandle|auto&?) (\w+)")
_one_at_a_time = threading.RLock()
_SUPPORT = """extern "C" {
__attribute__((visibility("default"))) void (*%(pointer)s)(const char*, int, const AtenTensorHandle*) = nullptr;
}
static const char torchqual_map[] = "%(map)s";
template <typename T> static AtenTensorHandle torchqual_handle(T& variable) {
    if constexpr (std::is_convertible_v<T&, AtenTensorHandle>) return variable; else return nullptr;
}
template <typename... T> __attribute__((noinline)) static void torchqual_see(int stop, T&&... variables) {
    if (!%(pointer)s) return;
    const AtenTensorHandle handles[] = {torchqual_handle(variables)..., nullptr};
    %(pointer)s(torchqual_map, stop, handles);
}
"""


def can_observe(graph: Any) -> bool:
    from torch._inductor import config

    return bool(graph.aot_mode and not graph.fx_wrapper and not config.aot_inductor.allow_stack_allocation)


def with_map(code: str, graph: KernelMap) -> str:
    (run,) = _RUN.finditer(code)
    declared: set[str] = set()

    def handles(stop: int) -> list[str]:
        # A name that is not declared would break the build.
        return [each.variable if each.variable in declared else "nullptr" for each in graph.stops[stop].sightings]

    lines = code[run.start() :].split("\n")
    for index, line in enumerate(lines):
        declared.update(_DECLARED.findall(line))
        if found := re.fullmatch(rf"( *)// {MARK} (\d+)", line):
            indent, stop = found[1], int(found[2])
            lines[index] = f"{indent}torchqual_see({', '.join([str(stop), *handles(stop)])});"
            if not stop:  # a model has too many weights for a template's arguments
                listed = "".join(
                    f"torchqual_handle({each}), " if each in declared else "nullptr, " for each in handles(0)
                )
                array = f"const AtenTensorHandle handles[] = {{{listed}nullptr}};"
                lines[index] = f"{indent}if ({POINTER}) {{ {array} {POINTER}(torchqual_map, 0, handles); }}"
    return code[: run.start()] + _SUPPORT % {"pointer": POINTER, "map": encode(graph)} + "\n".join(lines)


@contextmanager
def observing_packages(observer: KernelObserver, known: set[int]) -> Iterator[None]:
    """`known` holds the ids of the runners that the observer has heard of."""

    def around(run: Call) -> Call:
        @functools.wraps(run, updated=())
        def observed(runner: Any, *args: Any, **kwargs: Any) -> Any:
            if id(runner) in known and not observer.wanted:
                return run(runner, *args, **kwargs)
            known.add(id(runner))
            listener = _Listener(observer)
            with _one_at_a_time, _pointing_at(_Callback(listener.heard)):
                results = run(runner, *args, **kwargs)
            listener.finish(results)
            return results

        return observed

    with watch_package_runs(around):
        yield


class _Listener:
    def __init__(self, observer: KernelObserver) -> None:
        self.observer = observer
        self.thread = threading.get_ident()
        self.graph: KernelMap | None = None
        self.follower: GraphObserver | None = None
        self.error: BaseException | None = None

    def heard(self, text: int, stop: int, handles: Any) -> None:
        if threading.get_ident() != self.thread:  # another package, which nobody observes
            return
        try:
            if not stop:
                self.graph = decode(ctypes.string_at(text).decode())
                self.observer.ran(self.graph)
            if self.graph and not self.error and (self.follower if stop else self.observer.wanted):
                names = [each.variable for each in self.graph.stops[stop].sightings]
                variables = {name: _tensor(handles[index]) for index, name in enumerate(names) if handles[index]}
                self.follower = self.follower if stop else self.observer.begin(self.graph, variables)
                if self.follower:
                    self.follower.see(stop, variables)
        except BaseException as error:  # it cannot pass through C
            self.error = error

    def finish(self, results: list[object]) -> None:
        if self.error:
            raise self.error
        if not self.graph:
            self.observer.ran(None)
        if self.follower:
            self.follower.finish(results)


@contextmanager
def _pointing_at(callback: Any) -> Iterator[None]:
    """Sets the pointer of every loaded package, since a runner does not say which library is its own."""
    files = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    libraries, pointers = [], []
    for file in {file.removesuffix(" (deleted)") for file in files if ".wrapper.so" in file}:
        with suppress(OSError, ValueError):
            libraries.append(ctypes.CDLL(file, os.RTLD_NOLOAD | os.RTLD_LAZY))
            pointers.append(ctypes.c_void_p.in_dll(libraries[-1], POINTER))
    for pointer in pointers:
        pointer.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        for pointer in pointers:
            pointer.value = None
        for library in libraries:
            ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


def _tensor(handle: int) -> torch.Tensor:
    """torch takes over the handle that it is given, so it gets a second one."""
    second = ctypes.c_void_p()
    _libtorch().aoti_torch_new_tensor_handle(ctypes.c_void_p(handle), ctypes.byref(second))
    return torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr(_new_capsule()(second, None, None))


@functools.cache
def _libtorch() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__path__[0], "lib", "libtorch_cpu.so")))


@functools.cache
def _new_capsule() -> Call:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))
