"""An FX graph, written down as steps."""

import functools
import linecache
import os
import re
import sysconfig
import weakref
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchqual._compat.kernels.maps import Source, Step, digest_of

UNKNOWN = "?"
MOST_LITERAL = 64
"""Inductor writes a small constant into its kernels, so the map keeps that value too."""
_FUNCTIONAL = {
    "torch.ops.aten.copy_.default": "torch.ops.aten.copy.default",
    # What a kernel wrote need not have the strides that a view asks for.
    "torch.ops.aten.view.default": "torch.ops.aten.reshape.default",
    "torch.ops.aten._unsafe_view.default": "torch.ops.aten.reshape.default",
}
_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_PLUMBING = re.compile(r"/(torch|torchqual)/|/transformers/(utils|integrations|pytorch_utils)|^<")


class WrittenGraph:
    """Passes change a graph in place, so it is written down before they run."""

    def __init__(self, module: GraphModule) -> None:
        self.graph = weakref.ref(module.graph)
        self.steps: dict[str, Step] = {}
        self.functions: dict[str, str] = {}
        self.inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
        self.constants = {node.name: str(node.target) for node in module.graph.find_nodes(op="get_attr")}
        self.final: dict[str, str] = {}
        """For an input that the graph writes to, the step that gives its last value."""
        self.results: list[str | None] = []
        for node in module.graph.nodes:
            if node.op == "output":
                results = node.args[0] if isinstance(node.args[0], list | tuple) else node.args[:1]
                self.results = [self._name(each) if isinstance(each, Node) else None for each in results]
            else:
                self._add(module, node)

    def _name(self, node: Node) -> str:
        return self.final.get(node.name, node.name)

    def _add(self, module: GraphModule, node: Node) -> None:
        step = self.steps[node.name] = Step(node.name, "", module=_module_of(node), source=_source_of(node))
        if isinstance(value := node.meta.get("val"), Tensor) and value.layout == torch.strided:
            step.dtype, step.order = str(value.dtype).removeprefix("torch."), _order_of(value)
            step.shape = [size if isinstance(size, int) else -1 for size in value.shape]
        try:
            if node.op == "get_attr":
                self._add_attribute(step, attrgetter(str(node.target))(module))
            elif node.op != "placeholder":
                step.reads = [self._name(each) for each in node.all_input_nodes]
                name = _operator_of(node)
                step.operator, step.arguments = _FUNCTIONAL.get(name, name), _arguments_of(node, self.final)
                if node.target is torch.ops.aten.copy_.default:
                    self.final[node.all_input_nodes[0].name] = node.name
        except TypeError:
            step.operator = UNKNOWN

    def _add_attribute(self, step: Step, value: object) -> None:
        if isinstance(value, GraphModule):
            self.functions[step.name] = _function_of(step.name, value)
        elif type(value) in (Tensor, torch.nn.Parameter) and isinstance(value, Tensor):
            step.dtype = str(value.dtype).removeprefix("torch.")
            if 0 < value.numel() <= MOST_LITERAL and value.layout == torch.strided and not value.is_meta:
                from torch.utils._mode_utils import no_dispatch

                with no_dispatch():
                    numbers = _text(value.tolist(), {})
                step.operator = "torch.tensor"
                step.arguments = f"{numbers}, dtype={value.dtype}, device={str(value.device)!r}"


def _function_of(name: str, module: GraphModule) -> str:
    inputs, lines = [], []
    for node in module.graph.nodes:
        if node.op == "placeholder":
            inputs.append(node.name)
        elif node.op == "output":
            lines.append(f"return {_text(node.args[0], {})}")
        else:
            # Attention runs its subgraphs under vmap, which would call a primitive once for each element.
            operator = _operator_of(node).replace("prims.convert_element_type.default", "aten.to.dtype")
            if ".prims." in operator:
                raise TypeError(operator)
            lines.append(f"{node.name} = {operator}({_arguments_of(node, {})})")
    return "\n    ".join([f"def {name}({', '.join(inputs)}):", *lines])


def _operator_of(node: Node) -> str:
    if node.op != "call_function":
        raise TypeError(node.op)
    return _qualified_name(node.target)


@functools.cache
def _qualified_name(operator: Any) -> str:
    from torch.fx.node import _get_qualified_name

    name = _get_qualified_name(operator).removeprefix("_")
    if not re.fullmatch(r"(torch|operator|math)(\.\w+)+", name):
        raise TypeError(name)
    return name


def _arguments_of(node: Node, renamed: Mapping[str, str]) -> str:
    named = (f"{name}={_text(value, renamed)}" for name, value in node.kwargs.items())
    return ", ".join([*(_text(value, renamed) for value in node.args), *named])


def _text(value: object, renamed: Mapping[str, str]) -> str:
    """Raises TypeError for what has no literal."""
    if isinstance(value, Node):
        return renamed.get(value.name, value.name)
    if isinstance(value, list):
        return f"[{', '.join(_text(each, renamed) for each in value)}]"
    if isinstance(value, tuple):
        return f"({''.join(f'{_text(each, renamed)}, ' for each in value)})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_text(each, renamed)}' for key, each in value.items())}}}"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, torch._ops.OpOverload):
        return _qualified_name(value)
    if value is None or isinstance(
        value, int | float | complex | str | torch.dtype | torch.layout | torch.memory_format
    ):
        return repr(value)
    raise TypeError(type(value))


def _order_of(tensor: Tensor) -> list[int]:
    # A hint adds no guard. A size that depends on data has none, and is taken to be large.
    strides = [each if isinstance(each, int) else each.node.hint or 2**62 for each in tensor.stride()]
    return sorted(range(tensor.ndim), key=lambda axis: -(strides[axis] or 2**63))


def _module_of(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return _plain_path(list(stack.values())[-1][0]) if stack else ""


@functools.lru_cache(maxsize=4096)
def _plain_path(path: str) -> str:
    """dynamo names a module by the expression that reached it, such as `L['self']._modules['layers'][1].mlp`."""
    names = re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\['\w+'\]", "", path))
    return ".".join(name for name in names if name not in ("_modules", "_orig_mod", "__self__", "getattr"))


def _source_of(node: Node) -> Source | None:
    return _users_frame(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _users_frame(trace: str) -> Source | None:
    frames = _FRAME.findall(trace)
    standard = os.path.join(sysconfig.get_path("stdlib"), "")
    own = [
        (file, line)
        for file, line in frames
        if not _PLUMBING.search(file) and (not file.startswith(standard) or "site-packages" in file)
    ]
    if not frames:
        return None
    file, line = (own or frames)[-1]
    return Source(file, int(line), digest_of(linecache.getline(file, int(line))))
