"""One copy of the constants for several packages, on disk and in each device's memory."""

import pickle
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchqual._util.errors import DeclarationError, PackageError, first_line
from torchqual._util.hashing import hash_tensor, hash_text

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


_loaded: "weakref.WeakValueDictionary[tuple[Any, ...], WeightTable]" = weakref.WeakValueDictionary()


def attach_weights(package: Any, path: Path, keys: Mapping[str, str], device_index: int) -> WeightTable:
    """Point a loaded package at its constants in the file. It does not own them: keep the result for as long as it."""
    table = _load(path, device_index)
    # torch only warns about a missing buffer, and the first call would then read a null pointer.
    wanted = package.get_constant_fqns()
    if missing := [name for name in wanted if keys.get(name) not in table]:
        raise PackageError(f"{path} belongs to another build: it lacks the {missing[0]} that this package was made for")
    package.load_constants({name: table[keys[name]] for name in wanted}, check_full_update=True, user_managed=True)
    return table


def _load(path: Path, device_index: int) -> WeightTable:
    if not path.is_file():
        raise PackageError(f"{path} is missing; the packages beside it hold no weights, so ship the whole folder")
    status = path.stat()
    identity = (path, status.st_ino, status.st_size, status.st_mtime_ns, device_index)
    table = _loaded.get(identity)
    if table is None:
        device = "cpu" if device_index < 0 else f"cuda:{device_index}"
        try:
            # Tensors made in inference mode could not be written to by a later call outside it.
            with torch.inference_mode(False):
                tensors = torch.load(path, map_location=device, weights_only=True)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise PackageError(f"{path} is not a whole weights file: {first_line(error)}") from error
        table = _loaded[identity] = WeightTable(tensors)
    return table
