"""One buffer against its piece of the graph."""

import linecache
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from torchqual._compat.kernels.maps import Source, digest_of
from torchqual._util.devices import is_out_of_memory
from torchqual._util.errors import first_line
from torchqual.comparison.envelope import MOST_SAMPLES, Envelope
from torchqual.findings import Limit
from torchqual.record.bits import same_bits
from torchqual.record.kernels.evaluate import Evaluation, NotRepeatableError
from torchqual.record.kernels.operators import name_of
from torchqual.record.kernels.pieces import Piece
from torchqual.report.measured import WrongKernel

OUT_OF_MEMORY = "the device ran out of memory"


class UnjudgedError(Exception):
    """It says why."""


def broken_limit(piece: Piece, given: Mapping[str, Any], actual: Tensor) -> Limit | None:
    """The limit that the buffer is furthest over. Each further run is made only while the verdict is in doubt."""
    try:
        evaluation = Evaluation(piece, given)
        written = _running(evaluation.written)
        if not isinstance(written, Tensor) or written.shape != actual.shape:
            raise UnjudgedError("a buffer has another shape than its value in the graph")
        written, actual = written.to(actual.device), actual.to(written.dtype)
        if same_bits(actual, written):
            return None
        envelope = Envelope(actual, written, _running(evaluation.wide).to(actual.device), evaluation.rounding())
        del written
        for sample in range(MOST_SAMPLES):
            if all(limit.held for limit in envelope.limits(final=False)):
                return None
            envelope.widen(_running(evaluation.shaken, sample).to(actual.device))
        broken = [limit for limit in envelope.limits(final=True) if not limit.held]
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise UnjudgedError(OUT_OF_MEMORY) from None
        raise
    return max(broken, key=lambda limit: limit.used, default=None)


def widely(piece: Piece, given: Mapping[str, Any]) -> Tensor | None:
    """The piece's result at a higher precision, rounded once."""
    evaluation = Evaluation(piece, given)
    with suppress(UnjudgedError):
        dtype = _running(evaluation.written).dtype
        return _running(evaluation.wide).to(dtype)
    return None


def _running(run: Any, *args: int) -> Any:
    try:
        return run(*args)
    except NotRepeatableError as error:
        raise UnjudgedError(str(error)) from None
    except Exception as error:  # a graph may hold any operator, and not each has an eager form
        why = OUT_OF_MEMORY if is_out_of_memory(error) else f"their piece of the graph raised {first_line(error)}"
        raise UnjudgedError(why) from None


def wrong_kernel(piece: Piece, kernels: list[str], fault: Limit | str) -> WrongKernel:
    steps = piece.computing or piece.steps[::-1]
    source = next((step.source for step in steps if step.source), None)
    return WrongKernel(
        kernels=kernels,
        operators=list(dict.fromkeys(name_of(step) for step in steps)) or ["copy"],
        modules=list(dict.fromkeys(step.module for step in steps if step.module)),
        file=source.file if source else None,
        line=_line_today(source) if source else None,
        limit=fault if isinstance(fault, Limit) else None,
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
