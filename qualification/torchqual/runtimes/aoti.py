"""AOTInductor packages: which ran, what they accept and what they keep."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from torchqual._compat.aoti import watch_package_runs
from torchqual._compat.kernels.cpp_wrapper import observing_packages
from torchqual._util.errors import ContractError
from torchqual._util.tree import map_tensors
from torchqual.declare.runtime import Artifact, InputSpace, Observer, Runtime
from torchqual.declare.space import resized
from torchqual.declare.target import Arguments, Call
from torchqual.declare.variant import Example
from torchqual.findings import Caveat, CaveatKind, Remark
from torchqual.recipes.packages.contract import Contract, Size, TensorSpec
from torchqual.recipes.packages.dispatcher import Dispatcher
from torchqual.recipes.packages.handle import Package
from torchqual.report.measured import Span


class PackageRuntime(Runtime):
    name = "package"

    def __init__(self) -> None:
        self.called: dict[Path, Package] = {}
        self.dispatchers: dict[Path, Dispatcher] = {}
        self.runners: set[int] = set()
        self.inside_handle = False
        self.ran_without_handle = False
        """As a package does that the user loaded with torch's own loader."""

    @contextmanager
    def watching(self, observer: Observer) -> Iterator[None]:
        call, dispatch = Package.__call__, Dispatcher.__call__

        def calling(package: Package, /, *args: Any, **kwargs: Any) -> Any:
            self.called[package.path], self.inside_handle = package, True
            try:
                return call(package, *args, **kwargs)
            finally:
                self.inside_handle = False

        def dispatching(dispatcher: Dispatcher, /, *args: Any, **kwargs: Any) -> Any:
            self.dispatchers[dispatcher.path] = dispatcher
            return dispatch(dispatcher, *args, **kwargs)

        def running(run: Call) -> Call:
            @functools.wraps(run, updated=())
            def noted(*args: Any, **kwargs: Any) -> Any:
                self.ran_without_handle |= not self.inside_handle
                return run(*args, **kwargs)

            return observer.counted(self.name, noted)

        with (
            patch.object(Package, "__call__", calling),
            patch.object(Dispatcher, "__call__", dispatching),
            observing_packages(observer.kernels, self.runners) if observer.kernels else nullcontext(),
            watch_package_runs(running),
        ):
            yield

    def artifacts(self, target: Call, example: Example) -> list[Artifact]:
        buckets = {
            package.path: (f"bucket {name}", package)
            for dispatcher in self.dispatchers.values()
            for name, package in dispatcher.buckets.items()
        }
        alone = {path: ("package", package) for path, package in self.called.items() if path not in buckets}
        at_target = target.packages if isinstance(target, Dispatcher) else [target]
        found = []
        for path, (name, package) in (buckets | alone).items():
            contract, reachable = package.contract, any(package is each for each in at_target)
            ranges = {axis: span for axis, _, span in _dynamic_axes(contract)} if contract else {}
            space = _space(contract, example) if contract and reachable else None
            found.append(Artifact(path, name, path in self.called, ranges, space))
        return found

    def state(self) -> Mapping[str, Tensor] | None:
        bucketed = {package.path for each in self.dispatchers.values() for package in each.packages}
        handles: list[Package | Dispatcher] = [
            *self.dispatchers.values(),
            *(each for path, each in self.called.items() if path not in bucketed),
        ]
        kept: dict[str, Tensor] = {}
        for handle in handles:
            if (state := handle.state()) is None:
                return None
            kept |= state
        return None if self.ran_without_handle else kept

    def remarks(self, ran: set[str]) -> Iterator[Remark]:
        if self.ran_without_handle or any(package.contract is None for package in self.called.values()):
            text = "this package was called without an input contract, so it may misread any other shape or dtype"
            yield Caveat(CaveatKind.UNCHECKED_PACKAGE, text)


def _dynamic_axes(contract: Contract) -> Iterator[tuple[str, Size, Span]]:
    """Every dynamic axis, by name, with the sizes that it takes."""
    for path, spec in contract.inputs.items():
        for axis, size in enumerate(spec.shape if isinstance(spec, TensorSpec) else ()):
            if isinstance(size, Size):
                low, high = contract.ranges[size.symbol]
                greatest = None if high is None else high * size.scale + size.offset
                span = Span(least=low * size.scale + size.offset, greatest=greatest, step=size.scale)
                yield f"{path}.shape[{axis}]", size, span


def _space(contract: Contract, example: Example) -> InputSpace:
    """Each of the package's symbols is named after the first axis that has it."""
    leaves = contract.leaves(example.args, example.kwargs)
    specs = {path: spec for path, spec in contract.inputs.items() if isinstance(spec, TensorSpec) and path in leaves}
    lengths = {f"{path}.shape[{axis}]": size for path in specs for axis, size in enumerate(leaves[path].shape)}
    first_axes: dict[str, tuple[str, Size]] = {}
    sizes: dict[str, range] = {}
    for axis, size, span in _dynamic_axes(contract):
        if size.symbol not in first_axes and axis in lengths:
            first_axes[size.symbol] = axis, size
            greatest = max(2 * lengths[axis], span.least + 8 * span.step) if span.greatest is None else span.greatest
            sizes[axis] = range(int(span.least) or span.step, int(greatest) + 1, span.step)

    def call(chosen: Mapping[str, int]) -> Arguments:
        def length(size: int | Size) -> int:
            if isinstance(size, int):
                return size
            axis, first = first_axes[size.symbol]
            return (chosen[axis] - first.offset) // first.scale * size.scale + size.offset

        fitted = {
            id(leaves[path]): resized(leaves[path], dict(enumerate(map(length, spec.shape))))
            for path, spec in specs.items()
        }
        return map_tensors(lambda tensor: fitted.get(id(tensor), tensor), (example.args, example.kwargs))

    def accepts(arguments: Arguments) -> bool:
        try:
            contract.admit(*arguments)
        except ContractError:
            return False
        return True

    return InputSpace(sizes, call, accepts)
