import re
import shlex

import pytest
import torch
from hypothesis import strategies as st
from projects import UNTIMED, qualify, write
from torch import nn
from torch.export import Dim
from trials import declare, planted, said, swept, traced

from torchqual import Sweep, aoti, inductor
from torchqual._util.errors import DeclarationError

ROWS = {"sizes": {"rows": (1, 200)}, "axes": {0: {0: "rows"}}}


def wrong_if(condition):
    return planted(lambda f, x: f(x) + 0.1 * bool(condition(x)))


def test_a_sweep_tries_the_ends_and_an_odd_size_and_is_seeded():
    kind = declare(sweep=Sweep(**ROWS, examples=6))
    result = swept(kind, traced)
    assert said(result) == ""
    assert result.tried[:3] == ["rows=101", "rows=1", "rows=200"]
    assert len(result.tried) == 6
    assert swept(kind, traced).tried == result.tried


def test_a_failure_shrinks_to_its_smallest_input():
    result = swept(declare(sweep=Sweep(**ROWS)), wrong_if(lambda x: len(x) > 36))
    assert "the smallest failing input is rows=37: " in said(result)
    assert result.failing[0][0].shape == (37, 16)


@pytest.mark.parametrize(
    ("sweep", "condition", "where"),
    [
        (Sweep(layouts=["contiguous", "transposed"]), lambda x: not x.is_contiguous(), "layout=transposed"),
        (Sweep(layouts=["strided"]), lambda x: x.storage_offset(), "layout=strided"),
        (Sweep(values=(-50, 50)), lambda x: x.max() == 50, "values=draw"),
        (Sweep(sizes={"n": [2, 4, 9]}, make=lambda device, n: torch.randn(n, 16)), lambda x: len(x) == 9, "n=9"),
        (Sweep(strategy=st.integers(1, 99).map(lambda n: torch.ones(n, 16))), lambda x: len(x) > 20, "[21, 16]"),
    ],
)
def test_each_kind_of_sweep_finds_its_fault(sweep, condition, where):
    assert said(swept(declare(sweep=sweep), traced)) == ""
    assert where in said(swept(declare(sweep=sweep), wrong_if(condition)))


def test_the_recompile_budget_ends_a_sweep():
    result = swept(declare(sweep=Sweep(**ROWS, recompiles=2)), inductor(backend="eager", dynamic=False))
    assert said(result) == ""
    assert len(result.tried) == 2
    assert "recompiles were spent" in result.notes[0]


def test_inputs_that_eager_refuses_prove_nothing():
    result = swept(declare(sweep=Sweep(sizes={"width": (1, 3)}, axes={0: {1: "width"}})), traced)
    assert "incomplete sweep sweep: eager took none" in said(result)


class Recurrent(nn.Module):
    total = 0

    def forward(self, x):
        self.total = self.total + x.mean()
        return x + self.total


def test_a_stateful_model_needs_a_reset():
    assert "define `reset(self, model)`" in said(swept(declare(Recurrent, sweep=Sweep(**ROWS)), traced))
    kind = declare(Recurrent, sweep=Sweep(**ROWS, examples=3), reset=lambda self, model: setattr(model, "total", 0))
    assert said(swept(kind, traced)) == ""


def test_a_packages_ranges_are_swept_without_a_declaration():
    result = swept(declare(), aoti(({0: Dim("rows", min=3, max=21)},)))
    assert said(result) == ""
    assert [label.rpartition("=")[2] for label in result.tried[:3]] == ["13", "3", "21"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give sizes, layouts or values"),
        ({"sizes": {"n": (1, 3)}}, "`sizes` has"),
        ({"sizes": {"n": (3, 1)}, "axes": {0: {0: "n"}}}, "not empty"),
        ({"layouts": ["diagonal"]}, "`layouts` takes names"),
        ({"values": (1, 0)}, "least, greatest"),
    ],
)
def test_a_wrong_sweep_is_refused(arguments, message):
    with pytest.raises(DeclarationError, match=message):
        Sweep(**arguments)


@pytest.mark.slow
def test_the_printed_command_replays_a_failure(tmp_path):
    write(
        tmp_path,
        """
        from torchqual import Sweep

        def wrong_when_long(model, example):
            compiled = traced(model, example)
            return lambda x: compiled(x) + (len(x) >= 12)

        class Swept(Net):
            variants = {"it's wrong": wrong_when_long}
            sweep = Sweep(sizes={"rows": (1, 40)}, axes={0: {0: "rows"}})
        """,
    )
    first = qualify(tmp_path, *UNTIMED)
    printed = shlex.split(re.search(r"replay it with: (.*)", first.output)[1])
    assert printed[0] == "pytest"
    again = qualify(tmp_path, *printed[1:], *UNTIMED, report="again")
    assert again.verdicts == {"it's wrong": "failed"}
    assert "the smallest failing input is rows=12" in first.result("it's wrong")["reason"]
    assert again.result("it's wrong")["reason"] == first.result("it's wrong")["reason"]
