"""torch's graph caches, and the code that their keys leave out."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import torch
from torch.fx import GraphModule, Node

from torchqual._compat.aoti import nodes_of
from torchqual._compat.patches import patchers_sources, patches
from torchqual._compat.probe import Feature, require
from torchqual._compat.tensors import pytree

TORCH_OPERATORS = {"aten", "prims", "higher_order", "export", "inductor", "_c10d_functional", "fsdp", "profiler"}


def around_cache_keys(extra: Callable[[GraphModule, bool], Any], field: str = "torchqual") -> Any:
    """A context in which a key also holds `extra(graph, traced)`, unless that is empty.

    A graph has one key as dynamo captured it, and another once it is `traced` down to operators.
    """
    require(Feature.CACHE_KEYS)
    from torch._inductor.codecache import FxGraphHashDetails

    describe = FxGraphHashDetails.__init__

    def extended(details: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        describe(details, graph, *args, **kwargs)
        if graph is not None and (more := extra(graph, type(details) is FxGraphHashDetails)):
            setattr(details, field, more)

    return patch.object(FxGraphHashDetails, "__init__", extended)


def bypass_cache(reason: str) -> NoReturn:
    """While a key is made: that cache is neither read nor written for this graph."""
    from torch._inductor.codecache import BypassFxGraphCache

    raise BypassFxGraphCache(reason)


def custom_calls(graph: GraphModule) -> list[tuple[Any, Node]]:
    """The operators from outside torch, each with the node that calls it or hands it to a higher-order one."""
    return [
        (operator, node)
        for node in nodes_of(graph)
        for operator in (node.target, *node.args[:1])
        if library_of(operator) is not None
    ]


def library_of(operator: Any) -> str | None:
    """The namespace of a custom operator, and None for anything else."""
    if not isinstance(operator, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return None
    namespace = str(operator).split(".")[0]
    return None if namespace in TORCH_OPERATORS else namespace


def promises_of(operator: Any, node: Node) -> str:
    """What Inductor takes on trust from a custom operator's schema, tags and fake implementation."""
    results = [
        (each.dtype, each.device.type, each.shape, each.stride() if each.layout == torch.strided else each.layout)
        if isinstance(each, torch.Tensor)
        else each
        for each in pytree.tree_leaves(node.meta.get("val"))
        if isinstance(each, torch.Tensor | int | float | torch.SymInt)
    ]
    return repr((str(operator._schema), sorted(map(str, operator.tags)), results))


def subclass_libraries(graph: GraphModule) -> set[str]:
    """Of the tensor subclasses from outside torch that a captured graph works on."""
    return tensor_libraries([node.meta.get("example_value") for node in nodes_of(graph)])


def tensor_libraries(tree: Any) -> set[str]:
    """Of the tensor subclasses from outside torch, also those inside another."""
    found = set()
    for tensor in pytree.tree_leaves(tree):
        if isinstance(tensor, torch.Tensor):
            found |= _owners([type(tensor)])
            if hasattr(tensor, "__tensor_flatten__"):
                found |= tensor_libraries([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    return found


class Overrides(NamedTuple):
    """What was done to torch from outside."""

    unseen: set[str]
    """Whose code may have changed without any key showing it."""
    keyed: list[str]
    """What a key can hold of the rest."""


def overrides(custom: Collection[Any] = ()) -> Overrides:
    """Patches of torch, and what was added to Inductor for torch's operators or these custom ones."""
    found = patches()
    added = _owners([function for operator, function in _rules() if operator in custom or not library_of(operator)])
    unseen = added | {patch.library for patch in found if not patch.version}
    return Overrides(unseen, [*(repr(patch) for patch in sorted(found) if patch.version), *patchers_sources()])


def overriding_libraries() -> set[str]:
    return overrides().unseen


def _rules() -> Iterator[tuple[Any, Any]]:
    def loaded(module: str) -> dict[str, Any]:
        """Nobody has added to a module that nobody imported."""
        return getattr(sys.modules.get(f"torch._inductor.{module}"), "__dict__", {})

    yield from loaded("decomposition").get("decompositions", {}).items()
    for table in ("lowerings", "user_lowerings"):
        yield from loaded("lowering").get(table, {}).items()
    kind = loaded("pattern_matcher").get("PatternMatcherPass", ())
    stages = [loaded(f"fx_passes.{stage}").values() for stage in ("pre_grad", "joint_graph", "post_grad")]
    held = [each for values in stages for value in values for each in (value if type(value) is list else [value])]
    for matcher in (each for each in held if isinstance(each, kind)):
        for (_, operator), entries in matcher.patterns.items():
            for entry in entries:
                yield operator, getattr(entry, "handler", None)
                yield operator, entry.extra_check
                # A replacement is kept only by the function that checks its match.
                if inspect.isfunction(entry.extra_check):
                    yield operator, inspect.getclosurevars(entry.extra_check).nonlocals.get("replace_fn")


def _owners(code: list[Any]) -> set[str]:
    modules = {getattr(getattr(each, "func", each), "__module__", None) or "torch" for each in code}
    return {name.split(".")[0] for name in modules} - {"torch"} - sys.stdlib_module_names
