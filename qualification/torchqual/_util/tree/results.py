"""Opening what is sealed in a call's result: iterators, closures, modules and objects written in C."""

import copyreg
import functools
import hashlib
import io
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn

from torchqual._util.tree.flat import Flat, function_kind
from torchqual._util.tree.leaves import Branch, Unopened, kind_of
from torchqual._util.tree.nodes import CONTAINERS, Contents, attributes_of, has_native_state, is_sealed
from torchqual._util.tree.tensors import has_storage
from torchqual._util.tree.walk import map_tensors, tensors_in, transformed

MOST_ITEMS = 10_000
MOST_BYTES = 2**31
"""An iterator that gives more than either may be endless. The rest of it counts as unseen."""


def drained(result: Any) -> Any:
    """`result` with its iterators run to their end and its other sealed values opened, ready for `flatten`.

    Call it once, while the model's call is still being watched, since a generator may run the model as it goes.
    What it returns is for looking at: an iterator or a closure has been replaced by its contents.
    """
    return result if isinstance(result, Flat) else transformed(_opened, result, cut_circles=True)


def _opened(node: Any) -> Any:
    if not is_sealed(node):
        return node
    if isinstance(node, Iterator) and not isinstance(node, io.IOBase):
        return _drain(node)
    if isinstance(node, Future):
        return Contents("Future", {".result()": node.result()})
    if isinstance(node, nn.Module):
        return _module(node)
    if callable(node) and (code := _code(node)) is not None:
        return code
    if has_native_state(node):
        return _pickled(node)
    return Contents(kind_of(node), _attribute_steps(node))


def _drain(iterator: Iterator[Any]) -> Contents | Unopened:
    """All iterators are of one kind, since Dynamo returns a generator as an iterator over a list."""
    if isinstance(iterator, GeneratorType) and iterator.gi_frame is None:
        return Unopened("generator", "had been used up")
    items: list[tuple[Any, Any]] = []
    ending: dict[str, object] = {}
    size = 0
    while True:
        try:
            item = next(iterator)
        except StopIteration as stop:
            if stop.value is not None:
                ending[".value"] = stop.value
            break
        if len(items) == MOST_ITEMS or size > MOST_BYTES:
            reason = f"was not at its end after {MOST_ITEMS} items or {MOST_BYTES >> 30} GiB"
            ending["[rest]"] = Unopened("iterator", reason)
            break
        item = drained(item)  # at once: the groups of itertools.groupby last only until the next one
        items.append((item, map_tensors(_copy, item)))
        size += sum(tensor.nbytes for tensor in _ordinary_tensors(item))
    values = {f"[{index}]": _as_yielded(item, copy) for index, (item, copy) in enumerate(items)}
    held = {step: value for step, value in _attribute_steps(iterator).items() if isinstance(value, Tensor)}
    return Contents("iterator", values | ending | held)


def _as_yielded(item: Any, copy: Any) -> Any:
    """A stream may write each item over the last. Then every one is compared, and both sides must do so."""
    now, then = _ordinary_tensors(item), _ordinary_tensors(copy)
    with suppress(RuntimeError):  # CUDA graphs make an overwritten output unreadable
        if len(now) == len(then) and all(map(_same_values, now, then)):
            return item
    return Contents("value that a later item overwrote", {".as_yielded": copy})


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if has_storage(tensor) else tensor


def _ordinary_tensors(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree).values() if has_storage(tensor)]


def _same_values(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def _module(module: nn.Module) -> Contents:
    """Layer by layer and without their names, so that a compiled wrapper equals the module that it wraps."""
    machinery = vars(nn.Module()).keys()
    layers = []
    for layer in module.modules():
        weights = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        own: dict[str, object] = {f".{name}": weight.detach() for name, weight in weights}
        for name, value in vars(layer).items():
            if name not in machinery and not callable(value) and (not name.startswith("_") or tensors_in(value)):
                own[f".{name}"] = value
        if own or not list(layer.children()):
            layers.append(Contents(kind_of(layer), own))
    return Contents("module", {f"[layer {index}]": layer for index, layer in enumerate(layers)})


def _code(node: Any) -> Contents | Branch | None:
    """A function by its code and the values that are bound to it. None for any other callable."""
    if isinstance(node, FunctionType):
        bound = {".__defaults__": node.__defaults__, ".__kwdefaults__": node.__kwdefaults__} | _attribute_steps(node)
        for name, cell in zip(node.__code__.co_freevars, node.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable was never set
                bound[f".{name}"] = cell.cell_contents
        return Contents(function_kind(node), {step: value for step, value in bound.items() if value is not None})
    if isinstance(node, functools.partial):
        return Contents("partial", {".func": node.func, ".args": node.args, ".keywords": node.keywords})
    if isinstance(node, MethodType):
        return Contents(f"method {node.__name__}", {".self": node.__self__})
    if isinstance(node, BuiltinMethodType | MethodWrapperType) and isinstance(node.__self__, (Tensor, *CONTAINERS)):
        return Contents(f"method {node.__name__}", {".self": node.__self__})
    if isinstance(getattr(node, "__name__", None), str):  # built-ins and operators
        return Branch(f"function {node.__name__}")
    return None


def _pickled(node: Any) -> Contents | Branch | Unopened:
    """An object written in C shows its state only to pickle."""
    kind = kind_of(node)
    if isinstance(node, memoryview):
        return Contents(kind, {".bytes": node.tobytes(), ".shape": node.shape, ".format": node.format})
    if isinstance(node, torch.UntypedStorage):
        return Contents(kind, {".bytes": torch.empty(0, dtype=torch.uint8, device=node.device).set_(node)})
    try:
        reduced = copyreg.dispatch_table.get(type(node), lambda value: value.__reduce_ex__(4))(node)
    except Exception:  # each type refuses in its own way
        return Unopened(kind)
    if isinstance(reduced, str):  # the name of a global
        return Branch(f"{kind} {reduced}")
    _, arguments, *state = reduced
    if state and isinstance(state[0], bytes):
        # A format of its own, which may write one value in several ways.
        return Unopened(kind, digest=hashlib.sha256(state[0]).hexdigest())
    values = {".arguments": arguments} | {f".state[{index}]": each for index, each in enumerate(state)}
    return Contents(kind, values | _attribute_steps(node))


def _attribute_steps(node: Any) -> dict[str, object]:
    return {f".{name}": value for name, value in attributes_of(node).items()}
