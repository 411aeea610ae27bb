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
from torchqual.declare.runtime import Artifact, Observer, Runtime
from torchqual.declare.target import Call
from torchqual.declare.variant import Example
from torchqual.findings import Caveat, CaveatKind, Remark
from torchqual.recipes.packages.dispatcher import Dispatcher
from torchqual.recipes.packages.handle import Package
from torchqual.runtimes.contracts import ranges_of, space_of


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
            ranges = ranges_of(contract) if contract else {}
            space = space_of(contract, example) if contract and reachable else None
            found.append(Artifact(path, name, path in self.called, ranges, space, weights_file=package.weights_file))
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
