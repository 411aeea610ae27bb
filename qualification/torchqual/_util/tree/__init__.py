"""Nested arguments and results. `nodes.parts_of` alone says what is inside a value; everything here follows it."""

from torchqual._util.tree.calls import MAX_CALLS, as_calls
from torchqual._util.tree.flat import Flat, flatten, snapshot
from torchqual._util.tree.leaves import Branch, Unopened
from torchqual._util.tree.results import drained
from torchqual._util.tree.tensors import has_storage, host_copy, overlap, plain_tensor
from torchqual._util.tree.walk import MAX_DEPTH, clone, map_tensors, replace_tensors, tensors_in

__all__ = [
    "MAX_CALLS",
    "MAX_DEPTH",
    "Branch",
    "Flat",
    "Unopened",
    "as_calls",
    "clone",
    "drained",
    "flatten",
    "has_storage",
    "host_copy",
    "map_tensors",
    "overlap",
    "plain_tensor",
    "replace_tensors",
    "snapshot",
    "tensors_in",
]
