"""Small declarations, judged in this process. Dynamo's eager back end keeps planted faults quick."""

import torch
from torch import nn

from torchqual import Variant
from torchqual.declare.declaration import Declaration, Subject
from torchqual.record.reference import record_reference
from torchqual.trial.sweep import run_sweeps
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


def _trial(kind, build):
    subject = kind if isinstance(kind, Subject) else Subject(kind, CPU)
    reference = record_reference(subject)
    return subject, reference, run_trial(subject, Variant(build), reference)


def judged(kind, build):
    return _trial(kind, build)[2].judgement


def swept(kind, build):
    subject, reference, trial = _trial(kind, build)
    assert not trial.judgement.findings
    with trial.watch.active():
        return run_sweeps(trial.candidate, reference, subject.example(), trial.watch)


def said(result):
    return "\n".join(f"{each.status} {each.check} {each}" for each in result.findings)
