"""The constants that a package is pointed at: weights that several packages share, and the state of one handle."""

import pickle
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.aoti import free_attached
from torchqual._util.errors import DeclarationError, PackageError, first_line
from torchqual._util.hashing import hash_tensor, hash_text
from torchqual.recipes.packages.archive import FileIdentity, check_whole, initial_state

WEIGHTS = "weights.pt"


class WeightTable(dict[str, Tensor]):
    """Constants by name and content.

    The name alone will not do: every package calls its first generated constant `_tensor_constant0`. Nor will the
    content alone: two buffers may start equal and then be written to.
    """

    def add(self, constants: Mapping[str, Tensor], device: torch.device) -> dict[str, str]:
        """Take in one package's constants, and return the key of each."""
        keys = {}
        for name, tensor in constants.items():
            if tensor.layout != torch.strided:
                raise DeclarationError(f"{name} has layout {tensor.layout}, and cannot be shared; turn `freezing` off")
            if tensor.device.type != device.type:
                raise DeclarationError(
                    f"the constant {name} is on {tensor.device.type} and the package runs on {device.type}; torch can "
                    f"only share constants of the package's own device, so create it on {device.type}"
                )
            keys[name] = f"{name}:{hash_text(hash_tensor(tensor) + str(tensor.stride()))[:32]}"
            self.setdefault(keys[name], tensor)
        return keys

    def save(self, path: Path) -> None:
        # Unlike safetensors, this keeps strides and tied storage.
        torch.save(dict(self), path)


_shared: "weakref.WeakValueDictionary[tuple[FileIdentity, int], WeightTable]" = weakref.WeakValueDictionary()


class Constants:
    """The constants in a weights file, or the initial state in a `.pt2`, loaded once for each device.

    If they are `read_only`, the whole process has one copy. Otherwise each `Constants` has its own.
    """

    def __init__(self, path: Path, *, read_only: bool) -> None:
        self.path, self.read_only = path, read_only
        self.lock = threading.Lock()
        """Held by a call that may write to them."""
        self._tables: dict[int, WeightTable] = {}
        self._inherited: dict[str, Tensor] = {}
        self.last_device: int | None = None

    def attach(self, package: Any, keys: Mapping[str, str], device_index: int, *, complete: bool) -> WeightTable:
        """Point a loaded package at its constants. It does not own them: keep the result for as long as it."""
        if device_index not in self._tables:
            self._tables[device_index] = self._table(device_index)
        table = self._tables[device_index]
        wanted = [name for name in package.get_constant_fqns() if complete or name in keys]
        # torch only warns about a missing buffer, and the first call would then read a null pointer.
        if missing := [name for name in wanted if keys.get(name) not in table]:
            raise PackageError(
                f"{self.path} belongs to another build: it lacks the {missing[0]} that this package was made for"
            )
        tensors = {name: table[keys[name]] for name in wanted}
        package.load_constants(tensors, check_full_update=complete, user_managed=True)
        return table

    def current(self, keys: Mapping[str, str]) -> dict[str, Tensor]:
        """Copies of the constants with these keys, by name, from the device of the last call."""
        with self.lock:
            if self.last_device is not None:
                table: Mapping[str, Tensor] = self._tables[self.last_device]
            else:
                table = self._inherited or (self._read("cpu") if keys else {})
            return {name: table[key].clone() for name, key in keys.items()}

    def fork(self, written: list[str]) -> "Constants":
        """Other constants, which start from the present values of those with the `written` keys."""
        twin = Constants(self.path, read_only=self.read_only)
        if self.last_device is not None or self._inherited:
            twin._inherited = self.current({key: key for key in written})
        return twin

    def unload(self) -> None:
        if self.read_only:
            self._tables = {}

    def _table(self, device_index: int) -> WeightTable:
        if not self.path.is_file():
            raise PackageError(
                f"{self.path} is missing; the packages beside it hold no weights, so ship the whole folder"
            )
        identity = FileIdentity.of(self.path), device_index
        table = _shared.get(identity) if self.read_only else None
        if table is None:
            table = WeightTable(self._read("cpu" if device_index < 0 else f"cuda:{device_index}"))
            for key, value in self._inherited.items():
                table[key].copy_(value)
            weakref.finalize(table, free_attached, list(table.values())).atexit = False
            if self.read_only:
                _shared[identity] = table
        return table

    def _read(self, device: str) -> dict[str, Tensor]:
        check_whole(self.path, "weights file")
        try:
            # Tensors made in inference mode could not be written to by a later call outside it.
            with torch.inference_mode(False):
                if self.path.name != WEIGHTS:
                    return initial_state(self.path, device)
                return torch.load(self.path, map_location=device, weights_only=True)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise PackageError(f"{self.path} is not a whole weights file: {first_line(error)}") from error
