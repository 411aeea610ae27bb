"""One further input, judged as the declared ones are."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from torchqual._util.hashing import hash_text, hash_tree
from torchqual._util.ranks import from_each_rank, has_peers, on_any_rank
from torchqual._util.tree import has_storage, tensors_in
from torchqual._util.turns import PATIENCE_S
from torchqual.declare.subject import Route
from torchqual.declare.target import Arguments
from torchqual.declare.variant import Example
from torchqual.findings import CheckId, Finding, Kind
from torchqual.judge import Judgement
from torchqual.judge.kernels import kernel_finding
from torchqual.judge.lossy import Stepped, lossy_budget
from torchqual.record.observe import ModelError
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference
from torchqual.trial.setup import Setup, Started
from torchqual.trial.stages import Blame, Stage


class RefusedError(Exception):
    """The input is outside the eager model's domain, so it proves nothing."""


def recorded_once(path: Path, record: Callable[[], Reference]) -> Reference:
    """By whichever process comes first. One without a golden, which memory may have cost it, is not handed on."""
    # A neighbour that hangs must cost only its own variant.
    with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=PATIENCE_S):
        if path.exists():
            return Reference.load(path)
        if (reference := record()).golden:
            with suppress(OSError, RuntimeError):  # a full disk must not cost the sweep this input
                reference.save(path)
        return reference
    return record()


def why_no_further_inputs(reference: Reference) -> str | None:
    if reference.stateful and not reference.unrepeatable:
        return "a call depends on earlier ones; define `reset(self, model)` to clear that state"
    return reference.unrepeatable


@dataclass
class Prober:
    setup: Setup
    started: Started
    route: Route
    shared: Path | None = None
    """The file of the declared inputs' reference. Beside it, variants share those of further inputs."""

    @classmethod
    def at_target(
        cls, setup: Setup, started: Started, example: Example | None = None, shared: Path | None = None
    ) -> "Prober":
        example = example or started.example
        return cls(setup, started, Route(direct=True, autocast=example.autocast, target=example.target), shared)

    def __post_init__(self) -> None:
        self.route = replace(self.route, plain_attention=self.started.candidate.side.subject.route.plain_attention)

    def probe(self, label: str, call: Arguments, *, degenerate: bool = False) -> Finding | None:
        """The gravest finding. A `degenerate` input, such as all zeros, is full of ties and cancellations."""
        setup = self.setup
        setup.progress(Stage(f"running eager at {label}"))
        try:
            reference = self._reference(label, call)
            exact = setup.eager.exact([call], self.route) if setup.variant.lossy else reference.eager
        except ModelError as error:
            raise RefusedError(f"eager raised {error}") from error
        if on_any_rank(degenerate and not self._as_finite_as_usual(exact)):
            raise RefusedError("eager is not finite there")
        side = replace(self.started.candidate.side, subject=setup.subject.routed(self.route))
        candidate = replace(self.started.candidate, side=side)
        setup.progress(Stage(f"resetting for {label}", Blame.VARIANT))
        candidate.side.reset()
        setup.progress(Stage(f"compiling and running at {label}", Blame.VARIANT_IF_FATAL))
        known = len(candidate.inspector.wrong)
        recording = candidate.observe([call], reference, further=True)
        setup.progress(Stage(f"comparing at {label}"))
        judgement = setup.judge(recording, [call], candidate, reference, resample=not degenerate)
        findings = [finding for finding in judgement.findings if self._counts(finding, judgement, degenerate)]
        findings += map(kernel_finding, candidate.inspector.wrong[known:])
        findings += self._lossy_findings(reference.eager, exact, degenerate)
        findings = [each for found in from_each_rank(findings) for each in found]
        gravest = min(findings, key=lambda finding: not finding.failed, default=None)
        if gravest and gravest.kind is Kind.NOTHING_COMPARED:
            raise RefusedError("eager returns nothing to compare there")
        return gravest and replace(gravest, call=None, point=label)

    def _reference(self, label: str, call: Arguments) -> Reference:
        if self.shared is None or has_peers():
            return self.setup.eager.reference([call], self.route)
        layouts = [tensor.stride() for tensor in tensors_in(call).values() if has_storage(tensor)]
        key = hash_text(repr((label, self.route, hash_tree(call), layouts)))
        path = self.shared.with_stem(f"{self.shared.stem}-{key}")
        return recorded_once(path, lambda: self.setup.eager.reference([call], self.route))

    def _as_finite_as_usual(self, eager: Recording) -> bool:
        """A mask's -inf is no reason to pass an input by, where the class admits it."""
        bounds = self.setup.variant.bounds or self.setup.subject.declared.bounds
        call = eager.calls[0]
        floats = [
            each.float() for each in (call.outputs.tensors() | call.gradients).values() if each.is_floating_point()
        ]
        if bounds and not bounds.finite:
            return not any(each.isnan().any() for each in floats)
        return all(each.isfinite().all() for each in floats)

    def _counts(self, finding: Finding, judgement: Judgement, degenerate: bool) -> bool:
        if finding.kind is Kind.NON_FINITE_IN_BOTH:
            return False
        if finding.kind in (Kind.STATE, Kind.UPDATE) and self.setup.reference.drifts:
            return False  # the candidate's state has seen the declared inputs, and this eager side's has not
        if not (degenerate and finding.numeric):
            return True
        # Rounding may break a tie either way, so only a gross error of a floating-point output counts.
        usual = self.setup.reference.eager.calls[0].results.tensors().get(finding.path or "")
        if finding.check is not CheckId.ERROR or (usual is not None and not usual.is_floating_point()):
            return False
        size = float(usual.float().nan_to_num(0, 0, 0).square().mean().sqrt()) if usual is not None else 1.0
        outputs = [each.output for each in judgement.measured if each.output.path == finding.path]
        return any(each.max > self.setup.reference.precision.direct[2] * max(each.rms, size) for each in outputs)

    def _lossy_findings(self, stepped: Recording, exact: Recording, degenerate: bool) -> list[Finding]:
        if not (lossy := self.setup.variant.lossy):
            return []
        judgement, subject = Judgement(), self.setup.subject
        judgement.run(lossy_budget, Stepped(stepped, exact, lossy.budget, subject.device, all_inputs=False))
        # The budget is for what the declared route returns, on inputs such as production brings.
        budgeted = not degenerate and not (subject.piped and self.route.direct)
        findings = [each for each in judgement.findings if each.kind is not Kind.NON_FINITE_IN_BOTH]
        return [each for each in findings if budgeted or not each.numeric]
