"""What a package accepts. AOTInductor checks nothing itself, and misreads whatever else it is given."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torchqual._compat.aoti import assumed_conditions, written_storages
from torchqual._compat.tensors import pytree, storage_key
from torchqual._util.errors import ContractError, DeclarationError
from torchqual._util.tree import overlap
from torchqual.recipes.packages.conditions import parse_condition

MOST_FAULTS = 6  # a list in place of a tensor has one for each of its numbers
FORMAT = 2
"""Format 2 has conditions. A contract without any is written as format 1, which every release reads."""

GPU_ALIGNMENT = 16


@dataclass(frozen=True)
class Size:
    """A dynamic axis: scale × symbol + offset."""

    symbol: str
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    device: str
    shape: tuple[int | Size, ...]
    order: tuple[int, ...]
    """The axes from outermost to innermost in memory."""
    written: bool = False
    """Whether the package writes to it."""


@dataclass(frozen=True)
class Contract:
    positional: tuple[str, ...]
    """Names of the target's parameters, so that an argument may come by position or by name."""
    inputs: dict[str, TensorSpec | str]
    """By path, in the package's order. A string is the repr of a baked-in value."""
    ranges: dict[str, tuple[int, int | None]]
    conditions: tuple[str, ...] = ()
    """What export assumed of the symbols beyond their ranges, such as `s0 % 2 == 0`."""
    format: int = 1

    def __post_init__(self) -> None:
        for text in self.conditions:
            parse_condition(text, frozenset(self.ranges))

    @classmethod
    def of(cls, program: ExportedProgram, target: Callable[..., Any]) -> "Contract":
        args, kwargs = program.example_inputs
        parameters = inspect.signature(target).parameters.values()
        names = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        nodes = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        traced = [node.meta.get("val") for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
        changed = written_storages(program)
        inputs: dict[str, TensorSpec | str] = {}
        for (path, leaf), fake in zip(_leaves(_by_name(names, args, kwargs)), traced, strict=True):
            if isinstance(leaf, Tensor):
                shape = tuple(size if isinstance(size, int) else _size(path, size.node.expr) for size in fake.shape)
                written = storage_key(fake) in changed
                inputs[path] = TensorSpec(str(leaf.dtype), leaf.device.type, shape, memory_order(leaf), written)
            else:
                inputs[path] = repr(leaf)
        ranges = _ranges(program)
        axes = [size for spec in inputs.values() if isinstance(spec, TensorSpec) for size in spec.shape]
        conditions = assumed_conditions(program, {size.symbol for size in axes if isinstance(size, Size)})
        try:
            return cls(names, inputs, ranges, conditions, FORMAT if conditions else 1)
        except ValueError as error:
            raise DeclarationError(
                f"export assumed a condition that a package cannot check, so make the axes in it static: {error}"
            ) from error

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, object]) -> dict[str, Any]:
        """A call's values under the paths of `inputs`."""
        return dict(_leaves(_by_name(self.positional, args, kwargs)))

    def admit(self, args: Sequence[Any], kwargs: Mapping[str, object]) -> list[tuple[Tensor, TensorSpec]]:
        """The call's tensors in the package's order, each with its spec. Raises ContractError for any other call."""
        given = self.leaves(args, kwargs)
        if given.keys() != self.inputs.keys():
            missing = [f"{path} is missing" for path in self.inputs if path not in given]
            extra = [f"{path} was not in the call it was built from" for path in given if path not in self.inputs]
            faults = missing + extra
            more = [f"and {len(faults) - MOST_FAULTS} more"] if len(faults) > MOST_FAULTS else []
            raise ContractError("; ".join(faults[:MOST_FAULTS] + more))
        symbols: dict[str, tuple[int, str]] = {}
        tensors = []
        for path, spec in self.inputs.items():
            value = given[path]
            if isinstance(spec, TensorSpec):
                self._admit_tensor(path, value, spec, symbols)
                tensors.append((value, spec))
            elif isinstance(value, Tensor) or repr(value) != spec:
                found = "a tensor" if isinstance(value, Tensor) else repr(value)
                raise ContractError(f"{path} is {found}, but the value {spec} is baked in")
        if self.conditions:
            self._admit_sizes({symbol: value for symbol, (value, _) in symbols.items()})
        for path, spec in self.inputs.items():
            if isinstance(spec, TensorSpec) and spec.written:
                for other, value in given.items():
                    if other != path and isinstance(value, Tensor) and overlap(given[path], value):
                        raise ContractError(f"{path} is written to, and must not share memory with {other}")
        return tensors

    def _admit_sizes(self, sizes: dict[str, int]) -> None:
        for text in self.conditions:
            try:
                holds = parse_condition(text, frozenset(self.ranges))(sizes)
            except (ArithmeticError, ValueError):
                holds = False
            if not holds:
                names = {symbol: self._name_of(symbol) for symbol in sizes if re.search(rf"\b{symbol}\b", text)}
                for symbol, name in names.items():
                    text = re.sub(rf"\b{symbol}\b", name.replace("\\", "\\\\"), text)
                found = " and ".join(f"{name} is {sizes[symbol]}" for symbol, name in names.items())
                raise ContractError(f"the package was exported on the condition {text}, but {found}")

    def _name_of(self, symbol: str) -> str:
        """The symbol in terms of the first axis that has it."""
        for path, spec in self.inputs.items():
            for axis, size in enumerate(spec.shape if isinstance(spec, TensorSpec) else ()):
                if size == Size(symbol):
                    return f"{path}.shape[{axis}]"
                if isinstance(size, Size) and size.symbol == symbol:
                    return f"(({path}.shape[{axis}] - {size.offset}) // {size.scale})"
        return symbol

    def _admit_tensor(self, path: str, value: Any, spec: TensorSpec, symbols: dict[str, tuple[int, str]]) -> None:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise ContractError(
                f"{path} is a {getattr(value, 'layout', type(value).__name__)}, but must be a dense tensor"
            )
        for what, found, wanted in (
            ("dtype", str(value.dtype), spec.dtype),
            ("device", value.device.type, spec.device),
            ("rank", value.ndim, len(spec.shape)),
        ):
            if found != wanted:
                raise ContractError(f"{path} has {what} {found}, but must have {what} {wanted}")
        for axis, (size, wanted_size) in enumerate(zip(value.shape, spec.shape, strict=True)):
            if size != wanted_size and (allowed := self._refusal(size, wanted_size, f"axis {axis} of {path}", symbols)):
                raise ContractError(f"{path} has shape {list(value.shape)}: the size of axis {axis} must be {allowed}")

    def _refusal(self, size: int, wanted: int | Size, axis: str, symbols: dict[str, tuple[int, str]]) -> str | None:
        if isinstance(wanted, int):
            return str(wanted)
        value, rest = divmod(size - wanted.offset, wanted.scale)
        low, high = self.ranges[wanted.symbol]
        if rest or value < low or (high is not None and value > high):
            least = low * wanted.scale + wanted.offset
            span = f"{least} or more" if high is None else f"from {least} to {high * wanted.scale + wanted.offset}"
            return span + (f", in steps of {wanted.scale}" if wanted.scale > 1 else "")
        bound, source = symbols.setdefault(wanted.symbol, (value, axis))
        return None if bound == value else f"{bound * wanted.scale + wanted.offset}, to go with {source}"


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """A tensor that has gaps or repeats in memory counts as contiguous."""
    order = tuple(tensor.dim_order())
    return order if tensor.permute(order).is_contiguous() else tuple(range(tensor.ndim))


def is_tiny(shape: Sequence[object], itemsize: int) -> bool:
    """Whether alignment could not help, as with a time step that is a view into a sampler's schedule."""
    sizes = [size for size in shape if isinstance(size, int)]
    return len(sizes) == len(shape) and math.prod(sizes) * itemsize < GPU_ALIGNMENT


def as_input(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """A GPU package would copy a misaligned input itself, and never copy its writes back."""
    misaligned = tensor.is_cuda and tensor.data_ptr() % GPU_ALIGNMENT != 0
    return laid_out(tensor, spec.order, copy=misaligned and (spec.written or not is_tiny(spec.shape, tensor.itemsize)))


def laid_out(tensor: Tensor, order: tuple[int, ...], *, copy: bool = False) -> Tensor:
    """`tensor` itself if it is dense in this order and holds its values literally, else a copy that does."""
    if not copy and tensor.permute(order).is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def _by_name(positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, object]) -> dict[str, object]:
    named = {positional[i] if i < len(positional) else f"args[{i}]": value for i, value in enumerate(args)}
    if twice := named.keys() & kwargs.keys():
        raise ContractError(f"{', '.join(sorted(twice))} was given both by position and by name")
    return {**named, **kwargs}


def _leaves(named: Mapping[str, object]) -> list[tuple[str, Any]]:
    found = []
    for name, value in named.items():
        if isinstance(value, Tensor):  # the common case, kept off pytree's slower path
            found.append((name, value))
        else:
            found += [(name + pytree.keystr(keys), leaf) for keys, leaf in pytree.tree_flatten_with_path(value)[0]]
    return found


def _ranges(program: ExportedProgram) -> dict[str, tuple[int, int | None]]:
    ranges: dict[str, tuple[int, int | None]] = {}
    # For `2 * Dim(min=1)` torch raises the symbol's least value to 2; the product keeps the declared one.
    for expression, span in sorted(program.range_constraints.items(), key=lambda item: not item[0].is_Symbol):
        if span.is_int and span.lower >= 0 and isinstance(size := _size("an input", expression), Size):
            high = (int(span.upper) - size.offset) // size.scale if span.upper < 2**62 else None
            ranges[size.symbol] = ((int(span.lower) - size.offset) // size.scale, high)
    return ranges


def _size(path: str, expression: Any) -> int | Size:
    if not expression.free_symbols:
        return int(expression)
    symbol, *others = expression.free_symbols
    line = None if others else expression.as_poly(symbol)
    if line is None or line.degree() != 1:
        raise DeclarationError(f"{path} has an axis of size {expression}; declare it as a * Dim + b in dynamic_shapes")
    scale, offset = line.all_coeffs()
    return Size(str(symbol), int(scale), int(offset))
