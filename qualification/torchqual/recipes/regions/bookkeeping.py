"""Keeps the user's logs and counters out of the guards: compiled code writes to empty ones, merged in afterwards."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torchqual._util.errors import DeclarationError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Bookkeeping:
    """Dotted paths that start at `self`, or at an argument of the region's forward."""

    def __init__(self, region: str, module: Any, paths: Sequence[str]) -> None:
        self._module, self._paths = module, paths
        self._signature = inspect.signature(module.forward)
        roots = ["self", *self._signature.parameters]
        for path in paths:
            if path == "self" or path.split(".")[0] not in roots:
                raise DeclarationError(
                    f"bookkeeping {path!r} is no part of what {region} is given; start it with one of {roots}"
                )

    @contextmanager
    def swapped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Arguments]:
        """The arguments to call with. What the call wrote is kept only if the block ends normally."""
        if not self._paths:
            yield args, kwargs
            return
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        places = [place for path in self._paths if (place := self._locate(path, bound.arguments))]
        # Two paths may lead to one place.
        places = list({(id(holder), name): (holder, name, value) for holder, name, value in places}.values())
        with ExitStack() as restore:
            for holder, name, value in places:
                _put(holder, name, _empty(value))
                restore.callback(_put, holder, name, value)
            yield bound.args, bound.kwargs
            written = [_get(holder, name) for holder, name, _ in places]
        for (holder, name, value), scratch in zip(places, written, strict=True):
            _put(holder, name, _merge(value, scratch))

    def _locate(self, path: str, arguments: dict[str, Any]) -> tuple[Any, str, Any] | None:
        """The holder, name and value at the end of `path`, or None where this call has None on the way."""
        names = path.split(".")
        holder = value = {"self": self._module} if names[0] == "self" else arguments
        for name in names:
            try:
                holder, value = value, _get(value, name)
            except (AttributeError, KeyError):
                raise DeclarationError(f"bookkeeping {path!r}: {type(value).__name__} has no {name!r}") from None
            if value is None:
                return None
        if type(value) not in (list, set, dict, Counter, defaultdict, int):
            raise DeclarationError(
                f"bookkeeping {path!r} is a {type(value).__name__}; name a list, set, dict, Counter, defaultdict or int"
            )
        return holder, names[-1], value


def _get(holder: Any, name: str) -> Any:
    return holder[name] if isinstance(holder, MutableMapping) else getattr(holder, name)


def _put(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, MutableMapping):
        holder[name] = value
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
