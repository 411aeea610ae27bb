"""A shim for third-party kernels that cannot take a symbolic size."""

import functools
import inspect
import operator
from typing import Any

import torch

from torchqual._util.errors import DeclarationError
from torchqual.recipes.regions.patches import Patches


def plain_int_shim(owner: Any, name: str) -> Patches:
    """Make the size helper `owner.name` return plain ints where it would return SymInts, until `close()`.

    A graph then holds for one result of the helper, so this suits helpers with few results, such as a block size.
    """
    helper = getattr(owner, name, None)
    label = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    if not callable(helper):
        raise DeclarationError(f"plain_int_shim: {label} is not a function; give its module or class, and its name")
    if getattr(helper, "returns_plain_ints", False):
        raise DeclarationError(f"plain_int_shim: {label} already has the shim; close that one first")

    @functools.wraps(helper, updated=())
    def shim(*args: Any, **kwargs: Any) -> Any:
        return _plain(helper(*args, **kwargs))

    vars(shim)["returns_plain_ints"] = True
    takes_no_self = isinstance(owner, type) and not inspect.isfunction(inspect.getattr_static(owner, name))
    return Patches([(owner, name, staticmethod(shim) if takes_no_self else shim)])


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_plain(item) for item in value])
    # Dynamo shows a SymInt as an int, and keeps `int(value)` symbolic.
    return operator.index(value) if type(value) in (int, torch.SymInt) else value
