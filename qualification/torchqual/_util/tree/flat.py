"""A tree as a flat mapping from a readable path to each leaf."""

import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchqual._util.tree.leaves import Branch, Unopened, as_tensor, is_leaf, is_numeric, kind_of, plain_value
from torchqual._util.tree.nodes import Contents, is_sealed
from torchqual._util.tree.tensors import has_values, host_copy, other_facts, tensor_kind
from torchqual._util.tree.walk import walk


class Flat(dict[str, Any]):
    """A flattened tree: tensors, plain values, branches and unopened values by path."""

    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.items() if isinstance(leaf, Tensor)}


def flatten(tree: Any, root: str = "output", *, tensor_facts: bool = True) -> Flat:
    """Flatten without copying. Arrays, floats and lists of numbers become tensors, beside a branch that says so.

    Nothing is run or used up, so iterators and closures stay `Unopened`. A result goes through `drained` first.
    With `tensor_facts`, a tensor that is not an ordinary one also gives its kind, its scale and the like.
    """
    if isinstance(tree, Flat):
        return tree
    flat = Flat()
    for path, leaf in _entries(tree, root, (), tensor_facts):
        flat.setdefault(path, leaf)  # a mapping comes before the dict that it keeps its items in
    return flat


def snapshot(tree: Any, root: str = "output") -> Flat:
    """A flat copy on the host, which later calls cannot change."""
    leaves = flatten(tree, root).items()
    return Flat({path: host_copy(leaf) if isinstance(leaf, Tensor) else leaf for path, leaf in leaves})


def function_kind(function: FunctionType) -> str:
    """Its name and a digest of its code, since all lambdas have one name."""
    code = function.__code__
    constants = [each for each in code.co_consts if not isinstance(each, CodeType | frozenset)]
    digest = hashlib.sha256(code.co_code + ascii((code.co_names, constants)).encode()).hexdigest()
    return f"function {code.co_name} ({digest[:8]})"


def _entries(tree: Any, root: str, owners: tuple[int, ...], tensor_facts: bool = True) -> Iterator[tuple[str, object]]:
    """`owners` are the tensors whose attributes are being read."""
    for path, node in walk(tree, root):
        if isinstance(node, Tensor):
            yield from _tensor_entries(node, path, owners) if tensor_facts else [(path, node)]
        elif is_numeric(node):
            yield f"type({path})", Branch(kind_of(node))
            yield path, as_tensor(node)
            yield from _entries(_beside_the_numbers(node), path, owners)
        elif is_leaf(node):
            yield path, plain_value(node)
        elif is_sealed(node):
            yield path, _left_sealed(node)
        else:
            yield path, Branch(node.kind if isinstance(node, Contents) else kind_of(node))


def _tensor_entries(tensor: Tensor, path: str, owners: tuple[int, ...]) -> Iterator[tuple[str, object]]:
    if not has_values(tensor):
        kind = f"{tensor_kind(tensor) or 'meta tensor'} {list(tensor.shape)} of {tensor.dtype}"
        yield path, Unopened(kind, "shows no values")
        return
    if special := tensor_kind(tensor):
        yield f"type({path})", Branch(special)
    yield path, tensor
    if id(tensor) not in owners:
        for name, fact in other_facts(tensor).items():
            yield from _entries(fact, f"{path}.{name}", (*owners, id(tensor)))


def _beside_the_numbers(node: Any) -> Contents:
    if isinstance(node, np.ma.MaskedArray):
        return Contents("", {".mask": np.ma.getmaskarray(node)})
    if hasattr(node, "getpalette"):  # a PIL image
        return Contents("", {".mode": node.mode, ".palette": bytes(node.getpalette() or ())})
    return Contents("", {})


def _left_sealed(node: Any) -> Branch | Unopened:
    if isinstance(node, FunctionType):
        holds_values = node.__closure__ or node.__defaults__ or node.__kwdefaults__ or vars(node)
        return Unopened(function_kind(node)) if holds_values else Branch(function_kind(node))
    # A repr may leave things out, so it proves no equality. It still tells many arguments apart, unless it has an
    # address, which differs between processes.
    text = "" if isinstance(node, nn.Module) else repr(node)
    return Unopened(text if text and "0x" not in text else kind_of(node))
