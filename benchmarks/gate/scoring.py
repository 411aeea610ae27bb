"""One correct compile, and the faults planted in it, before each of four gates."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.gate.faults import planted
from torchqual import Variant
from torchqual._util.hashing import hash_tensor
from torchqual._util.tree import Flat, tensors_in
from torchqual.declare.subject import Route, Subject
from torchqual.declare.target import Arguments
from torchqual.judge import Judgement
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference, record_reference
from torchqual.trial.eager import LocalEager
from torchqual.trial.setup import Setup
from torchqual.trial.trial import run_trial


def fixed(candidate: Tensor, eager: Tensor, golden: Tensor) -> bool:
    apart = np.abs(candidate.float().numpy() - eager.float().numpy())
    return bool(apart.mean() <= 0.002 and np.quantile(apart, 0.99) <= 0.02)


def assert_close(candidate: Tensor, eager: Tensor, golden: Tensor) -> bool:
    torch.testing.assert_close(candidate, eager)
    return True


def same(candidate: Tensor, eager: Tensor, golden: Tensor) -> bool:
    from torch._dynamo import utils

    return utils.same(eager, candidate, golden.double(), log_error=lambda *_: None)


OTHERS: dict[str, Callable[[Tensor, Tensor, Tensor], bool]] = {
    "mean 0.002, p99 0.02": fixed,
    "assert_close": assert_close,
    "dynamo's same": same,
}


@dataclass
class Score:
    passed: dict[str, dict[str, bool]]
    """For "correct" and for each fault, which gates passed it."""
    used: float
    findings: list[str]
    kernels: tuple[int, int]
    """How many were judged, and of how many."""
    ties: int


class RememberedNoise(LocalEager):
    """Every fault may ask for the same further samples."""

    @functools.cached_property
    def drawn(self) -> dict[object, list[Reference]]:
        return {}

    def noise(
        self, calls: list[Arguments], route: Route, plan: Sequence[int], gradients: frozenset[str], ties: bool = False
    ) -> list[Reference]:
        key = tuple(map(hash_tensor, tensors_in(calls).values())), tuple(plan), gradients, ties
        if key not in self.drawn:
            self.drawn[key] = super().noise(calls, route, plan, gradients, ties)
        return self.drawn[key]


def score(subject: Subject, variant: Variant, *, faults: bool = True) -> Score:
    reference = record_reference(subject, variant.step)
    if (golden := reference.golden) is None:
        raise RuntimeError(f"faults cannot be sized: {reference.why_no_golden}")
    setup = Setup.here(subject, variant, reference)
    setup.eager = RememberedNoise(setup.subject, variant.step)
    setup.all_kernels = True
    trial = run_trial(setup)
    recorded, calls = trial.started.recording, trial.started.calls
    if recorded.error:
        raise RuntimeError(recorded.error.text)

    first, *rest = recorded.calls
    targets = [("outputs", next(iter(first.outputs.tensors())))]
    if matrices := [path for path, gradient in first.gradients.tensors().items() if gradient.ndim == 2]:
        targets.append(("gradients", matrices[len(matrices) // 2]))

    def passed(recording: Recording, judgement: Judgement) -> dict[str, bool]:
        triples = [
            tuple(getattr(call, part)[path] for call in sides)
            for sides in zip(recording.calls, reference.eager.calls, golden.calls, strict=True)
            for part, path in [("outputs", path) for path in sides[1].outputs.tensors()] + targets[1:]
        ]
        verdicts = {"torchqual": not judgement.findings}
        for name, gate in OTHERS.items():
            try:
                verdicts[name] = all(gate(*triple) for triple in triples)
            except (AssertionError, RuntimeError, ValueError):
                verdicts[name] = False
        return verdicts

    results = {"correct": passed(recorded, trial.judgement)}
    for part, path in targets if faults else ():
        pairs = [
            (getattr(one, part)[path], getattr(other, part)[path])
            for one, other in zip(reference.eager.calls, golden.calls, strict=True)
        ]
        noise = torch.stack([(eager.double() - truth.double()).square().mean() for eager, truth in pairs]).mean().sqrt()
        wrong_choices = getattr(subject.declared(), "wrong_choices", None)
        ours = getattr(first, part)[path]
        for name, faulty in (
            wrong_choices(ours, subject.device) if wrong_choices else planted(ours, *pairs[0], float(noise))
        ):
            change: dict[str, Any] = {part: Flat(getattr(first, part) | {path: faulty})}
            spoilt = replace(first, **change)
            # The other calls are as they were, and have been judged.
            judgement = setup.judge(replace(recorded, calls=[spoilt], repeats=[]), calls, trial.started.candidate)
            label = name if part == "outputs" else f"{name} in the {path}"
            results[label] = passed(replace(recorded, calls=[spoilt, *rest]), judgement)
    used = max(output.nearest.used for *_, output in trial.judgement.measured if output.nearest)
    kernels = trial.inspector.evidence().figures
    assert kernels
    findings, ties = [str(each) for each in trial.judgement.findings[:3]], trial.judgement.ties
    return Score(results, used, findings, (kernels.judged, kernels.total), ties.admitted if ties else 0)
