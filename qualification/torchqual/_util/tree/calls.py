"""Declared inputs, as calls."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from torchqual._util.errors import DeclarationError
from torchqual._util.tree.walk import map_tensors, tensors_in

MAX_CALLS = 10_000

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_calls(inputs: Any, device: torch.device | None = None) -> list[Arguments]:
    """Declared inputs as (args, kwargs), one pair a call. A DataLoader's batches are put on `device`."""
    form = "give a list with one entry a call: a tuple of arguments, a dict of keyword arguments, or one tensor"
    if isinstance(inputs, Tensor | Mapping | str) or not isinstance(inputs, Iterable):
        raise DeclarationError(f"`inputs` gave a {type(inputs).__name__}; {form}")
    calls: list[Arguments] = []
    for entry in inputs:
        if len(calls) == MAX_CALLS:
            raise DeclarationError(f"`inputs` gave more than {MAX_CALLS} calls; take a sample of them")
        if device and isinstance(inputs, DataLoader):
            entry = map_tensors(lambda tensor: tensor.to(device), entry)
        if isinstance(entry, list) and not tensors_in(entry):
            raise DeclarationError(
                f"input {len(calls) + 1} is a list without tensors, which could be one argument or several; {form}"
            )
        if isinstance(entry, Mapping):
            calls.append(((), dict(entry)))
        elif type(entry) in (tuple, list):
            calls.append((tuple(entry), {}))
        else:
            calls.append(((entry,), {}))
    if not calls:
        raise DeclarationError(f"`inputs` gave no inputs, so nothing could be proved; {form}")
    return calls
