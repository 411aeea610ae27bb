"""A `.pt2` package as a callable."""

import logging
import os
import pkgutil
import platform
import shutil
import threading
import weakref
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.aoti import load_package, load_package_directly, result_layout, run_package, x86_extensions
from torchqual._compat.tensors import is_pytree_node, pytree
from torchqual._util.errors import ContractError
from torchqual.recipes.packages.archive import build_machine, inspect_package
from torchqual.recipes.packages.contract import Contract, laid_out
from torchqual.recipes.packages.shared_weights import WEIGHTS, attach_weights

DEVICE_CODE = (".cubin", ".fatbin", ".hsaco", ".spv")

log = logging.getLogger(__name__)


class _Runner:
    """One loaded package. torch's runner serves one call at a time."""

    def __init__(
        self, path: Path, device: int, loads_kernels_late: bool, constants: dict[str, str] | None, plain: bool
    ) -> None:
        before = _extracted_folders()
        if plain:
            _warn_of_another_machine(path, device)
        self.loaded = [(load_package_directly if plain else load_package)(path, device)]
        self.result_layout = result_layout(self.loaded[0])
        self.lock = threading.Lock()
        # Unlike atexit, this also runs when a multiprocessing worker ends.
        Finalize(self, self.loaded.clear, exitpriority=0)
        fresh = _extracted_folders() - before
        if len(fresh) == 1 and not loads_kernels_late:
            # A mapped library needs no file, so not even a kill leaves one behind. torch removes the folder itself.
            for member in fresh.pop().iterdir():
                shutil.rmtree(member, ignore_errors=True)
        self.weights = None
        if constants is not None:
            self.weights = attach_weights(self.loaded[0], path.with_name(WEIGHTS), constants, device)


def _warn_of_another_machine(path: Path, device: int) -> None:
    built = build_machine(path)
    wanted = built.get("AOTI_CPU_ISA", "").lower().split() if platform.machine() == "x86_64" else []
    if lacking := [name for name in wanted if name.startswith(("avx", "amx")) and name not in x86_extensions()]:
        log.warning("%s was compiled for a CPU with %s, which this one lacks", path, ", ".join(lacking))
    if device >= 0 and not torch.version.hip:
        ours = "{}{}".format(*torch.cuda.get_device_capability(device))
        if (theirs := built.get("AOTI_COMPUTE_CAPABILITY") or ours) != ours:
            log.warning("%s was compiled for compute capability %s, and this GPU has %s", path, theirs, ours)


def _extracted_folders() -> set[Path]:
    """Where torch's loader unpacked the libraries that this process has mapped."""
    files = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    libraries = [Path(file) for file in files if "/data/aotinductor/" in file and file.endswith(".so")]
    return {library.parents[4] for library in libraries if library.parents[4].parent == Path("/tmp")}


_runners: "weakref.WeakValueDictionary[tuple[Any, ...], _Runner]" = weakref.WeakValueDictionary()
_loading = threading.Lock()


class Package:
    """Calls a `.pt2`. It loads on first use, once per process, and pickles as its path.

    A package that torchqual built carries its input `contract`: other strides are converted, and anything else that
    it would misread raises ContractError. For any other package `contract` is None, and calls pass unchecked.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        members, description = inspect_package(self.path)
        self.contract = Contract.from_json(description["contract"]) if description else None
        self._result_types: list[str] = description["result_types"] if description else []
        self._constants: dict[str, str] | None = description.get("constants") if description else None
        self._loads_kernels_late = any(name.endswith(DEVICE_CODE) for name in members)
        # Weights in files of their own are for torch's loader to attach.
        self._plain = description is not None and not any("/data/weights/" in name for name in members)
        self._identity = self._identify()
        self._runners: dict[int, _Runner] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.path),)

    def __repr__(self) -> str:
        return f"Package({str(self.path)!r})"

    @property
    def loaded(self) -> bool:
        return bool(self._runners)

    def load(self, device: torch.device | str = "cpu") -> None:
        """Load now, so that the first call does not have to."""
        self._runner(torch.device(device))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.contract is None:
            tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            runner = self._runner(_device_of(tensors))
            with runner.lock:
                return runner.loaded[0](*args, **kwargs)
        admitted = self.contract.admit(args, kwargs)
        given = [tensor for tensor, _ in admitted]
        tensors = [laid_out(tensor, spec.order) for tensor, spec in admitted]
        runner = self._runner(_device_of(given))
        with runner.lock:
            result = run_package(runner.loaded[0], tensors, runner.result_layout)
        for (tensor, spec), converted in zip(admitted, tensors, strict=True):
            if spec.written and converted is not tensor:
                tensor.detach().copy_(converted)
        return result

    def _identify(self) -> tuple[Any, ...]:
        status = self.path.stat()
        return self.path, status.st_ino, status.st_size, status.st_mtime_ns

    def _runner(self, device: torch.device) -> _Runner:
        index = -1 if device.type != "cuda" else torch.cuda.current_device() if device.index is None else device.index
        if index not in self._runners:
            with _loading:
                key = (*self._identity, index)
                runner = _runners.get(key)
                if runner is None:
                    if self._identify() != self._identity:
                        raise ContractError(f"{self.path} was replaced after this handle read it; make a new handle")
                    for name in self._result_types:
                        register_result_type(pkgutil.resolve_name(name))
                    runner = _runners[key] = _Runner(
                        self.path, index, self._loads_kernels_late, self._constants, self._plain
                    )
                self._runners[index] = runner
        return self._runners[index]


def register_result_type(kind: type) -> None:
    """torch can only return a dataclass from a package once it knows the class by name."""
    if not is_pytree_node(kind):
        torch.export.register_dataclass(kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}")


def _device_of(tensors: list[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    if len(devices) > 1:
        raise ContractError(f"the inputs are on several devices: {', '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("cpu")
