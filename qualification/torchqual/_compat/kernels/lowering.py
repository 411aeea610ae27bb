"""Follows one graph through Inductor's passes, its lowering and its scheduler, and makes its kernel map."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch._inductor import ir
from torch._inductor.codegen.wrapper import KernelCallLine
from torch.fx import Node

from torchqual._compat.kernels.maps import MARK, KernelMap, Sighting, Stop, result_variable
from torchqual._compat.kernels.steps import WrittenGraph


@dataclass
class _Lowered:
    node: str
    data: Any
    """A buffer, or loops that may yet become one."""
    operations: int
    """How many had been registered by then. Any later one that writes to the buffer ends this value."""


class Mapper:
    def __init__(self, written: WrittenGraph) -> None:
        self.written = written
        self.replaced: dict[str, str] = {}
        """By name, the node that a pass put in another's place."""
        self.lowered: list[_Lowered] = []
        self.results: dict[int, tuple[str, Any]] = {}
        self.variables: dict[str, str] = {}
        """For the graph's inputs and constants."""

    def follows(self, module: Any) -> bool:
        """Names mean nothing in a graph that was built anew."""
        inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
        return module.graph is self.written.graph() and inputs == self.written.inputs

    def note_lowered(self, graph: Any, node: Node, result: Any, operations_before: int) -> None:
        if not isinstance(result, ir.MutableBox | ir.Buffer):
            return
        data = _unboxed(result)
        if node.op == "get_attr" and isinstance(data, ir.ConstantBuffer):
            names = [name for name, target in self.written.constants.items() if target == node.target]
            self.variables |= dict.fromkeys(names, data.get_name())
        if node.op != "call_function":
            return
        self.lowered.append(_Lowered(node.name, data, len(graph.operations)))
        self.results[id(data)] = node.name, data
        if node.target is torch.ops.aten.convolution.default and isinstance(data, ir.Loops):
            self._note_bare_convolution(graph, node, data, operations_before)
        if _is_sorts_order(node) and isinstance(data, ir.Loops):
            # Triton keeps it in narrower integers. It cannot be worked out again, since ties may fall either way.
            self.lowered += [
                _Lowered(node.name, graph.try_get_buffer(name), len(graph.operations)) for name in data.get_read_names()
            ]

    def note_copy(self, graph: Any, source: Any, copy: Any) -> None:
        """A library call gets a copy of an operand that has no buffer, or the wrong strides."""
        if known := self.results.get(id(_unboxed(source))):
            self.lowered.append(_Lowered(known[0], _unboxed(copy), len(graph.operations)))

    def _note_bare_convolution(self, graph: Any, node: Node, data: Any, operations_before: int) -> None:
        """On a GPU the bias is added by the next kernel, so the step is split likewise."""
        step, last = self.written.steps.get(node.name), graph.operations[operations_before:][-1:]
        is_bare = last and isinstance(last[0], ir.ExternKernelAlloc | ir.TemplateBuffer)
        if not (step and is_bare and list(last[0].get_size()) == list(data.get_size())):
            return
        image, weight, bias, rest = step.arguments.split(", ", 3)
        if bias in step.reads:
            reads = [name for name in step.reads if name != bias]
            bare = replace(step, name=f"{step.name}_bare", arguments=f"{image}, {weight}, None, {rest}", reads=reads)
            shape = [-1] + [1] * (len(data.get_size()) - 2)
            step.operator, step.reads = "torch.ops.aten.add.Tensor", [bare.name, f"{step.name}_bias"]
            step.arguments = ", ".join(step.reads)
            shaped = replace(
                step,
                name=step.reads[1],
                operator="torch.ops.aten.reshape.default",
                arguments=f"{bias}, {shape}",
                reads=[bias],
                shape=shape,
            )
            self.written.steps |= {bare.name: bare, shaped.name: shaped}
            self.lowered.append(_Lowered(bare.name, last[0], len(graph.operations)))

    def steps_of_nodes(self, module: Any) -> dict[str, str]:
        """For each node that was lowered, the step that has its value."""
        present = {node.name for node in module.graph.nodes}
        steps = {name: name for name in self.written.steps}
        for old in self.written.steps:
            new, passed = old, set()
            while new not in present and new in self.replaced and new not in passed:
                passed.add(new)
                new = self.replaced[new]
            steps.setdefault(new, old)
        return steps


class Stops:
    """One pass of code generation. It leaves a comment wherever kernels have just written their buffers."""

    def __init__(self, mapper: Mapper, graph: Any) -> None:
        self.mapper, self.graph, self.steps = mapper, graph, mapper.steps_of_nodes(graph.module)
        self.stops = [Stop([])]
        self.stop_of: dict[str, int] = {}
        """By the name of an operation, as are the following."""
        self.sighted: dict[str, list[Sighting]] = defaultdict(list)
        self.sources: dict[str, set[str]] = {}
        self.inlined: dict[str, set[str]] = {}
        self.narrow: set[str] = set()
        self.lines_seen: dict[Any, int] = {}
        self.nodes: list[Any] = []
        self.writers = _writers(graph)
        self.values = self._values()

    def _values(self) -> dict[str, dict[str, str]]:
        """By the operation that completes them: buffers, each with the step whose value it then holds."""
        graph, values = self.graph, defaultdict[str, dict[str, str]](dict)
        realised = {id(each.data): each for each in graph.buffers if isinstance(each, ir.ComputedBuffer)}
        for lowered in self.mapper.lowered:
            buffer, step = realised.get(id(lowered.data), lowered.data), self.steps.get(lowered.node)
            if not (step and _is_dense_buffer(buffer)) or "aten.empty" in self.mapper.written.steps[step].operator:
                continue
            writers = self.writers.get(buffer.get_name(), [])
            earlier = [name for index, name in writers if index < lowered.operations]
            # A pass may put a copy in a node's place, and only then write the node's value into it.
            if step != lowered.node and len(earlier) < len(writers):
                continue
            if operation := earlier[-1] if earlier else buffer.get_defining_op():
                name = operation if isinstance(operation, str) else operation.get_operation_name()
                values[name].setdefault(buffer.get_name(), step)
        return values

    def note_node(self, node: Any) -> None:
        wrapper = self.graph.wrapper_code
        if not (self.nodes or self.stop_of):
            wrapper.writeline(f"{wrapper.comment} {MARK} 0")
        self.nodes.append(node)

    def note_kernels(self, scheduler: Any) -> None:
        """Call it when the scheduler may free what its kernels have read, since by then they are all written down."""
        wrapper, current = self.graph.wrapper_code, scheduler.current_node
        done = [
            node
            for node in self.nodes
            if node is current or node.get_operation_names() <= scheduler.completed_operations
        ]
        if not done:
            return
        self.nodes = self.nodes[len(done) :]
        lines = wrapper.lines[self.lines_seen.get(wrapper, 0) :]
        stop = Stop([line.kernel_name for line in lines if isinstance(line, KernelCallLine)])
        parts = [part for node in done for part in node.get_nodes() if part.node is not None]
        names = {part.node.get_operation_name() for part in parts}
        for part in parts:
            operation, name = part.node, part.node.get_operation_name()
            if isinstance(operation, ir.ExternKernel) and not stop.kernels:
                stop.kernels += _library_call(operation)
            self._note_operation(scheduler, part)
            for buffer, step in self.values.get(name, {}).items():
                writers = [writer for _, writer in self.writers.get(buffer, [])]
                later = writers[writers.index(name) + 1 :] if name in writers else writers
                if names.isdisjoint(later) and buffer not in wrapper.freed and not self._is_removed(buffer):
                    self.sighted[name].append(Sighting(buffer, step))
            stop.sightings += self.sighted[name]
        steps = self.mapper.written.steps
        self.narrow |= {each.step for each in stop.sightings if steps[each.step].dtype in ("float16", "bfloat16")}
        if stop.sightings:
            wrapper.writeline(f"{wrapper.comment} {MARK} {len(self.stops)}")
        self.stops.append(stop)
        self.lines_seen[wrapper] = len(wrapper.lines)

    def _note_operation(self, scheduler: Any, part: Any) -> None:
        name = part.node.get_operation_name()
        read = (
            scheduler.name_to_buf.get(each.name) for each in part.read_writes.reads if type(each).__name__ != "WeakDep"
        )
        self.stop_of[name] = len(self.stops)
        self.sources[name] = {each.defining_op_name() for each in read if each and each.defining_op}
        is_loop = isinstance(part.node, ir.ComputedBuffer)
        self.inlined[name] = {self.steps.get(node.name, "") for node in part.node.origins} if is_loop else set()

    def _is_removed(self, buffer: str) -> bool:
        return buffer in self.graph.removed_buffers or buffer in self.graph.inplaced_to_remove

    def finish(self) -> KernelMap:
        graph, written = self.graph, self.mapper.written
        for operation, sightings in list(self.sighted.items()):
            for sighting in sightings:
                self._trace(sighting, [operation], own=True)
        variables = dict(zip(written.inputs, graph.graph_input_names, strict=True)) | self.mapper.variables
        self.stops[0].sightings = [Sighting(variable, step) for step, variable in variables.items()]
        self.stops.append(Stop([], list(self._last_sightings(variables))))
        donated = [name for name, each in graph.graph_inputs_original.items() if isinstance(each, ir.DonatedBuffer)]
        overwritten = {*self.writers, *graph.mutated_inputs, *graph.mutated_buffers, *donated}
        return KernelMap(
            steps=[
                replace(each, operator="", arguments="") if each.name in variables else each
                for each in written.steps.values()
            ],
            functions=written.functions,
            inputs=list(graph.graph_input_names),
            overwritten=[variable for variable in variables.values() if variable in overwritten],
            backward=bool(graph.is_backward),
            stops=self.stops,
        )

    def _last_sightings(self, variables: dict[str, str]) -> Iterator[Sighting]:
        written = self.mapper.written
        for index, (step, result) in enumerate(zip(written.results, self.graph.graph_outputs, strict=True)):
            if step and written.steps[step].dtype and isinstance(result, ir.IRNode):
                buffers = [self.graph.try_get_buffer(name) for name in result.get_read_names()]
                yield self._trace(Sighting(result_variable(index), step), self._last_writers(buffers))
        seen = {sighting.step for stop in self.stops for sighting in stop.sightings}
        for name, step in written.final.items():
            if name in variables and step not in seen:
                operations = [writer for _, writer in self.writers.get(variables[name], [])]
                yield self._trace(Sighting(variables[name], step), operations)

    def _last_writers(self, buffers: list[Any]) -> list[str]:
        found = []
        for buffer in filter(None, buffers):
            if writers := self.writers.get(buffer.get_name()):
                found.append(writers[-1][1])
            elif operation := buffer.get_defining_op():
                found.append(operation.get_operation_name())
        return found

    def _trace(self, sighting: Sighting, operations: list[str], *, own: bool = False) -> Sighting:
        """Back from these operations, through the buffers that are not seen, to those that are loaded."""
        through, loaded = set[str](), set[str]()
        pending = [(name, own) for name in operations]
        while pending:
            name, is_fused = pending.pop()
            if name in through or name not in self.stop_of:
                continue
            if self.sighted.get(name) and not is_fused:
                loaded.add(name)
                continue
            through.add(name)
            pending += [(source, self._is_handed_over(source, name)) for source in self.sources[name]]
        inlined = {step for name in through for step in self.inlined[name]}
        inlined |= {each.step for name in through for each in self.sighted.get(name, ())}
        sighting.stops = sorted({self.stop_of[name] for name in through})
        sighting.recomputed = sorted(inlined & self.narrow - {sighting.step})
        seen = ((self.stop_of[name], each.step) for name in loaded for each in self.sighted[name])
        sighting.read = sorted(key for key in seen if key[1] not in sighting.recomputed)
        return sighting

    def _is_handed_over(self, source: str, reader: str) -> bool:
        """Inside one kernel, a value of 16 bits may be stored rounded, and go on unrounded."""
        is_narrow = any(each.step in self.narrow for each in self.sighted.get(source, ()))
        return is_narrow and self.stop_of[source] == self.stop_of[reader]


def _is_sorts_order(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem and node.args[1] == 1 else None
    return isinstance(source, Node) and getattr(source.target, "overloadpacket", None) is torch.ops.aten.sort


def _unboxed(value: Any) -> Any:
    while isinstance(value, ir.MutableBox):
        value = value.data
    return value


def _is_dense_buffer(buffer: Any) -> bool:
    layout = buffer.layout if isinstance(buffer, ir.Buffer) else None
    return isinstance(layout, ir.Layout) and not isinstance(layout, ir.MutationLayoutSHOULDREMOVE)


def _writers(graph: Any) -> dict[str, list[tuple[int, str]]]:
    """For each buffer, the index and name of the operations that write to it in place, or to its memory."""
    sharing: dict[str, set[str]] = {}
    for buffer in graph.buffers:
        for other in buffer.get_inputs_that_alias_output():
            group = sharing.get(buffer.get_name(), {buffer.get_name()}) | sharing.get(other, {other})
            sharing |= dict.fromkeys(group, group)
    writers = defaultdict(list)
    for index, operation in enumerate(graph.operations):
        names = {name for buffer in operation.get_outputs() for name in buffer.get_mutation_names()}
        for written in {each for name in names for each in sharing.get(name, {name})}:
            writers[written].append((index, operation.get_operation_name()))
    return dict(writers)


def _library_call(operation: Any) -> list[str]:
    if isinstance(operation, ir.MultiOutput | ir.AssertScalar | ir.DynamicScalar | ir.DynamicSelectStorageOffset):
        return []
    return [operation.python_kernel_name or type(operation).__name__]
