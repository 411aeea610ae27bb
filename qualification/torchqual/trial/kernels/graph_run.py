"""One run of one graph. Each piece starts from what the real kernels wrote, so no error carries over."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchqual._compat.aoti import without_autocast
from torchqual._compat.kernels.maps import Step, result_variable
from torchqual._util.turns import taking_much_memory, turn
from torchqual.findings import Limit
from torchqual.record.bits import same_bits
from torchqual.record.kernels.operators import dtype_of
from torchqual.record.kernels.pieces import Key, Piece, Pieces
from torchqual.report.measured import WrongKernel
from torchqual.trial.kernels.buffers import OUT_OF_MEMORY, Broken, UnjudgedError, broken_limit, lost_nan, wrong_kernel

BYTES_AN_ELEMENT = 64
"""What judging a piece takes, for each element of its largest buffer."""


class Fault(NamedTuple):
    kernel: WrongKernel
    piece: Piece
    given: Mapping[str, Any]
    actual: Tensor
    devices: Mapping[str, str]
    """Of the given tensors."""


@dataclass
class Coverage:
    """Of one graph's stops, over all its runs."""

    judged: set[int] = field(default_factory=set)
    obstacles: dict[int, str] = field(default_factory=dict)
    buffers: int = 0
    other_bits: bool = False
    nearest: dict[int, tuple[float, Piece]] = field(default_factory=dict)
    """By stop, the greatest share of its limit that a buffer has used."""

    def note(self, stop: int, piece: Piece, limits: Sequence[Limit]) -> None:
        used = max((math.inf if math.isnan(limit.used) else limit.used for limit in limits), default=0.0)
        stop = max(piece.sighting.stops, default=stop)
        if stop not in self.nearest or used > self.nearest[stop][0]:
            self.nearest[stop] = used, piece


class GraphRun:
    def __init__(self, pieces: Pieces, coverage: Coverage, found: Callable[[Fault], bool], *, is_tuned: bool) -> None:
        """`found` says whether to go on. A graph that is not yet tuned needs turns of its own at the device."""
        self.pieces, self.graph, self.coverage, self.found = pieces, pieces.graph, coverage, found
        self.seen: dict[Key, Any] = {}
        self.written_inputs: dict[str, object] = {}
        self.is_tuned, self.on_gpu, self.turn = is_tuned, False, ExitStack()
        self.over = self.seeks_nan = False
        self.seconds = 0.0
        self.error: Exception | None = None

    def see(self, stop: int, variables: Mapping[str, object]) -> None:
        if self.over:
            return
        began = time.perf_counter()
        if not stop:
            self.on_gpu = any(isinstance(each, Tensor) and each.is_cuda for each in variables.values())
            if self.on_gpu and self.is_tuned:  # one wait for the whole run, and not one after each kernel
                self.turn.enter_context(turn(alone=False))
        try:
            with torch.no_grad(), without_autocast(), turn(alone=False) if self.on_gpu and stop else nullcontext():
                variables = self._with_unit_axes(stop, variables)
                self._keep(stop, variables)
                for piece in self.pieces.at[stop]:
                    if not self.over:
                        self._judge(stop, piece, variables.get(piece.sighting.variable))
        except torch.OutOfMemoryError:
            self.abandon(OUT_OF_MEMORY)
        except Exception as error:  # our own, which must not look like the variant's
            self.error, self.over = error, True
        self.seen = {
            key: value for key, value in self.seen.items() if self.pieces.last_use[key] > stop and not self.over
        }

        self.seconds += time.perf_counter() - began

    def finish(self, results: Sequence[object]) -> None:
        last = len(self.graph.stops) - 1
        self.see(last, {result_variable(index): each for index, each in enumerate(results)} | self.written_inputs)
        self.written_inputs = {}
        self.turn.close()

    def compare_runs(self, observed: Sequence[object], unobserved: Sequence[object]) -> None:
        defined = {piece.sighting.variable for piece in self.pieces.at[-1]}
        pairs = (
            pair
            for index, pair in enumerate(zip(observed, unobserved, strict=True))
            if result_variable(index) in defined
        )
        self.coverage.other_bits |= not all(same_bits(*pair) for pair in pairs)

    def abandon(self, why: str) -> None:
        self.over, self.seen = True, {}
        self.turn.close()
        self.coverage.obstacles |= {
            stop: why for stop in range(len(self.graph.stops)) if stop not in self.coverage.judged
        }

    def _with_unit_axes(self, stop: int, variables: Mapping[str, object]) -> dict[str, object]:
        """Where the generated code finishes a sum itself, its result lacks them."""
        found = {}
        for sighting in self.graph.stops[stop].sightings:
            value, shape = variables.get(sighting.variable), self.pieces.steps[sighting.step].shape
            is_bare = isinstance(value, Tensor) and value.ndim == 1 and shape.count(1) == len(shape) - 1 > 0
            found[sighting.variable] = value.reshape(shape) if is_bare and isinstance(value, Tensor) else value
        return found

    def _keep(self, stop: int, variables: Mapping[str, object]) -> None:
        """A buffer is copied, since a later kernel may be given its memory."""
        for sighting in self.graph.stops[stop].sightings:
            value, key = variables.get(sighting.variable), (stop, sighting.step)
            overwritten = sighting.variable in self.graph.overwritten
            if overwritten and not stop:
                self.written_inputs[sighting.variable] = value
            if value is not None and key in self.pieces.last_use:
                is_copied = isinstance(value, Tensor) and (stop or overwritten)
                self.seen[key] = _as_traced(value, self.pieces.steps[sighting.step]) if is_copied else value

    def _judge(self, stop: int, piece: Piece, actual: object) -> None:
        sighting = piece.sighting
        fault: Broken | str | None = None
        given = {name: self.seen.get(key) for name, key in piece.given.items()}
        expected = dtype_of(self.pieces.steps[sighting.step])
        try:
            if not isinstance(actual, Tensor) or any(value is None for value in given.values()):
                raise UnjudgedError("the generated code does not show one of their buffers")
            if stop == len(self.graph.stops) - 1 and expected and actual.dtype != expected:
                self._report(piece, given, actual, f"it writes {actual.dtype}, but the graph has {expected}")
            elif piece.obstacle:
                raise UnjudgedError(piece.obstacle)
            elif (piece.steps or given) and actual.numel():
                self.coverage.buffers += 1
                with taking_much_memory() if _is_large(actual, *given.values()) else nullcontext():
                    fault = broken_limit(piece, given, actual, functools.partial(self.coverage.note, stop, piece))
                fault = fault or (lost_nan(piece, given, actual) if self.seeks_nan else None)
        except UnjudgedError as error:
            self.coverage.obstacles |= dict.fromkeys(sighting.stops, str(error))
            return
        self.coverage.judged.update(sighting.stops)
        if fault:
            self.coverage.note(stop, piece, [fault.limit] if isinstance(fault, Broken) else [])
            self._report(piece, given, actual, fault)

    def _report(self, piece: Piece, given: Mapping[str, Any], actual: Tensor, fault: Broken | str) -> None:
        # A concatenation has no kernel of its own: those before it write into its memory.
        own, before = piece.sighting.stops, dict.fromkeys(stop for stop, _ in piece.sighting.read)
        stops = own if any(self.graph.stops[stop].kernels for stop in own) else before
        kernels = [name for stop in stops for name in self.graph.stops[stop].kernels]
        devices = {name: str(each.device) for name, each in given.items() if isinstance(each, Tensor)}
        kernel = wrong_kernel(piece, kernels, fault, backward=self.graph.backward)
        self.over = not self.found(Fault(kernel, piece, given, actual, devices))


def _is_large(*buffers: object) -> bool:
    """Whether judging them may take a sixteenth of a GPU's memory."""
    return any(
        16 * BYTES_AN_ELEMENT * each.numel() > torch.cuda.get_device_properties(each.device).total_memory
        for each in buffers
        if isinstance(each, Tensor) and each.is_cuda
    )


def _as_traced(tensor: Any, step: Step) -> Tensor:
    """A copy with the dtype and the layout that eager has there, which the operators after it may rely on."""
    if tensor.layout != torch.strided or len(step.order) != tensor.ndim:
        return tensor.detach().clone()
    dtype = dtype_of(step) or tensor.dtype
    return torch.empty_permuted(tensor.shape, step.order, dtype=dtype, device=tensor.device).copy_(tensor)
