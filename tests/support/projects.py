"""A user's project in a folder of its own, and real pytest runs of it."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from torchqual.report.serialise import read_report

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
        return {result.variant: result.verdict for result in self.report.results}

    def result(self, variant):
        return next(result for result in self.report.results if result.variant == variant)

    def check(self, variant, name):
        return next(check for check in self.result(variant).checks if check.name == name)

    def findings(self, variant):
        return [finding for check in self.result(variant).checks for finding in check.findings]

    def kinds(self, variant):
        """Of the findings, by the check that shows them."""
        checks = self.result(variant).checks
        return {check.name: {finding.kind for finding in check.findings} for check in checks if check.findings}

    def caveats(self, variant):
        return {caveat.kind for caveat in self.result(variant).caveats}


def write(folder, source):
    (folder / "test_model.py").write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")


def command(*args):
    plugin = "-ptorchqual.plugin"  # a checkout that is only on PYTHONPATH has no entry point
    return [sys.executable, "-m", "pytest", plugin, "--qualify-device=cpu", "--qualify-jobs=2", *map(str, args)]


def qualify(folder, *args, report="report", env=None, children=False):
    """A real pytest run, forked from a process that has imported torch. `env` adds variables.

    Its phases run in that same process, one at a time, unless a crash, a restart or an overlap calls for `children`.
    """
    arguments = command(
        *([] if children else ["--qualify-jobs=1"]), *([f"--qualify-report={report}"] if report else []), *args
    )
    status, output = forked(_pytest, arguments[3:], children, cwd=folder, env=env)
    return Ran(status, output, folder / (report or "reports/latest"))


def qualify_afresh(folder, *args, report="report", env=None):
    """In a new interpreter, for what is decided on import, and for CUDA, which does not survive a fork."""
    arguments, environment = command(f"--qualify-report={report}", *args), os.environ | (env or {})
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    print(done.stdout, done.stderr)
    return Ran(done.returncode, done.stdout + done.stderr, folder / report)


def forked(function, *args, cwd, env=None):
    """The exit status that `function(*args)` returns in a process of its own, and its output."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    with tempfile.NamedTemporaryFile("r") as log:
        process = context.Process(target=_main, args=(function, args, cwd, os.environ | (env or {}), log.name))
        with pytest.MonkeyPatch.context() as patch:  # Python does not hand its path to the server
            patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
            process.start()
        process.join(900)
        process.kill()
        print(output := log.read())
    return process.exitcode, output


def _main(function, args, cwd, environment, log):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(int(function(*args)))


class _InProcess:
    def pytest_configure(self, config):
        from torchqual.execute.executors import InProcessExecutor
        from torchqual.plugin.run import EXECUTOR

        config.stash[EXECUTOR] = InProcessExecutor()


def _pytest(arguments, children):
    quiet = ["-Wignore::pytest.PytestAssertRewriteWarning", "-pno:hypothesispytest"]
    return pytest.main([*quiet, *arguments], plugins=[] if children else [_InProcess()])
