"""Keeps the user's logs and counters out of the guards: compiled code writes to empty ones, merged in afterwards."""

import inspect
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from torchqual._util.errors import DeclarationError

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


@dataclass(frozen=True)
class _Path:
    text: str
    start: object | None
    """The namespace in which the first name is looked up. None stands for each call's arguments."""
    names: list[str]


class _Place(NamedTuple):
    holder: object
    name: str
    value: object


class Bookkeeping:
    """Dotted paths that start at `self`, at an argument or a global of the region's forward, or at a Python module.

    They are followed at every call, since trainers replace a global context at every step.
    """

    def __init__(self, region: str, module: Any, paths: Sequence[str]) -> None:
        self._signature = inspect.signature(module.forward)
        self._paths = [self._parse(region, module, path) for path in paths]

    def _parse(self, region: str, module: Any, path: str) -> _Path:
        names = path.split(".")
        if names[0] == "self" and len(names) > 1:
            return _Path(path, module, names[1:])
        if names[0] in self._signature.parameters:
            return _Path(path, None, names)
        own_globals = getattr(inspect.unwrap(module.forward), "__globals__", {})
        if names[0] in own_globals:
            return _Path(path, own_globals, names)
        for split in reversed(range(1, len(names))):
            imported = sys.modules.get(".".join(names[:split]))
            if imported is not None and names[split] in vars(imported):
                return _Path(path, vars(imported), names[split:])
        raise DeclarationError(
            f"bookkeeping {path!r} is nothing that {region} can reach; start it with one of "
            f"{['self', *self._signature.parameters]}, with a global of that forward, or with an imported module"
        )

    @contextmanager
    def swapped(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Arguments]:
        """The arguments to call with. What the call wrote is kept only if the block ends normally."""
        if not self._paths:
            yield args, kwargs
            return
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        found = [place for path in self._paths if (place := _locate(path, bound.arguments))]
        # Two paths may lead to one place.
        places = list({(id(place.holder), place.name): place for place in found}.values())
        with ExitStack() as restore:
            for holder, name, value in places:
                _put(holder, name, _empty(value))
                restore.callback(_put, holder, name, value)
            yield bound.args, bound.kwargs
            written = [_get(place.holder, place.name) for place in places]
        for (holder, name, value), scratch in zip(places, written, strict=True):
            _put(holder, name, _merge(value, scratch))


def _locate(path: _Path, arguments: Mapping[str, Any]) -> _Place | None:
    """The end of `path`, or None where this call has None on the way."""
    holder = value = arguments if path.start is None else path.start
    for name in path.names:
        holder = vars(value) if isinstance(value, ModuleType) else value
        try:
            value = _get(holder, name)
        except (AttributeError, KeyError):
            raise DeclarationError(f"bookkeeping {path.text!r}: {type(value).__name__} has no {name!r}") from None
        if value is None:
            return None
    if type(value) not in (list, set, dict, Counter, defaultdict, int):
        raise DeclarationError(
            f"bookkeeping {path.text!r} is a {type(value).__name__}; "
            "name a list, set, dict, Counter, defaultdict or int"
        )
    return _Place(holder, path.names[-1], value)


def _get(holder: Any, name: str) -> Any:
    return holder[name] if isinstance(holder, MutableMapping) else getattr(holder, name)


def _put(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, MutableMapping):
        holder[name] = value
    elif isinstance(holder, threading.local):
        setattr(holder, name, value)
    else:
        object.__setattr__(holder, name, value)  # also for frozen dataclasses


def _empty(value: Any) -> Any:
    make: Callable[[], Any] = type(value)
    return defaultdict(value.default_factory) if isinstance(value, defaultdict) else make()


def _merge(kept: Any, written: Any) -> Any:
    if isinstance(kept, int):
        return kept + written
    if isinstance(kept, list):
        kept.extend(written)
    elif isinstance(kept, set | Counter):
        kept.update(written)
    else:
        counts = getattr(kept, "default_factory", None) is int
        for key, value in written.items():
            grows = key in kept and (counts or isinstance(kept[key], list | set | dict))
            kept[key] = _merge(kept[key], value) if grows else value
    return kept
