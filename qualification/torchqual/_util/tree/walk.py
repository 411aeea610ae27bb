"""Reading and changing the tensors in a tree."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchqual._util.tree.leaves import Branch
from torchqual._util.tree.nodes import Place, parts_of, with_parts
from torchqual._util.tree.tensors import has_storage

MAX_DEPTH = 64
CIRCLE = Branch("reference to what holds it")


def walk(node: Any, path: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every node with its path, parents first. A reference to one of its own ancestors is given as CIRCLE."""
    _require_depth(len(ancestors), path)
    if id(node) in ancestors:
        yield path, CIRCLE
        return
    yield path, node
    for part in parts_of(node):
        yield from walk(part.value, path + part.step, (*ancestors, id(node)))


def transformed(replace: Callable[[Any], Any], tree: Any, *, in_place: bool = False, cut_circles: bool = False) -> Any:
    """`tree` with `replace(node)` for each node, parents first. What does not change keeps its identity.

    In a copy, a reference to one of its own ancestors still leads to the original, unless `cut_circles`.
    """
    done: dict[int, tuple[Any, Any]] = {}  # with the node itself, so that its id is not given out again

    def visit(node: Any, path: str, depth: int) -> Any:
        _require_depth(depth, path)
        if isinstance(node, Tensor):
            return replace(node)
        if id(node) in done:
            return done[id(node)][1]
        result = replace(node)
        done[id(node)] = node, CIRCLE if cut_circles else result
        changed = []
        for part in parts_of(result):
            if part.place is not Place.READ_ONLY:
                value = visit(part.value, path + part.step, depth + 1)
                if value is not part.value:
                    changed.append(part._replace(value=value))
        if changed:
            result = with_parts(result, changed, in_place=in_place)
        done[id(node)] = node, result
        return result

    return visit(tree, "", 0)


def tensors_in(tree: Any, root: str = "") -> dict[str, Tensor]:
    """The tensors that really are in `tree`, by path."""
    return {path: node for path, node in walk(tree, root) if isinstance(node, Tensor)}


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply `function` to each tensor. `tree` stays as it is: whatever holds a changed tensor is copied."""
    return transformed(lambda node: function(node) if isinstance(node, Tensor) else node, tree)


def replace_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """`map_tensors` in place, so that whoever else holds a cache or a list sees the change. Tuples are made anew."""
    return transformed(lambda node: function(node) if isinstance(node, Tensor) else node, tree, in_place=True)


def clone(tree: Any) -> Any:
    """A deep copy that keeps strides and shared storage, which compiled code can depend on. Modules are shared."""
    memo: dict[int, Any] = {}
    storages: dict[int, torch.UntypedStorage] = {}
    nodes = [node for _, node in walk(tree)]  # kept, since the memo goes by their ids
    for node in nodes:
        if isinstance(node, torch.nn.Module):
            memo[id(node)] = node
        elif isinstance(node, Tensor) and id(node) not in memo:
            memo[id(node)] = _clone_tensor(node, storages)
    return copy.deepcopy(tree, memo)


def _clone_tensor(tensor: Tensor, storages: dict[int, torch.UntypedStorage]) -> Tensor:
    if not has_storage(tensor) or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in storages:
        storages[storage.data_ptr()] = storage.clone()
    twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    twin.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin.requires_grad_(tensor.requires_grad)


def _require_depth(depth: int, path: str) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path[:60]}... is nested more than {MAX_DEPTH} levels deep; return a flatter structure")
