"""A stand-in whose target runs on the original model, with the stand-in's attributes."""

import functools
from collections.abc import Callable
from typing import Any

from torchqual.declare.target import Call, as_model, locate, stand_in

HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def lending_stand_in(model: Any, target: str, replace: Callable[[Call], Call]) -> Any:
    """Like `stand_in`, for targets that keep state in attributes.

    Hooks, closures and users' own wrappers are bound to the original, and a pipeline reads and resets the twin. So the
    twin lends its attributes to the original for each call, and takes them back.
    """
    model = as_model(model, target)
    owner, name = locate(model, target)
    method = getattr(owner, name)
    function = replace(method)
    pairs: list[tuple[dict[str, Any], dict[str, Any], set[str]]] = []

    @functools.wraps(method, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        before = [dict(theirs) for theirs, _, _ in pairs]
        for theirs, ours, own in pairs:
            _copy(ours, theirs, own)
        try:
            return function(*args, **kwargs)
        finally:
            for (theirs, ours, own), saved in zip(pairs, before, strict=True):
                _copy(theirs, ours, own)
                _copy(saved, theirs, own)

    twin = node = stand_in(model, target, lambda _: call)
    for step in target.split("."):
        if model is owner:
            break
        pairs.append((vars(model), vars(node), {step, "_modules", *HOOKS}))
        model, node = getattr(model, step), getattr(node, step)
    pairs.append((vars(model), vars(node), {name, *HOOKS}))
    return twin


def _copy(source: dict[str, Any], into: dict[str, Any], own: set[str]) -> None:
    into.update({key: value for key, value in list(source.items()) if key not in own})
    for key in into.keys() - source.keys() - own:
        into.pop(key, None)
