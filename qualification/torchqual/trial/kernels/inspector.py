"""Decides which runs of which graphs to judge, and sums up what they showed."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from torchqual._compat.kernels.maps import KernelMap
from torchqual._util.ranks import has_peers, on_any_rank
from torchqual._util.tree import host_copy, map_tensors
from torchqual.judge.kernels import KernelEvidence
from torchqual.record.kernels.operators import dtype_of, is_narrow
from torchqual.record.kernels.pieces import Pieces
from torchqual.report.measured import KernelError, Kernels, WrongKernel
from torchqual.trial.kernels.buffers import full_name
from torchqual.trial.kernels.graph_run import Coverage, Fault, GraphRun

MOST_WRONG = 3
MOST_SHAPES = 16
"""Of one graph. A decoder with a growing cache has a new one for each token."""
MOST_KEPT_BYTES = 2**29
MOST_DRAWN = 200
NOT_RUN_AGAIN = "a further pass over the inputs did not reach them; if the model has state, define `reset`"


@dataclass
class _Graph:
    room: int
    """At how many more shapes it may be judged."""
    first_call: int | None
    coverage: Coverage = field(default_factory=Coverage)
    shapes: set[object] = field(default_factory=set)
    skipped: set[object] = field(default_factory=set)
    pieces: Pieces | None = None
    runs: int = 0


class Inspector:
    def __init__(self, modules: Collection[str]) -> None:
        self.modules = modules
        """The names of the eager model's."""
        self.graphs: dict[KernelMap, _Graph] = {}
        self.unmapped = False
        self.in_force = False
        """Whether this variant's kernels are to be judged. Otherwise they are only searched for an error's source."""
        self.seeks_nan = False
        """Whether the output that is wrong differs from eager's in where it is finite."""
        self.wanted = False
        self.seconds, self.peak_bytes = 0.0, 0
        self.wrong: list[WrongKernel] = []
        self.first_fault: Fault | None = None
        """With its tensors on the host, unless they are too large to keep."""
        self._room = MOST_SHAPES
        self._runs: list[GraphRun] = []
        self._every_run = False
        self._call: int | None = None
        self._reader: Callable[[Pieces], GraphRun] | None = None

    @property
    def any_narrow(self) -> bool:
        return any(is_narrow(dtype_of(step)) for graph in self.graphs for step in graph.steps)

    @property
    def has_verdict(self) -> bool:
        return self.in_force or bool(self.wrong)

    @contextmanager
    def noting(self, call: int) -> Iterator[None]:
        """Only learns which graphs this call runs."""
        self._call = call
        yield

    @contextmanager
    def judging(self, *, call: int | None = None, every_run: bool = False) -> Iterator[None]:
        """Each graph is judged once for each shape, or in `every_run` until a kernel is wrong."""
        self.wanted = (self.in_force or every_run) and not on_any_rank(self.wrong)
        self._call, self._every_run = call, every_run
        try:
            yield
        finally:
            for run in self._runs:
                run.turn.close()  # a package that raised has not finished its run
                self.seconds += run.seconds
            errors, self._runs, self.wanted = [run.error for run in self._runs if run.error], [], False
        if errors:
            raise errors[0]

    @contextmanager
    def reading(self, reader: Callable[[Pieces], GraphRun]) -> Iterator[None]:
        """Every run of a forward graph is followed by a run that `reader` makes, and nothing is judged."""
        self._reader, self.wanted = reader, True
        try:
            yield
        finally:
            self._reader, self.wanted = None, False

    def allow_further_shapes(self, count: int) -> None:
        self._room = count
        for graph in self.graphs.values():
            graph.room = count

    def ran(self, graph: KernelMap | None) -> None:
        if graph is None:
            self.unmapped = True
            return
        if graph not in self.graphs:
            self.graphs[graph] = _Graph(self._room, self._call)
        self.graphs[graph].runs += 1

    def begin(self, graph: KernelMap, variables: Mapping[str, object]) -> GraphRun | None:
        known = self.graphs[graph]
        if self._reader:
            known.pieces = known.pieces or Pieces(graph)
            return None if graph.backward else self._reader(known.pieces)
        given = (variables.get(name) for name in graph.inputs)
        shape = tuple(
            each.shape if isinstance(each, Tensor) else each for each in given if isinstance(each, Tensor | int)
        )
        if not self._every_run and (shape in known.shapes or known.room <= 0):
            known.skipped.add(shape)
            return None
        known.room -= shape not in known.shapes
        known.shapes.add(shape)
        known.pieces = known.pieces or Pieces(graph)
        self._runs.append(GraphRun(known.pieces, known.coverage, self._found, is_tuned=known.runs > 1))
        self._runs[-1].seeks_nan = self._every_run and self.seeks_nan
        return self._runs[-1]

    def _found(self, fault: Fault) -> bool:
        """Says whether to look for more in this run."""
        # An observed run repeats the graph's collectives, so no rank may stop before the others.
        modules = [full_name(path, self.modules) for path in fault.kernel.modules]
        kernel, self.wanted = replace(fault.kernel, modules=modules, call=self._call), has_peers()
        size = sum(each.nbytes for each in (*fault.given.values(), fault.actual) if isinstance(each, Tensor))
        if not self.wrong and size <= MOST_KEPT_BYTES:
            given, actual = map_tensors(host_copy, (fault.given, fault.actual))
            self.first_fault = Fault(kernel, fault.piece, given, actual, fault.devices)
        if all((each.kernels, each.modules) != (kernel.kernels, kernel.modules) for each in self.wrong):
            self.wrong.append(kernel)
        return len(self.wrong) < MOST_WRONG

    def _depth(self) -> list[KernelError]:
        """Graphs come in the order in which they first ran."""
        errors, position = [], 0
        for graph, known in self.graphs.items():
            for index, stop in enumerate(graph.stops):
                position += len(stop.kernels)
                if stop.kernels and index in known.coverage.nearest:
                    used, piece = known.coverage.nearest[index]
                    module = next((step.module for step in piece.computing or piece.steps if step.module), "")
                    errors.append(KernelError(position, stop.kernels[-1], module, used, graph.backward))
        stretch = math.ceil(len(errors) / MOST_DRAWN) or 1
        kept = (max(errors[at : at + stretch], key=lambda each: each.used) for at in range(0, len(errors), stretch))
        return [replace(each, module=full_name(each.module, self.modules)) for each in kept]

    def evidence(self) -> KernelEvidence:
        obstacles: Counter[str] = Counter()
        for graph, known in self.graphs.items():
            unseen = "no value of the graph shows what they write" if known.shapes else NOT_RUN_AGAIN
            for index, stop in enumerate(graph.stops):
                if index in known.coverage.obstacles or index not in known.coverage.judged:
                    obstacles[known.coverage.obstacles.get(index, unseen)] += len(stop.kernels)
        total, graphs = sum(len(stop.kernels) for graph in self.graphs for stop in graph.stops), self.graphs.values()
        figures = Kernels(
            total=total,
            judged=total - obstacles.total(),
            buffers=sum(each.coverage.buffers for each in graphs),
            graphs=len(graphs),
            shapes=sum(len(each.shapes) for each in graphs),
            seconds=self.seconds,
            peak_bytes=self.peak_bytes,
            wrong=list(self.wrong),
            depth=self._depth(),
        )
        return KernelEvidence(
            figures,
            obstacles=+obstacles,
            unmapped=self.unmapped,
            skipped_shapes=sum(len(each.skipped - each.shapes) for each in graphs),
            other_bits=any(each.coverage.other_bits for each in graphs),
        )
