"""One buffer against its piece of the graph."""

import linecache
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from torchqual._compat.kernels.maps import Source, Step, digest_of
from torchqual._util.devices import is_out_of_memory
from torchqual._util.errors import first_line
from torchqual.comparison.envelope import MOST_SAMPLES, NUDGE, Envelope
from torchqual.findings import Limit
from torchqual.record.bits import same_bits
from torchqual.record.kernels.evaluate import Evaluation, NotRepeatableError
from torchqual.record.kernels.operators import is_product, name_of
from torchqual.record.kernels.pieces import Piece
from torchqual.report.measured import WrongKernel

MOST_STEPS = 32
OUT_OF_MEMORY = "the device ran out of memory"


class UnjudgedError(Exception):
    """It says why."""


class Broken(NamedTuple):
    limit: Limit
    step: Step | None = None
    """The one whose scale is wrong, where the limit shows that."""


def broken_limit(
    piece: Piece, given: Mapping[str, Any], actual: Tensor, measured: Callable[[list[Limit]], None] = lambda _: None
) -> Broken | None:
    """The limit that the buffer is furthest over. Each further run is made only while the verdict is in doubt.

    `measured` is given the limits that settled it, which are none for the same bits.
    """
    try:
        evaluation = Evaluation(piece, given)
        written = _running(evaluation.written)
        if not isinstance(written, Tensor) or written.shape != actual.shape:
            raise UnjudgedError("a buffer has another shape than its value in the graph")
        written, actual = written.to(actual.device), actual.to(written.dtype)
        if same_bits(actual, written):
            measured([])
            return None
        envelope = Envelope(actual, written, _running(evaluation.wide).to(actual.device), evaluation.rounding())
        del written
        for sample in range(MOST_SAMPLES):
            limits = envelope.limits(final=False)
            if all(limit.held for limit in limits):
                measured(limits)
                return _wrong_step(evaluation, envelope)
            envelope.widen(_running(evaluation.shaken, sample).to(actual.device))
        limits = envelope.limits(final=True)
        broken = [limit for limit in limits if not limit.held]
        if broken and evaluation.free_order and name_of(piece.computing[0]) != "sort":
            raise UnjudgedError("they go on from a sort whose order of ties they do not store")
        measured(limits)
        if broken:
            return Broken(max(broken, key=lambda limit: limit.used))
        return _wrong_step(evaluation, envelope)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise UnjudgedError(OUT_OF_MEMORY) from None
        raise


def lost_nan(piece: Piece, given: Mapping[str, Any], actual: Tensor) -> str | None:
    """NaN in a piece may stand for memory that nothing reads, so this only helps to locate a wrong output."""
    if not actual.is_floating_point() or any(name_of(step).startswith("empty") for step in piece.steps):
        return None
    lost = _running(Evaluation(piece, given).written).to(actual.device).isnan() & ~actual.isnan()
    return (
        f"it gives a number at {lost.nonzero()[0].tolist()}, where its piece of the graph gives NaN"
        if lost.any()
        else None
    )


def _wrong_step(evaluation: Evaluation, envelope: Envelope) -> Broken | None:
    """A kernel that gives neither reference's bits is asked whether one of its steps has the wrong scale.

    In a sum such as x + tanh(y), that error is too small a share of the result for the other limits.
    """
    steps = evaluation.piece.computing
    if not (1 < len(steps) <= MOST_STEPS and envelope.is_unlike_both()) or any(map(is_product, steps)):
        return None
    found = []
    for step in steps:
        limit, explained = envelope.step_limit(_running(evaluation.scaled, step, 1 + NUDGE))
        if not limit.held:
            found.append((explained, Broken(limit, step)))
    return max(found, key=lambda each: each[0])[1] if found else None


def _running(run: Any, *args: object) -> Any:
    try:
        return run(*args)
    except NotRepeatableError as error:
        raise UnjudgedError(str(error)) from None
    except Exception as error:  # a graph may hold any operator, and not each has an eager form
        why = OUT_OF_MEMORY if is_out_of_memory(error) else f"their piece of the graph raised {first_line(error)}"
        raise UnjudgedError(why) from None


def wrong_kernel(piece: Piece, kernels: list[str], fault: Broken | str, *, backward: bool) -> WrongKernel:
    suspect = fault.step if isinstance(fault, Broken) else None
    steps = sorted(piece.computing or piece.steps[::-1], key=lambda step: step is not suspect)
    source = next((step.source for step in steps if step.source), None)
    return WrongKernel(
        kernels=kernels,
        operators=list(dict.fromkeys(name_of(step) for step in steps)) or ["copy"],
        modules=list(dict.fromkeys(step.module for step in steps if step.module)),
        file=source.file if source else None,
        line=_line_today(source) if source else None,
        backward=backward,
        limit=fault.limit if isinstance(fault, Broken) else None,
        mismatch=fault if isinstance(fault, str) else None,
    )


def full_name(path: str, modules: Collection[str]) -> str:
    """A graph names a module from whatever was compiled, and a package's from a wrapper around that."""
    for name in (path, path.partition(".")[2]):
        matches = [each for each in modules if each == name] or [each for each in modules if each.endswith(f".{name}")]
        if name and matches:
            return matches[0] if len(matches) == 1 else name
    return path


def _line_today(source: Source) -> int:
    """A map from a cache is as old as its graph, and the file may have been edited around that line since."""
    numbers = [
        number for number, text in enumerate(linecache.getlines(source.file), 1) if digest_of(text) == source.digest
    ]
    return min(numbers, key=lambda number: abs(number - source.line), default=source.line)
