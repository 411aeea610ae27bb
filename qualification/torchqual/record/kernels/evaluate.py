"""Runs one piece of a graph: as written, at a higher precision, and with its rounding exaggerated."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.kernels.maps import Step
from torchqual._compat.settings import uses_tf32, without_tf32
from torchqual._compat.tensors import is_operator, named_arguments, pytree
from torchqual._util.devices import is_out_of_memory
from torchqual.comparison.envelope import SHAKE, Rounding
from torchqual.comparison.precision import least_step
from torchqual.record.kernels import operators, widening
from torchqual.record.kernels.operators import Role, is_fp8, is_narrow, role_of
from torchqual.record.kernels.pieces import Piece
from torchqual.record.kernels.sums import term_by_term

Apply = Callable[[Step, Mapping[str, Any]], Any]
BFLOAT16, TF32 = 2**-7, 2**-9
FP32_UNITS = 16
"""A kernel computes in fp32 with fused and approximate instructions, so it has this many last places to spare."""


class NotRepeatableError(Exception):
    """The piece draws random numbers."""


def unit_of(dtype: torch.dtype | None) -> float:
    """The share of a number that one rounding to this dtype may change it by, twice over."""
    if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return torch.finfo(dtype).eps * (1 if is_narrow(dtype) else FP32_UNITS)


class Evaluation:
    def __init__(self, piece: Piece, given: Mapping[str, Any]) -> None:
        self.piece, self.given = piece, given
        self.names = dict(operators.NAMES)
        for source in piece.functions.values():
            exec(source, self.names)
        self.dtypes: dict[str, Any] = {name: _dtypes(value) for name, value in given.items()}
        """As written. One for each tensor of a step that gives several."""
        self.terms: dict[str, float] = {}
        self.free_order = False
        """Whether a sort in it meets ties, which it may put in any order."""
        self.on_gpu: torch.device | None = None
        self.heard: Callable[[Step, Any, Any, Any], None] | None = None
        """Is told each step's arguments and result."""

    def written(self) -> Tensor:
        """Call it first: it also learns the dtypes, and the lengths of the sums."""

        def apply(step: Step, values: Mapping[str, Any]) -> Any:
            result = self._call(step, values)
            if role_of(step) is Role.ACCUMULATES and not any(map(is_narrow, pytree.tree_leaves(self.dtypes))):
                result = term_by_term(operators.function_of(step.operator), *self._arguments(step, values), result)
            self.dtypes[step.name] = _dtypes(result)
            operands, results = _tensors([values[name] for name in step.reads]), _tensors(result)
            self.on_gpu = self.on_gpu or next((each.device for each in results if each.is_cuda), None)
            if operators.name_of(step) == "sort" and "stable=True" not in step.arguments:
                self.free_order |= self._has_ties(step, values, results[0])
            if operands and results and role_of(step) is Role.ACCUMULATES:
                longest = max(size for each in operands for size in (*each.shape, 1))
                self.terms[step.name] = max(longest, max(map(Tensor.numel, operands)) / max(results[0].numel(), 1))
            return result

        return self._run(apply)

    def _has_ties(self, sort: Step, values: Mapping[str, Any], ordered: Tensor) -> bool:
        named = named_arguments(operators.function_of(sort.operator), *self._arguments(sort, values))
        rows = torch.atleast_1d(ordered).movedim(named.get("dim", -1), 0)
        return bool((rows[1:] == rows[:-1]).any())

    def wide(self) -> Tensor:
        with without_tf32() if self._uses_tf32 else nullcontext():
            return self._run(self._call_wide)

    def scaled(self, changed: Step, factor: float) -> Tensor:
        """At the higher precision, with one step's result multiplied."""

        def apply(step: Step, values: Mapping[str, Any]) -> Any:
            result = self._call_wide(step, values)
            is_changed = step is changed and _is_inexact(result) and not is_fp8(result.dtype)
            return result.to(torch.promote_types(result.dtype, self.high)) * factor if is_changed else result

        return self._run(apply)

    def shaken(self, sample: int) -> Tensor:
        """At the higher precision, with each rounding replaced by a random error that is SHAKE times as large.

        An odd sample has the errors of the one before it with their signs turned, so a near tie falls both ways.
        """
        shaker = _Shaker(sample // 2, -1 if sample % 2 else 1, self.high)
        shaken: dict[tuple[str, float], Any] = {}

        def apply(step: Step, values: Mapping[str, Any]) -> Any:
            role, operands = role_of(step), {}
            for name in step.reads:
                unit = 0.0 if role is Role.MOVES else max(self.pending.get(name, 0.0), self._operand_unit(step, name))
                if (name, unit) not in shaken:
                    shaken[name, unit] = shaker.relative(values[name], unit, self.dtypes.get(name))
                operands[name] = shaken[name, unit]
            for key in [key for key in shaken if self.last_reader[key[0]] is step]:
                del shaken[key]
            if role is Role.RANKS:
                return shaker.breaking_ties(functools.partial(self._call_wide, step), operands)
            result = self._call_wide(step, operands, values)
            if role is Role.ACCUMULATES or operators.is_approximated(step):
                result = shaker.absolute(result, self.least_unit / 4, of_size=role is Role.ACCUMULATES)
            return result

        return self._run(apply)

    @functools.cached_property
    def high(self) -> torch.dtype:
        return torch.float32 if any(map(is_narrow, pytree.tree_leaves(self.dtypes))) else torch.float64

    @functools.cached_property
    def least_unit(self) -> float:
        units = [unit_of(dtype) for dtype in pytree.tree_leaves(self.dtypes) if unit_of(dtype)]
        return min(max(units, default=0.0), unit_of(torch.float32))

    @functools.cached_property
    def pending(self) -> dict[str, float]:
        """By step: the rounding that its value has had as written, and that a kernel is free to skip."""
        pending = {name: _coarsest(self.dtypes[name]) for name in self.piece.inexact if not is_fp8(self.dtypes[name])}
        for step in self.piece.steps:
            role, own = role_of(step), _coarsest(self.dtypes[step.name])
            if role is Role.MOVES:
                inherited = max((pending.get(name, 0.0) for name in step.reads), default=0.0)
                converts = any(_coarsest(self.dtypes.get(name)) < own for name in step.reads[-1:])
                pending[step.name] = own and max(inherited, own if converts else 0.0)
                if operators.name_of(step) == "getitem":
                    pending[step.name] = min(inherited, own)
            elif role in (Role.POINTWISE, Role.ACCUMULATES):
                pending[step.name] = own
        return pending

    def rounding(self) -> Rounding:
        target = self.piece.sighting.step
        dtype = self.dtypes[target]
        last = max(self.pending.get(target, 0.0), unit_of(dtype) if is_fp8(dtype) else 0.0)
        gains = [unit_of(dtype) / 128, self.least_unit]
        for step in filter(operators.is_product, self.piece.steps):
            # Tensor cores cut their sums short, which shrinks a result.
            if fp8 := any(is_fp8(self.dtypes.get(name)) for name in step.reads):
                gains.append(2 * BFLOAT16)
            if not fp8 and (self.high is torch.float32 or self._uses_tf32):
                gains.append(TF32)
        # In 16 bits, the error of such a function is far below the least error of scale that counts.
        may_agree = self.high is torch.float64 and any(map(operators.is_approximated, self.piece.steps))
        return Rounding(last, least_step(dtype) if last else 0.0, max(gains), may_agree)

    def _operand_unit(self, step: Step, name: str) -> float:
        """An operator's own error is that of an exact one on operands that are off by this share."""
        role, unit = role_of(step), _coarsest(self.dtypes.get(name))
        if role is Role.CHOOSES or not unit:
            return 0.0
        if role is not Role.ACCUMULATES:
            return self.least_unit
        if operators.name_of(step) in operators.MATMULS and not self.on_gpu:
            unit = 0.0
        elif name in operators.factors_of(step):
            unit /= 4  # the products are summed in fp32, but a library may round a few partial sums on the way
        running_sum = self.least_unit * max(1.0, math.sqrt(self.terms.get(step.name, 1)) / 4)
        return min(max(unit, running_sum, TF32 if self._uses_tf32 and operators.is_product(step) else 0.0), BFLOAT16)

    @functools.cached_property
    def _uses_tf32(self) -> bool:
        products = [operators.name_of(step) for step in self.piece.steps if operators.is_product(step)]
        convolutions = any("conv" in name or "rnn" in name for name in products)
        return bool(products and self.on_gpu and uses_tf32(self.on_gpu, convolutions))

    @functools.cached_property
    def last_reader(self) -> dict[str, Step]:
        return {name: step for step in self.piece.steps for name in step.reads}

    def _run(self, apply: Apply) -> Tensor:
        values: dict[str, Any] = {name: self.names[name] for name in self.piece.functions} | dict(self.given)
        readers = Counter(name for step in self.piece.steps for name in step.reads)
        for step in self.piece.steps:
            values[step.name] = apply(step, values)
            if self.heard:
                self.heard(step, *self._arguments(step, values), values[step.name])
            readers.subtract(step.reads)
            for name in step.reads:
                if not readers[name]:
                    values.pop(name, None)
        return values[self.piece.sighting.step]

    def _arguments(self, step: Step, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return eval(_packing(step.arguments), self.names, values)

    def _call(self, step: Step, values: Mapping[str, Any]) -> Any:
        function, (args, kwargs) = operators.function_of(step.operator), self._arguments(step, values)
        if operators.is_product(step) and is_operator(function):
            named = named_arguments(function, args, kwargs)
            if named.get("dropout_p") or (named.get("dropout") and named.get("train")):
                raise NotRepeatableError(f"{operators.name_of(step)} draws random numbers")
        return _defined(step, function(*args, **kwargs))

    def _call_wide(self, step: Step, values: Mapping[str, Any], unshaken: Mapping[str, Any] | None = None) -> Any:
        """An operator that has no wider form gets its operands rounded as written."""
        try:
            if widening.applies(step):
                return _defined(step, widening.call(step, *self._arguments(step, values), self.high))
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
        like = unshaken or values
        return self._call(
            step, {name: _narrowed(values[name], self.dtypes.get(name), like[name]) for name in step.reads}
        )


class _Shaker:
    def __init__(self, seed: int, sign: int, high: torch.dtype) -> None:
        self.seed, self.sign, self.high = seed, sign, high
        self.generators: dict[torch.device, torch.Generator] = {}

    def _noise(self, like: Tensor, reach: float) -> Tensor:
        if like.device not in self.generators:
            self.generators[like.device] = torch.Generator(like.device).manual_seed(self.seed)
        drawn = torch.empty_like(like, dtype=self.high).uniform_(-1, 1, generator=self.generators[like.device])
        return drawn.mul_(self.sign * SHAKE * reach)

    def relative(self, value: Any, unit: float, dtype: Any) -> Any:
        if not (unit and _is_inexact(value)):
            return value
        wide, noise = value if value.is_complex() else value.to(self.high), self._noise(value, unit / 2)
        if dtype is torch.float16:  # it reaches its subnormals in ordinary use
            return torch.addcmul(wide, noise, wide.abs().add_(torch.finfo(dtype).tiny).nan_to_num_(0, 0, 0))
        return wide * noise.add_(1)

    def absolute(self, result: Any, unit: float, *, of_size: bool) -> Any:
        def shaken(value: Tensor) -> Tensor:
            if not (_is_inexact(value) and value.numel()) or is_narrow(value.dtype):
                return value
            noise = self._noise(value, unit / 2)
            return value + (noise.mul_(value.abs().nan_to_num_(0, 0, 0).mean()) if of_size else noise)

        return pytree.tree_map_only(Tensor, shaken, result)

    def breaking_ties(self, call: Callable[[dict[str, Any]], Any], operands: dict[str, Any]) -> Any:
        """A share of zero is zero, and an integer has no last place, so their ties are broken by adding a little."""
        name, scores = next(iter(operands.items()))
        if scores.is_floating_point():
            return call(operands | {name: scores.to(self.high) + self._noise(scores, 1e-30)})
        result = call(operands | {name: scores.double() + self._noise(scores, 0.25 / SHAKE)})
        return pytree.tree_map(lambda each: each.round().to(scores.dtype) if each.is_floating_point() else each, result)


@functools.lru_cache(maxsize=2**16)
def _packing(arguments: str) -> Any:
    return compile(f"(lambda *args, **kwargs: (args, kwargs))({arguments})", "<step>", "eval")


def _defined(step: Step, result: Any) -> Any:
    """What is left unwritten becomes NaN, which is never held against a kernel."""
    if operators.name_of(step).startswith("empty") and isinstance(result, Tensor):
        result.fill_(math.nan if result.is_floating_point() else 0)
    return result


def _narrowed(value: Any, dtype: Any, like: Any) -> Any:
    """A library may insist on the strides that the graph gave its operands."""
    if not (isinstance(value, Tensor) and isinstance(dtype, torch.dtype)) or (value is like and value.dtype == dtype):
        return value
    own = tuple(slice(None) if stride else slice(1) for stride in like.stride())
    narrow = value.new_empty_strided(like[own].shape, like[own].stride(), dtype=dtype)
    return narrow.copy_(value[own]).expand(like.shape)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _dtypes(value: Any) -> Any:
    return value.dtype if isinstance(value, Tensor) else [each.dtype for each in _tensors(value)]


def _coarsest(dtypes: Any) -> float:
    return max(map(unit_of, dtypes if isinstance(dtypes, list) else [dtypes]), default=0.0)
