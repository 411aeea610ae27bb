"""Try a candidate across one space of inputs, and shrink a failure to its smallest input."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from torchqual._util.files import private_folder
from torchqual._util.tree import Branch, as_calls, map_tensors, tensors_in
from torchqual.declare.space import Sweep
from torchqual.declare.target import Arguments
from torchqual.findings import Finding, Kind
from torchqual.record.calling import name_arguments
from torchqual.trial.probe import Prober, RefusedError
from torchqual.trial.sweeps.points import Point, fills, planned, simpler, varied

SHRINK_TRIALS = 40


class Failure(NamedTuple):
    finding: Finding
    call: Arguments
    point: Point | None = None


@dataclass
class Search:
    prober: Prober
    sweep: Sweep
    sized: Callable[[Point], Arguments]
    """The input at a point's sizes."""
    base: Point = field(default_factory=Point)
    """The sizes at which zero rows and constants are tried."""
    accepts: Callable[[Arguments], bool] = lambda call: True
    memory: Path | None = None
    """Keeps the last failing input, so that a run after an attempted fix begins with it."""
    tried: list[str] = field(default_factory=list)
    filled: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    _probes: int = 0

    def run(self) -> Failure | None:
        self._graphs_before = self.prober.started.candidate.watch.graphs
        failure = self._replay() or self._fill()
        failure = failure or (self._walk() if self.sweep.strategy is None else self._draw_whole_inputs())
        if self.memory and failure:
            private_folder(self.memory.parent)
            last = failure.point or (repr(self.sweep.strategy), failure.call)
            torch.save(last, self.memory, pickle_module=cloudpickle, pickle_protocol=4)
        elif self.memory:
            self.memory.unlink(missing_ok=True)
        return failure

    @property
    def spent(self) -> bool:
        return self.prober.started.candidate.watch.graphs - self._graphs_before >= max(self.sweep.recompiles, 1)

    def _probe(self, label: str, call: Arguments, point: Point | None = None) -> Failure | None:
        self._probes += 1
        degenerate = bool(point and point.fill)
        if not self.accepts(call):  # it is refused by design, as by a condition that export assumed
            return None
        try:
            finding = self.prober.probe(label, call, degenerate=degenerate)
        except RefusedError as error:
            if not degenerate:
                self.refusals.append(f"{label}: {error}")
            return None
        (self.filled if degenerate else self.tried).append(label)
        return Failure(finding, call, point) if finding else None

    def _at(self, point: Point) -> Failure | None:
        return self._probe(str(point), varied(self.sized(point), self.sweep, point), point)

    def _replay(self) -> Failure | None:
        if not (self.memory and self.memory.exists()):
            return None
        try:
            last = torch.load(self.memory, map_location="cpu", weights_only=False)
        except Exception:  # it names a class that the attempted fix has removed, or is cut short
            return None
        if isinstance(last, Point):
            return (
                self._at(last) if self.sweep.strategy is None and not last.fill and last.lies_in(self.sweep) else None
            )
        strategy, call = last
        return self._drawn(call) if strategy == repr(self.sweep.strategy) else None

    def _fill(self) -> Failure | None:
        if not any(tensor.is_floating_point() for tensor in tensors_in(self.sized(self.base)).values()):
            return None
        failures = (self._at(replace(self.base, fill=fill)) for fill in fills(self.sweep))
        return next(filter(None, failures), None)

    def _walk(self) -> Failure | None:
        at = functools.cache(self._at)
        for point in planned(self.sweep):
            if failure := at(point):
                return self._shrunk(failure, at)
            if self.spent:
                break
        return None

    def _shrunk(self, failure: Failure, at: Callable[[Point], Failure | None]) -> Failure:
        limit = self._probes + SHRINK_TRIALS
        # A fallback says how many shapes came before, not which; and each trial would add one.
        while failure.point and failure.finding.kind is not Kind.NOT_COMPILED:
            smaller = (at(point) for point in simpler(self.sweep, failure.point) if self._probes < limit)
            better = next((each for each in smaller if each and each.finding.kind is failure.finding.kind), None)
            if better is None:
                break
            failure = better
        return failure

    def _drawn(self, call: Arguments) -> Failure | None:
        call = map_tensors(lambda tensor: tensor.to(self.prober.setup.subject.device), call)
        return self._probe(_describe(call), call)

    def _draw_whole_inputs(self) -> Failure | None:
        import hypothesis  # slow to import, and only a declared strategy needs it

        found: list[Failure] = []
        limit = self._probes + self.sweep.examples + 5 * SHRINK_TRIALS

        @hypothesis.seed(self.sweep.seed)
        @hypothesis.settings(
            max_examples=self.sweep.examples,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            database=None,
            deadline=None,
            derandomize=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(self.sweep.strategy)
        def attempt(drawn: Any) -> None:
            if (self.spent and not found) or self._probes >= limit:
                return
            failure = self._drawn(as_calls([drawn])[0])
            if failure and (not found or failure.finding.kind is found[0].finding.kind):
                found.append(failure)
                raise AssertionError

        try:
            attempt()
        except (AssertionError, hypothesis.errors.Flaky):  # flaky: the budget ran out while shrinking
            if not found:
                raise
        return found[-1] if found else None


def _describe(call: Arguments) -> str:
    def brief(leaf: Any) -> str:
        if not isinstance(leaf, Tensor):
            return repr(leaf)
        return str(leaf.tolist()) if leaf.numel() <= 4 else f"of shape {list(leaf.shape)}"

    return ", ".join(
        f"{path} {brief(leaf)}" for path, leaf in name_arguments(call).items() if not isinstance(leaf, Branch)
    )
