"""Small declarations, judged in this process. Dynamo's eager back end keeps planted faults quick."""

import torch
from torch import nn

from torchqual import Variant
from torchqual.declare.declaration import Declaration
from torchqual.declare.subject import Subject
from torchqual.judge import Judgement
from torchqual.record.reference import record_reference
from torchqual.trial.setup import Setup
from torchqual.trial.sweeps.sweep import Sweeping, sweep
from torchqual.trial.trial import run_trial

CPU = torch.device("cpu")


class Net(Declaration):
    def model(self, device):
        return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).eval()

    def inputs(self, device):
        return [torch.randn(8, 16) for _ in range(3)]


def declare(model=None, inputs=None, **members):
    members |= {"model": lambda self, device: model()} if model else {}
    members |= {"inputs": lambda self, device: inputs()} if inputs else {}
    return type("Declared", (Net,), members)


def traced(model, example=None):
    return torch.compile(model, backend="eager")


def planted(fault):
    """A variant that gives `fault(compiled, *args)`."""

    def build(model, example):
        compiled = traced(model)
        return lambda *args, **kwargs: fault(compiled, *args, **kwargs)

    return build


def trial(declared, build, device=CPU):
    subject, variant = declared if isinstance(declared, Subject) else Subject(declared, device), Variant(build)
    exact = record_reference(subject)
    reference = record_reference(subject, variant.step, exact) if variant.lossy else exact
    return run_trial(Setup.here(subject, variant, reference, exact))


def judged(declared, build):
    return trial(declared, build).judgement


def swept(declared, build, memory=None):
    """The sweep's judgement, and what it tried."""
    sweeping, judgement = Sweeping(trial(declared, build), memory=memory), Judgement()
    assert not sweeping.trial.judgement.findings
    judgement.run(sweep, sweeping)
    return judgement, sweeping


def kinds(judgement):
    return {(finding.check, finding.kind) for finding in judgement.findings}


def first(judgement, *fields):
    """These fields of the first finding."""
    return tuple(getattr(judgement.findings[0], field) for field in fields)


def caveats(judgement):
    """Without the one that dynamo's eager back end always gets."""
    return {caveat.kind for caveat in judgement.caveats} - {"other_backend"}
