"""A user's project in a folder of its own, and real pytest runs of it."""

import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from torchqual.report.files import read_report

UNTIMED = ("-m", "not benchmark")
PRELUDE = """
import os, sys, time
import pytest
import torch
from torch import nn
from torchqual import Bounds
from torchqual import Hardware
from torchqual import Lossy
from torchqual import Qualification
from torchqual import Variant
from torchqual import aoti
from torchqual import inductor

def traced(model, example):
    return torch.compile(model, backend="eager")

def off_by(amount):
    def build(model, example):
        compiled = traced(model, example)
        return lambda x: compiled(x) + amount
    return build

def logged(name, build):
    def logging(model, example):
        with open("builds.log", "a") as log:
            print(name, file=log)
        return build(model, example)
    return logging

class Net(Qualification):
    def model(self, device):
        return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).to(device).eval()

    def inputs(self, device):
        return [torch.randn(8, 16, device=device) for _ in range(2)]
"""


@dataclass
class Ran:
    status: int
    output: str
    folder: Path

    @property
    def report(self):
        return read_report(self.folder)

    @property
    def verdicts(self):
        return {result["variant"]: result["verdict"] for result in self.report["results"]}

    def result(self, variant):
        return next(result for result in self.report["results"] if result["variant"] == variant)

    def check(self, variant, name):
        return next(check for check in self.result(variant)["checks"] if check["name"] == name)


def write(folder, source):
    (folder / "test_model.py").write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")


def command(*args):
    plugin = "-ptorchqual.plugin"  # a checkout that is only on PYTHONPATH has no entry point
    return [sys.executable, "-m", "pytest", plugin, "--qualify-device=cpu", "--qualify-jobs=2", *map(str, args)]


def qualify(folder, *args, report="report", env=None):
    """For runs that several tests share, which the function-scoped `pytester` cannot give."""
    done = subprocess.run(
        command(f"--qualify-report={report}", *args), cwd=folder, env=env, capture_output=True, text=True, timeout=900
    )
    print(done.stdout, done.stderr)
    return Ran(done.returncode, done.stdout + done.stderr, folder / report)
