"""Members that take pytest's fixtures and parameters."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torchqual.declare.declaration import Declaration

MEMBERS = ("model", "inputs", "golden", "rejected", "reset")
"""Each takes one argument of ours, and then any fixtures."""


def _required(function: Any) -> list[inspect.Parameter]:
    if not inspect.isfunction(function):
        return []
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    parameters = list(inspect.signature(function).parameters.values())[2:]
    return [each for each in parameters if each.kind in named and each.default is each.empty]


def _fixtures_of(declared: type[Declaration], member: str) -> list[str]:
    parameters = _required(inspect.getattr_static(declared, member))
    return [each.name for each in parameters if member != "run" or each.kind is each.KEYWORD_ONLY]


def fixture_names(declared: type[Declaration]) -> list[str]:
    return list(dict.fromkeys(name for member in MEMBERS for name in _fixtures_of(declared, member)))


def run_may_take_fixtures(declared: type[Declaration]) -> bool:
    """Its keyword-only arguments are fixtures where an input does not give them."""
    return bool(_fixtures_of(declared, "run"))


def with_fixtures(
    declared: type[Declaration], value_of: Callable[[str], Any], attributes: Mapping[str, Any]
) -> type[Declaration]:
    """A subclass whose members need no fixtures. `attributes` are what fixtures have set on the test's `self`."""

    def supplied(member: str) -> Callable[..., Any]:
        function, names = getattr(declared, member), _fixtures_of(declared, member)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = list(inspect.signature(function).parameters)[: len(args)] if member != "run" else []
            return function(
                *args, **{name: value_of(name) for name in names if name not in (*given, *kwargs)}, **kwargs
            )

        return call

    def __init__(self: Declaration) -> None:
        vars(self).update(attributes)

    members = {member: supplied(member) for member in (*MEMBERS, "run") if _fixtures_of(declared, member)}
    return type(declared.__name__, (declared,), {**members, "__init__": __init__, "__module__": declared.__module__})
