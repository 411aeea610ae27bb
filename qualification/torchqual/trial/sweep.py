"""Try a candidate across a space of inputs, and shrink a failure to its smallest input."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import hypothesis
import torch
from hypothesis import Phase, strategies
from torch import Tensor

from torchqual._util.errors import DeclarationError, first_line
from torchqual._util.hashing import hash_text, hash_tree
from torchqual._util.tree import as_calls, clone, has_storage, map_tensors, tensors_in
from torchqual.declare.declaration import Arguments, Side
from torchqual.declare.space import Point, Sweep, landmarks, resized, simpler, varied
from torchqual.declare.target import locate
from torchqual.declare.variant import Example
from torchqual.judge.judge import Finding
from torchqual.recipes.packages.contract import Contract, Size, TensorSpec
from torchqual.record.evidence import Watch
from torchqual.record.observe import name_arguments
from torchqual.record.reference import Reference, golden_step, recorded_once, reference_for
from torchqual.trial.candidate import Candidate

SHRINK_TRIALS = 40
SETTINGS: dict[str, Any] = {
    "database": None,
    "deadline": None,
    "derandomize": False,
    "suppress_health_check": list(hypothesis.HealthCheck),
    "report_multiple_bugs": False,
    "verbosity": hypothesis.Verbosity.quiet,
}


@dataclass
class SweepResult:
    tried: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failing: Arguments | None = None


def run_sweeps(
    candidate: Candidate, reference: Reference, example: Example, watch: Watch, stored: Path | None = None
) -> SweepResult:
    """The declared sweep, through the pipeline; then each package's dynamic ranges, straight at the target.

    `stored` is the file of `reference`. Beside it, the variants that share it keep the sweep's references too.
    """
    result, declared, side = SweepResult(), candidate.side.declaration.sweep, candidate.side
    handle = getattr(*locate(side.model, example.target))
    contracts = [each.contract for each in getattr(handle, "packages", [handle]) if getattr(each, "contract", None)]
    dynamic = [contract for contract in contracts if contract.ranges]
    if not declared and not dynamic:
        result.notes.append("no dynamic range is known for this package, so there was nothing to sweep")
    elif reference.stateful or reference.unrepeatable:
        text = (
            reference.unrepeatable or "a call depends on earlier ones; define `reset(self, model)` to clear that state"
        )
        finding = Finding("sweep", "sweep", f"cannot compare further inputs: {text}", status="incomplete")
        if declared:
            result.findings.append(finding)
        else:  # nobody asked for this sweep
            result.notes.append(f"the package's dynamic ranges were not swept: {text}")
    else:
        if declared:
            first = replace(side, subject=replace(side.subject, replayed=None)).calls()[0]
            vary = functools.partial(_declared_input, declared, first, side.subject.device)
            _Sweeper(candidate, declared, watch, result, stored, direct=False).run(vary)
        for contract in dynamic:
            ranges, build = _package_space(contract, example, declared)
            _Sweeper(candidate, ranges, watch, result, stored, direct=True, autocast=example.autocast).run(build)
    return result


def _may_share(candidate: Candidate, sweep: Sweep) -> bool:
    """Whether the sweep's references may come from another variant's process, and go to one."""
    kind, module = candidate.side.subject.kind, getattr(candidate.variant.build, "__module__", None) or ""
    return (
        len(kind.variants or ()) > 1
        and module.startswith("torchqual.recipes.")  # a user's build may patch what eager calls
        and sweep.strategy is None  # which may draw objects that no hash tells apart
        and not kind.gradients  # which would fill the disk
    )


class _Sweeper:
    def __init__(
        self,
        candidate: Candidate,
        sweep: Sweep,
        watch: Watch,
        result: SweepResult,
        stored: Path | None,
        *,
        direct: bool,
        autocast: torch.dtype | None = None,
    ) -> None:
        subject = replace(candidate.side.subject, replayed=None, autocast=autocast)
        self.candidate = replace(candidate, side=replace(candidate.side, subject=subject, direct=direct))
        self.sweep, self.watch, self.result = sweep, watch, result
        self.stored = stored if _may_share(candidate, sweep) else None
        self.eager = replace(subject.side(candidate.step), direct=direct)
        self.golden: Side | None = None
        self.graphs_before, self.trials = watch.graphs, 0
        self.refusals: list[str] = []

    def run(self, build: Callable[[Point], Arguments]) -> None:
        if self.result.findings:
            return
        before = len(self.result.tried)
        found = self._draw_whole_inputs() if self.sweep.strategy is not None else self._walk(build)
        if found:
            where, call, finding = found
            text = f"the smallest failing input is {where}: {finding.text} (seed {self.sweep.seed})"
            self.result.findings.append(replace(finding, check="sweep", text=text, call=None))
            self.result.failing = call
        elif len(self.result.tried) == before:
            text = f"eager took none of the swept inputs: {self.refusals[0] if self.refusals else 'none was drawn'}"
            self.result.findings.append(Finding("sweep", "sweep", text, status="incomplete"))
        elif self._spent():
            self.result.notes.append(f"the sweep stopped early: its {self.sweep.recompiles} recompiles were spent")
        if self.refusals:
            self.result.notes.append(f"eager refused {len(self.refusals)} swept inputs, such as {self.refusals[0]}")

    def _spent(self) -> bool:
        return self.watch.graphs - self.graphs_before >= max(self.sweep.recompiles, 1)

    def _fresh_golden(self) -> Side:
        self.golden = self.golden or replace(
            self.eager.subject.side(golden_step(self.eager, self.candidate.step), golden=True), direct=self.eager.direct
        )
        if self.golden.model is not None:
            self.golden.reset()
        return self.golden

    def _reference(self, label: str, call: Arguments) -> Reference:
        def record() -> Reference:
            self.eager.reset()
            return reference_for(self.eager, self._fresh_golden, [call])

        if self.stored is None:
            return record()
        layouts = [tensor.stride() for tensor in tensors_in(call).values() if has_storage(tensor)]
        key = hash_text(repr((label, self.eager.direct, hash_tree(call), layouts)))
        return recorded_once(self.stored.with_stem(f"{self.stored.stem}-{key}"), record)

    def _trial(self, label: str, call: Arguments) -> Finding | None:
        self.trials += 1
        try:
            reference = self._reference(label, call)
        except Exception as error:
            self.refusals.append(f"{label}: {first_line(error)}")
            return None
        self.candidate.side.reset()
        recording = self.candidate.observe([clone(call)], self.watch)
        self.result.tried.append(label)
        findings = self.candidate.judge(recording, reference, [call]).findings
        # Where both sides are not finite, the input is outside the model's domain.
        findings = [finding for finding in findings if "both sides have" not in finding.text]
        return min(findings, key=lambda finding: finding.status != "failed", default=None)

    def _walk(self, build: Callable[[Point], Arguments]) -> tuple[str, Arguments, Finding] | None:
        trial = functools.cache(lambda point: self._trial(str(point), build(point)))
        points = dict.fromkeys(itertools.chain(landmarks(self.sweep), self._drawn_points()))
        for point in itertools.islice(points, self.sweep.examples):
            if finding := trial(point):
                limit = self.trials + SHRINK_TRIALS
                # A fallback says how many shapes came before, not which; and each trial would add one.
                while finding.kind != "not compiled":
                    smaller = ((p, trial(p)) for p in simpler(self.sweep, point) if self.trials < limit)
                    better = next(((p, f) for p, f in smaller if f and f.kind == finding.kind), None)
                    if better is None:
                        break
                    point, finding = better
                return str(point), build(point), finding
            if self._spent():
                break
        return None

    def _drawn_points(self) -> Iterator[Point]:
        sweep, drawn = self.sweep, []
        sizes = [
            strategies.integers(0, len(each) - 1).map(lambda index, name=name, each=each: (name, each[index]))  # type: ignore[misc]
            for name, each in sweep.choices().items()
        ]
        layouts = strategies.sampled_from([None, *sweep.layouts])
        values = strategies.integers(1, 999) if sweep.values else strategies.none()

        @hypothesis.seed(sweep.seed)
        @hypothesis.settings(max_examples=2 * sweep.examples, **SETTINGS)
        @hypothesis.given(strategies.builds(Point, strategies.tuples(*sizes), layouts, values))
        def draw(point: Point) -> None:
            drawn.append(point)

        draw()
        return iter(drawn)

    def _draw_whole_inputs(self) -> tuple[str, Arguments, Finding] | None:
        found: list[tuple[str, Arguments, Finding]] = []
        device = self.eager.subject.device

        @hypothesis.seed(self.sweep.seed)
        @hypothesis.settings(max_examples=self.sweep.examples, phases=[Phase.generate, Phase.shrink], **SETTINGS)
        @hypothesis.given(self.sweep.strategy)
        def attempt(drawn: Any) -> None:
            if (self._spent() and not found) or self.trials >= self.sweep.examples + 5 * SHRINK_TRIALS:
                return
            call = map_tensors(lambda tensor: tensor.to(device), as_calls([drawn])[0])
            finding = self._trial(_describe(call), call)
            if finding and (not found or finding.kind == found[0][2].kind):
                found.append((_describe(call), call, finding))
                raise AssertionError

        try:
            attempt()
        except (AssertionError, hypothesis.errors.Flaky):  # flaky: the budget ran out while shrinking
            if not found:
                raise
        return found[-1] if found else None


def _describe(call: Arguments) -> str:
    def brief(leaf: Any) -> str:
        return (
            repr(leaf)
            if not isinstance(leaf, Tensor)
            else str(leaf.tolist())
            if leaf.numel() <= 4
            else f"of shape {list(leaf.shape)}"
        )

    return ", ".join(
        f"{path} {brief(leaf)}" for path, leaf in name_arguments(*call).items() if not path.startswith("type(")
    )


def _declared_input(sweep: Sweep, first: Arguments, device: torch.device, point: Point) -> Arguments:
    sizes, generator = dict(point.sizes), torch.Generator().manual_seed(point.values or 0)
    if sweep.make:
        torch.manual_seed(sweep.seed)
        first = as_calls([sweep.make(device, **sizes)])[0]
    named: dict[int | str, Any] = {**dict(enumerate(first[0])), **first[1]}  # type: ignore[dict-item]
    for key, axes in sweep.axes.items():
        if not isinstance(named.get(key), Tensor) or not all(
            -named[key].ndim <= axis < named[key].ndim for axis in axes
        ):
            raise DeclarationError(f"Sweep: the first input has no tensor argument {key!r} with the axes {list(axes)}")
        wanted = {axis: sizes[name] for axis, name in axes.items()}
        named[key] = resized(named[key].detach(), wanted).requires_grad_(named[key].requires_grad)
    named = map_tensors(
        lambda t: varied(t.detach(), sweep, point, generator).detach().requires_grad_(t.requires_grad), named
    )
    return tuple(named[index] for index in range(len(first[0]))), {key: named[key] for key in first[1]}


def _package_space(
    contract: Contract, example: Example, declared: Sweep | None
) -> tuple[Sweep, Callable[[Point], Arguments]]:
    """Each of the package's symbols, named after the first axis that has it."""
    leaves = contract.leaves(example.args, example.kwargs)
    specs = {path: spec for path, spec in contract.inputs.items() if isinstance(spec, TensorSpec) and path in leaves}
    names: dict[str, tuple[str, Size]] = {}
    sizes: dict[str, range] = {}
    for path, spec in specs.items():
        for axis, size in enumerate(spec.shape):
            if isinstance(size, Size) and size.symbol not in names:
                low, high = contract.ranges[size.symbol]
                high = max(2 * leaves[path].shape[axis] // size.scale, low + 8) if high is None else high
                names[size.symbol] = (f"{path}.shape[{axis}]", size)
                every = range(low * size.scale + size.offset, high * size.scale + size.offset + 1, size.scale)
                sizes[names[size.symbol][0]] = every[1:] if every[0] == 0 else every

    def build(point: Point) -> Arguments:
        def length(size: int | Size) -> int:
            if isinstance(size, int):
                return size
            name, first = names[size.symbol]
            return (dict(point.sizes)[name] - first.offset) // first.scale * size.scale + size.offset

        fitted = {
            id(leaves[path]): resized(leaves[path], dict(enumerate(map(length, spec.shape))))
            for path, spec in specs.items()
        }
        return map_tensors(lambda tensor: fitted.get(id(tensor), tensor), (example.args, example.kwargs))

    budget = {"examples": declared.examples, "seed": declared.seed} if declared else {"examples": 6}
    return Sweep(sizes=sizes, make=build, **budget), build  # type: ignore[arg-type]
