"""Nested arguments and outputs, as a flat mapping from a readable path to each leaf."""

import copy
import dataclasses
import enum
from collections import deque
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchqual._util.errors import DeclarationError

MAX_DEPTH = 64
MAX_CALLS = 10_000


@dataclasses.dataclass(frozen=True)
class Branch:
    """Stands for a container, so that two trees with equal leaves but other containers differ."""

    kind: str


class Flat(dict[str, Any]):
    """A flattened tree: tensors, plain values and branches by path."""

    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.items() if isinstance(leaf, Tensor)}


def flatten(tree: Any, root: str = "output") -> Flat:
    """Flatten without copying. Arrays, floats and lists of numbers become tensors, beside a branch that says so."""
    if isinstance(tree, Flat):
        return tree
    flat = Flat()
    for path, node, is_leaf in _walk(tree, root, ()):
        if isinstance(node, Tensor):
            flat[path] = node
        elif (tensor := _as_tensor(node)) is not None:
            flat[f"type({path})"] = Branch(_kind(node))
            flat[path] = tensor
        elif is_leaf:
            flat[path] = _plain(node)
        else:
            flat[path] = Branch(_kind(node))
    return flat


def tensors_in(tree: Any, root: str = "") -> dict[str, Tensor]:
    """The tensors that really are in `tree`, by path."""
    return {path: node for path, node, _ in _walk(tree, root, ()) if isinstance(node, Tensor)}


def snapshot(tree: Any, root: str = "output") -> Flat:
    """A flat copy on the host, which later calls cannot change."""
    leaves = flatten(tree, root).items()
    return Flat({path: host_copy(leaf) if isinstance(leaf, Tensor) else leaf for path, leaf in leaves})


def host_copy(tensor: Tensor) -> Tensor:
    return plain_tensor(tensor).to("cpu", copy=True)


def plain_tensor(tensor: Tensor) -> Tensor:
    """The dense, whole, detached values of a tensor that may be sharded, sparse or nested."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        return tensor.full_tensor()
    if tensor.is_nested:
        return tensor.to_padded_tensor(0.0)
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.numel() > 0


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether the stretches of memory that two tensors span have a byte in common."""
    if not (has_storage(one) and has_storage(other)) or one.device != other.device:
        return False

    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    return one.data_ptr() < end(other) and other.data_ptr() < end(one)


def clone(tree: Any) -> Any:
    """A deep copy that keeps strides and shared storage, which compiled code can depend on."""
    memo: dict[int, Any] = {}
    storages: dict[int, torch.UntypedStorage] = {}
    for _, node, _ in _walk(tree, "", ()):
        if isinstance(node, torch.nn.Module):
            memo[id(node)] = node
        elif isinstance(node, Tensor) and id(node) not in memo:
            memo[id(node)] = _clone_tensor(node, storages)
    return copy.deepcopy(tree, memo)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply `function` inside tuples, lists, dicts and dataclasses. What does not change keeps its identity."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        before = dict(tree)
    elif isinstance(tree, tuple | list):
        before = dict(enumerate(tree))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        before = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    else:
        return tree
    after = {key: map_tensors(function, value) for key, value in before.items()}
    if all(after[key] is before[key] for key in before):
        return tree
    if isinstance(tree, tuple):
        return type(tree)(*after.values()) if hasattr(tree, "_fields") else type(tree)(after.values())
    result: Any = copy.copy(tree)
    for key, value in after.items():
        if isinstance(tree, dict | list):
            result[key] = value
        else:
            object.__setattr__(result, key, value)  # also for frozen dataclasses
    return result


def replace_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """`map_tensors`, and in place inside other objects that hold tensors, such as caches and distributions."""
    for _, node, is_leaf in list(_walk(tree, "", ())):
        if not (is_leaf or isinstance(node, dict | tuple | list) or dataclasses.is_dataclass(node)):
            fields = getattr(node, "__dict__", {})
            fields.update({name: map_tensors(function, value) for name, value in fields.items()})
    return map_tensors(function, tree)


def _clone_tensor(tensor: Tensor, storages: dict[int, torch.UntypedStorage]) -> Tensor:
    if not has_storage(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in storages:
        storages[storage.data_ptr()] = storage.clone()
    twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    twin.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin.requires_grad_(tensor.requires_grad)


def _walk(node: Any, path: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any, bool]]:
    if len(ancestors) > MAX_DEPTH:
        raise ValueError(f"{path[:60]}... is nested more than {MAX_DEPTH} levels deep; return a flatter structure")
    children = None if id(node) in ancestors else _children(node)
    yield path, node, children is None
    for step, child in children or ():
        yield from _walk(child, path + step, (*ancestors, id(node)))


def _children(node: Any) -> Iterable[tuple[str, Any]] | None:
    if isinstance(node, Tensor | np.ndarray | enum.Enum | ModuleType | str | type | torch.nn.Module) or _is_numeric(
        node
    ):
        return None
    if callable(node) and not any(isinstance(value, Tensor) for value in getattr(node, "__dict__", {}).values()):
        return None
    if isinstance(node, Mapping):
        return [(f"[{key!r}]", value) for key, value in node.items()]
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return [(f".{name}", getattr(node, name)) for name in node._fields]
    if isinstance(node, tuple | list | deque | ValuesView | ItemsView):
        return [(f"[{index}]", value) for index, value in enumerate(node)]
    if dataclasses.is_dataclass(node):
        return [(f".{field.name}", getattr(node, field.name)) for field in dataclasses.fields(node)]
    # Caches and latent distributions are plain objects that hold tensors.
    fields = {name: getattr(node, name) for name in getattr(type(node), "__slots__", ()) if hasattr(node, name)}
    fields |= getattr(node, "__dict__", {})
    return [(f".{name}", value) for name, value in fields.items()] or None


def _is_numeric(node: Any) -> bool:
    if isinstance(node, np.ndarray | np.generic):
        return node.dtype.kind in "biufc"
    if type(node) is list and node:
        return type(node[0]) in (int, float) and all(type(item) is type(node[0]) for item in node)
    return isinstance(node, float | complex) or hasattr(type(node), "__array_interface__")  # the latter: PIL images


def _as_tensor(node: Any) -> Tensor | None:
    if not _is_numeric(node):
        return None
    array = np.asarray(node)
    if array.dtype.kind not in "biufc":
        return None
    # torch cannot view read-only, reversed or byte-swapped arrays.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _plain(node: Any) -> Any:
    if node is None or type(node) in (bool, int, str, bytes):
        return node
    if isinstance(node, np.ndarray):
        return repr(node.tolist())
    if isinstance(node, set | frozenset):
        return repr(sorted(node, key=repr))
    # An address differs between processes, and says nothing about the value.
    return Branch(_kind(node)) if isinstance(node, torch.nn.Module) or " at 0x" in repr(node) else repr(node)


def _kind(node: Any) -> str:
    return type(node).__name__.removeprefix("immutable_")  # torch.fx's stand-ins for list and dict


def as_calls(inputs: Any) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Declared inputs as (args, kwargs), one pair a call."""
    form = "give a list with one entry a call: a tuple of arguments, a dict of keyword arguments, or one tensor"
    if isinstance(inputs, Tensor | Mapping | str) or not isinstance(inputs, Iterable):
        raise DeclarationError(f"`inputs` gave a {type(inputs).__name__}; {form}")
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
    for entry in inputs:
        if len(calls) == MAX_CALLS:
            raise DeclarationError(f"`inputs` gave more than {MAX_CALLS} calls; take a sample of them")
        if isinstance(entry, list):
            raise DeclarationError(f"input {len(calls) + 1} is a list, which could be one argument or several; {form}")
        calls.append(
            ((), dict(entry)) if isinstance(entry, Mapping) else (entry if type(entry) is tuple else (entry,), {})
        )
    if not calls:
        raise DeclarationError(f"`inputs` gave no inputs, so nothing could be proved; {form}")
    return calls
