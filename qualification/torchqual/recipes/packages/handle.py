"""A `.pt2` package as a callable."""

import copy
import os
import pkgutil
import threading
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.tensors import is_pytree_node, pytree
from torchqual._util.errors import ContractError, PackageError
from torchqual.recipes.packages.archive import FileIdentity, build_machine, inspect_package
from torchqual.recipes.packages.contract import as_input
from torchqual.recipes.packages.runner import Runner
from torchqual.recipes.packages.shared_weights import WEIGHTS, Constants

_shared_runners: "weakref.WeakValueDictionary[tuple[FileIdentity, int], Runner]" = weakref.WeakValueDictionary()
_loading = threading.Lock()


class Package:
    """Calls a `.pt2`. It loads on first use, and pickles as its path.

    A package that torchqual built carries its input `contract`: other strides are converted, and anything else that
    it would misread raises ContractError. For any other package `contract` is None, and calls pass unchecked.
    Handles to one file share the loaded package, unless its code may write to the model's buffers.
    """

    __module__ = "torchqual"  # which pickles then name

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self._members, self._description = inspect_package(self.path)
        self._identity = FileIdentity.of(self.path)
        self._on_gpu = build_machine(self.path).get("AOTI_DEVICE_KEY") == "cuda"
        self._runners: dict[int, Runner] = {}
        described = self._description
        self.contract = described.contract if described else None
        self._keys: dict[str, str] = {}
        """The key in `_constants` of each constant that the package is pointed at."""
        self._written: dict[str, str] | None = None
        """The key of each constant that it writes to, by its name in the model."""
        self._has_weights = described is None or described.constants is None
        if described:
            self._keys = described.constants or {name: name for name in described.written or ()}
            if described.written is not None:
                self._written = {own: self._keys[name] for name, own in described.written.items() if name in self._keys}
        self._constants = Constants(self.weights_file or self.path, read_only=self._written == {})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.path),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Package":
        return self._copy_on(self._constants.fork(list((self._written or {}).values())))

    def __repr__(self) -> str:
        return f"Package({str(self.path)!r})"

    @property
    def weights_file(self) -> Path | None:
        """None for a package that holds its own weights."""
        return None if self._has_weights else self.path.with_name(WEIGHTS)

    @property
    def loaded(self) -> bool:
        return bool(self._runners)

    def load(self, device: torch.device | str = "cpu") -> None:
        """Load now, so that the first call does not have to. A CUDA package goes to the current GPU by default."""
        self._runner(torch.device(device))

    def unload(self) -> None:
        """Let go of the loaded package. Its state is kept, and the next call loads it again."""
        self._runners = {}
        self._constants.unload()

    def state(self) -> dict[str, Tensor] | None:
        """Copies of the buffers and parameters that the package writes to, by name. None if it does not say which."""
        return None if self._written is None else self._constants.current(self._written)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.contract is None:
            tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            return self._runner(_device_of(tensors)).call(args, kwargs)
        admitted = self.contract.admit(args, kwargs)
        tensors = [as_input(tensor, spec) for tensor, spec in admitted]
        runner = self._runner(_device_of(tensors))
        if self._constants.read_only or not self._keys:
            result = runner.run(tensors)
        else:
            with self._constants.lock:
                self._constants.last_device = runner.device_index
                result = runner.run(tensors)
        for (tensor, spec), converted in zip(admitted, tensors, strict=True):
            if spec.written and converted is not tensor:
                tensor.detach().copy_(converted)
        return result

    def _copy_on(self, constants: Constants) -> "Package":
        """Another handle to the same file, with these constants."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _constants=constants)
        twin._runners = copy.copy(self._runners) if constants.read_only and self._constants.read_only else {}
        return twin

    def _runner(self, device: torch.device) -> Runner:
        if device.type == "cuda" and device.index is not None:
            index = device.index
        elif device.type == "cuda" or self._on_gpu:
            index = torch.cuda.current_device()
        else:
            index = -1
        if index not in self._runners:
            with _loading:
                runners = _shared_runners if self._constants.read_only else {}
                runner = self._runners.get(index) or runners.get((self._identity, index)) or self._load(index)
                self._runners[index] = runners[self._identity, index] = runner
        return self._runners[index]

    def _load(self, index: int) -> Runner:
        if not self.path.is_file() or FileIdentity.of(self.path) != self._identity:
            raise PackageError(f"{self.path} was replaced or removed after this handle read it; make a new handle")
        for name in self._description.result_types if self._description else ():
            register_result_type(pkgutil.resolve_name(name))
        runner = Runner(self.path, index, self._members, ours=self._description is not None)
        if self._keys:
            runner.attach(self._constants, self._keys, complete=not self._has_weights)
        return runner


def register_result_type(result_type: type) -> None:
    """torch can only return a dataclass from a package once it knows the class by name."""
    if not is_pytree_node(result_type):
        name = f"{result_type.__module__}.{result_type.__qualname__}"
        torch.export.register_dataclass(result_type, serialized_type_name=name)


def _device_of(tensors: list[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    if len(devices) > 1:
        raise ContractError(f"the inputs are on several devices: {', '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("cpu")
