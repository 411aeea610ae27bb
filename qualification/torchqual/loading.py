"""Models by name and inputs from files, for `torchqual check` and the test files that it writes."""

import importlib
import os
import sys
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchqual._util.errors import DeclarationError, first_line
from torchqual._util.tree import map_tensors, tensors_in


def load_model(name: str, device: torch.device, dtype: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    """Call `module:factory` or `file.py:factory`, and put its model on `device` in eval mode."""
    module, _, factory = name.rpartition(":")
    folder, module = (
        (Path(module).resolve().parent, Path(module).stem) if module.endswith(".py") else (Path.cwd(), module)
    )
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        build: Any = reduce(getattr, factory.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise DeclarationError(f"cannot find the factory {name!r}: {first_line(error)}") from error
    model = None if isinstance(build, torch.nn.Module) or not callable(build) else build(*args, **kwargs)
    if not isinstance(model, torch.nn.Module):
        raise DeclarationError(f"{name!r} must be a function or class that returns a new torch.nn.Module")
    return (model.to(dtype) if dtype else model).to(device).eval()


def load_inputs(file: str | os.PathLike[str], device: torch.device, dtype: torch.dtype | None = None) -> list[Any]:
    """The calls in a file. No pickled code is run.

    A `.pt` holds one input or a list of them, a `.npy` one tensor, and a `.safetensors` or `.npz` one call's keyword
    arguments (or for `numpy.savez(file, a, b)`, its positional ones).
    """
    path = Path(file)
    readers = {
        ".pt": _read_torch,
        ".pth": _read_torch,
        ".safetensors": _read_safetensors,
        ".npy": _read_numpy,
        ".npz": _read_numpy,
    }
    if path.suffix.lower() not in readers:
        raise DeclarationError(f"{path}: saved inputs must be one of {', '.join(readers)}")
    try:
        saved = readers[path.suffix.lower()](path)
    except Exception as error:  # each reader has errors of its own for a damaged file
        pickled = "weights_only" in str(error) or "allow_pickle" in str(error)
        cause = (
            "it holds more than tensors and plain containers, and pickled code is not run"
            if pickled
            else first_line(error)
        )
        raise DeclarationError(f"{path} cannot be read: {cause}") from None
    if not tensors_in(saved):
        raise DeclarationError(f"{path} holds no tensor")

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(device, dtype if dtype and tensor.is_floating_point() else tensor.dtype)

    return map_tensors(place, saved if isinstance(saved, list) else [saved])


def _read_torch(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def _read_safetensors(path: Path) -> Any:
    from safetensors.torch import load_file

    return load_file(path)


def _read_numpy(path: Path) -> Any:
    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))

    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return tensor(loaded)
    with loaded:
        arrays = {name: tensor(array) for name, array in loaded.items()}
    return tuple(arrays.values()) if all(name.startswith("arr_") for name in arrays) else arrays
