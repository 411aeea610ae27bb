"""Declared inputs, as calls."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from torchqual._util.errors import DeclarationError

MAX_CALLS = 10_000

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_calls(inputs: Any) -> list[Arguments]:
    """Declared inputs as (args, kwargs), one pair a call."""
    form = "give a list with one entry a call: a tuple of arguments, a dict of keyword arguments, or one tensor"
    if isinstance(inputs, Tensor | Mapping | str) or not isinstance(inputs, Iterable):
        raise DeclarationError(f"`inputs` gave a {type(inputs).__name__}; {form}")
    calls: list[Arguments] = []
    for entry in inputs:
        if len(calls) == MAX_CALLS:
            raise DeclarationError(f"`inputs` gave more than {MAX_CALLS} calls; take a sample of them")
        if isinstance(entry, list):
            raise DeclarationError(f"input {len(calls) + 1} is a list, which could be one argument or several; {form}")
        if isinstance(entry, Mapping):
            calls.append(((), dict(entry)))
        elif type(entry) is tuple:
            calls.append((entry, {}))
        else:
            calls.append(((entry,), {}))
    if not calls:
        raise DeclarationError(f"`inputs` gave no inputs, so nothing could be proved; {form}")
    return calls
