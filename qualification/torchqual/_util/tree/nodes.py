"""What is inside a value, and how to put something else there."""

import copy
import dataclasses
import functools
import struct
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchqual._util.tree.leaves import is_leaf, kind_of, plain_value
from torchqual._util.tree.tensors import has_values, plain_tensor

SEQUENCES = (tuple, list, deque, MappingView)
CONTAINERS = (*SEQUENCES, dict, MappingProxyType, set, frozenset, np.ndarray, np.void)


class Place(Enum):
    ITEM = auto()
    ATTRIBUTE = auto()
    READ_ONLY = auto()


class Part(NamedTuple):
    step: str
    """What it adds to the path."""
    value: Any
    place: Place
    key: Any = None


@dataclasses.dataclass(frozen=True)
class Contents:
    """What was taken out of a sealed value, by the step that each adds to the path."""

    kind: str
    values: Mapping[str, Any]


def parts_of(node: Any) -> list[Part]:
    """Looking at them runs none of the model's code, and uses nothing up."""
    if is_leaf(node) or is_code(node):
        return []
    if isinstance(node, Contents):
        return [Part(step, value, Place.ITEM, step) for step, value in node.values.items()]
    attributes = attributes_of(node)
    if isinstance(node, Mapping):
        return _mapping_parts(node, attributes)
    return _items(node) + [Part(f".{name}", value, Place.ATTRIBUTE, name) for name, value in attributes.items()]


def is_sealed(node: Any) -> bool:
    """Whether it holds more than its parts: it is code, is yet to be computed, or keeps its state in C."""
    if is_leaf(node) or isinstance(node, CONTAINERS):
        return False
    return is_code(node) or isinstance(node, Iterator | Future) or has_native_state(node)


def is_code(node: Any) -> bool:
    """A function, a module or another callable. What it refers to is not the caller's to copy or change."""
    if isinstance(node, torch.nn.Module):
        return True
    if not callable(node) or isinstance(node, CONTAINERS):
        return False
    return has_native_state(node) or not any(isinstance(each, Tensor) for each in attributes_of(node).values())


def attributes_of(node: Any) -> dict[str, object]:
    """Dataclass fields, the slots of every base class, and the instance's dict."""
    found = {}
    if dataclasses.is_dataclass(node):
        found = {each.name: getattr(node, each.name) for each in dataclasses.fields(node) if hasattr(node, each.name)}
    for slot in _slots(node):
        with suppress(AttributeError):  # it was never set
            found[slot.__name__] = slot.__get__(node)
    if type(node).__dictoffset__:
        found |= vars(node)
    found.pop("__orig_class__", None)  # typing's note on an instance of a generic class
    return found


def has_native_state(node: object) -> bool:
    """Whether it is larger than its attributes account for. pickle tells by the same sum."""
    cls = type(node)
    pointers = len(_slots(node)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__itemsize__ > 0 or cls.__basicsize__ > object.__basicsize__ + pointers * struct.calcsize("P")


def with_parts(node: Any, changed: list[Part], *, in_place: bool) -> Any:
    """`node` with these parts in place of its own. What cannot be written to is made anew, even `in_place`."""
    items = {part.key: part.value for part in changed if part.place is Place.ITEM}
    if isinstance(node, Contents):
        return Contents(node.kind, {**node.values, **items})
    if items and (rebuilt := _rebuilt(node, items)) is not None:
        for name, value in attributes_of(node).items():
            object.__setattr__(rebuilt, name, value)
        node = rebuilt
    else:
        node = node if in_place else _shallow_copy(node)
        for key, value in items.items():
            node[key] = value
    for part in changed:
        if part.place is Place.ATTRIBUTE:
            _set_attribute(node, part.key, part.value)
    return node


def _items(node: Any) -> list[Part]:
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return [Part(f".{name}", node[index], Place.ITEM, index) for index, name in enumerate(node._fields)]
    if isinstance(node, SEQUENCES):
        return [Part(f"[{index}]", value, Place.ITEM, index) for index, value in enumerate(node)]  # type: ignore[arg-type]
    if isinstance(node, set | frozenset):
        members = sorted(node, key=_rank)
        return [Part(f"[member {index}]", value, Place.ITEM, id(value)) for index, value in enumerate(members)]
    if isinstance(node, np.ndarray | np.void) and node.dtype.names:
        return [Part(f"[{name!r}]", node[name], Place.READ_ONLY) for name in node.dtype.names]
    if isinstance(node, np.void):
        return [Part(".bytes", node.tobytes(), Place.READ_ONLY)]
    if isinstance(node, np.ndarray):
        return [Part(str(list(index)), value, Place.ITEM, index) for index, value in np.ndenumerate(node)]
    return []


def _mapping_parts(node: Mapping[Any, Any], attributes: dict[str, object]) -> list[Part]:
    items = dict(node.items())
    parts = []
    listed = False
    for name, value in attributes.items():
        if value is None or (name in items and items[name] is value):
            continue  # Hugging Face's outputs give each item as an attribute too, and None for those left out
        if not (listed or isinstance(node, dict)) and _same_items(value, items):
            # A UserDict and its like keep their items here, so this is where to change them.
            parts.append(Part("", value, Place.ATTRIBUTE, name))
            listed = True
        else:
            parts.append(Part(f".{name}", value, Place.ATTRIBUTE, name))
    if listed:
        return parts
    place = Place.ITEM if isinstance(node, dict | MappingProxyType) else Place.READ_ONLY
    entries = []
    for index, (key, value) in enumerate(items.items()):
        if _is_printable(key):
            entries.append(Part(f"[{key!r}]", value, place, key))
        else:
            entries += [Part(f"[key {index}]", key, Place.READ_ONLY), Part(f"[value {index}]", value, place, key)]
    return entries + parts


def _same_items(value: object, items: Mapping[Any, Any]) -> bool:
    return isinstance(value, dict) and value.keys() == items.keys() and all(value[key] is items[key] for key in items)


def _is_printable(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_printable, key))
    return isinstance(key, str | int) or (is_leaf(key) and not isinstance(key, Tensor))


def _rank(member: Any, depth: int = 4) -> tuple[str, float]:
    """An order for the members of a set that depends on their values, and not on their addresses."""
    if isinstance(member, Tensor) and has_values(member):
        values = plain_tensor(member).cpu()
        numbers = (values.abs() if values.is_complex() else values).double().nan_to_num(0, 0, 0).reshape(-1)
        # Uneven weights, since plain sums are often equal, as those of probabilities are.
        return str(list(values.shape)), float(numbers @ torch.arange(1, len(numbers) + 1).double().sin())
    if isinstance(member, float):
        return "", member
    if is_leaf(member) and not isinstance(member, Tensor | np.ndarray | list):
        return repr(plain_value(member)), 0.0
    ranks = [_rank(part.value, depth - 1) for part in parts_of(member)] if depth else []
    return kind_of(member) + "".join(text for text, _ in ranks), sum(number for _, number in ranks)


def _rebuilt(node: Any, items: Mapping[Any, Any]) -> Any:
    """A new container with `items`, or None for one that takes them by assignment."""
    cls = type(node)
    if isinstance(node, set | frozenset):
        return cls(items.get(id(member), member) for member in node)
    if isinstance(node, MappingProxyType):
        return cls({**node, **items})
    if not isinstance(node, tuple | MappingView):
        return None
    values = [items.get(index, value) for index, value in enumerate(node)]  # type: ignore[arg-type]
    if isinstance(node, MappingView):
        return dict(enumerate(values)).values()
    # torch.return_types are made in C. Any other tuple's constructor may take what it likes.
    return cls(values) if hasattr(cls, "n_fields") else tuple.__new__(cls, values)


def _shallow_copy(node: Any) -> Any:
    if has_native_state(node) or isinstance(node, SimpleNamespace):
        return copy.copy(node)
    twin = object.__new__(type(node))
    for name, value in attributes_of(node).items():
        _set_attribute(twin, name, value)
    return twin


def _set_attribute(node: Any, name: str, value: object) -> None:
    """Past the class's own rules, which may forbid it, as a frozen dataclass's do."""
    slot = next((slot for slot in _slots(node) if slot.__name__ == name), None)
    if slot is None:
        vars(node)[name] = value
    else:
        slot.__set__(node, value)


def _slots(node: object) -> tuple[MemberDescriptorType, ...]:
    cls: type = type(node)
    return _slots_of_class(cls)


@functools.lru_cache(maxsize=1024)
def _slots_of_class(cls: type) -> tuple[MemberDescriptorType, ...]:
    """By their descriptors, which have the mangled names of private slots."""
    bases = [vars(base) for base in reversed(cls.__mro__) if "__slots__" in vars(base)]
    return tuple(member for base in bases for member in base.values() if isinstance(member, MemberDescriptorType))
