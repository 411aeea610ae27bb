import collections
import shlex

import pytest
import torch
from hypothesis import strategies as st
from projects import UNTIMED, qualify, write
from torch import nn
from torch.export import Dim
from trials import declare, first, kinds, planted, swept, traced

from torchqual import Bounds, Lossy, Sweep, Variant, aoti, inductor
from torchqual._util.errors import DeclarationError

ROWS = {"sizes": {"rows": (1, 200)}, "axes": {0: {0: "rows"}}}
FEW = Sweep(sizes={"rows": [1, 5]}, axes={0: {0: "rows"}})
ANY_ROWS = st.integers(1, 200).map(lambda rows: torch.ones(rows, 16))


def wrong_if(condition):
    return planted(lambda f, x: f(x) + 0.1 * bool(condition(x)))


def test_a_sweep_tries_the_ends_and_an_odd_size_and_is_seeded():
    declared = declare(sweep=Sweep(**ROWS, examples=6))
    found, sweeping = swept(declared, traced)
    assert (found.findings, found.completed) == ([], {"sweep"})
    assert sweeping.tried[:3] == ["rows=101", "rows=1", "rows=200"]
    assert (len(sweeping.tried), "rows=128" in sweeping.tried) == (6, True)
    assert swept(declared, traced)[1].tried == sweeping.tried


def test_a_failure_shrinks_to_its_smallest_input():
    found, sweeping = swept(declare(sweep=Sweep(**ROWS)), wrong_if(lambda x: len(x) > 36))
    assert first(found, "check", "kind", "point") == ("sweep", "values", "rows=37")
    assert sweeping.failing[0][0].shape == (37, 16)


@pytest.mark.parametrize(
    ("sweep", "condition", "where"),
    [
        (Sweep(layouts=["contiguous", "transposed"]), lambda x: not x.is_contiguous(), "layout=transposed"),
        (Sweep(layouts=["strided"]), lambda x: x.storage_offset(), "layout=strided"),
        (Sweep(values=(-50, 50)), lambda x: x.min() == -50, "values=draw"),
        (Sweep(sizes={"n": [2, 4, 9]}, make=lambda device, n: torch.randn(n, 16)), lambda x: len(x) == 9, "n=9"),
        (Sweep(strategy=st.integers(1, 99).map(lambda n: torch.ones(n, 16))), lambda x: len(x) > 20, "[21, 16]"),
    ],
)
def test_each_kind_of_sweep_finds_its_fault(sweep, condition, where):
    assert not swept(declare(sweep=sweep), traced)[0].findings
    assert where in swept(declare(sweep=sweep), wrong_if(condition))[0].findings[0].point


def test_the_recompile_budget_ends_a_sweep():
    found, sweeping = swept(declare(sweep=Sweep(**ROWS, recompiles=2)), inductor(backend="eager", dynamic=False))
    assert (found.findings, len(sweeping.tried), len(found.notes)) == ([], 2, 1)


def test_inputs_that_eager_refuses_prove_nothing():
    found, _ = swept(declare(sweep=Sweep(sizes={"width": (1, 3)}, axes={0: {1: "width"}})), traced)
    assert first(found, "kind", "status") == ("nothing compared", "incomplete")


def test_an_exception_of_ours_is_not_taken_for_a_refusal(monkeypatch):
    from torchqual.record import observe

    def broken(outputs, others):
        if len(outputs["output"]) == 1:
            raise KeyError("ours")
        return {}

    monkeypatch.setattr(observe, "aliases", broken)
    with pytest.raises(KeyError, match="ours"):
        swept(declare(sweep=Sweep(**ROWS)), traced)


def test_a_swept_shape_is_judged_in_its_steady_state():
    calls = collections.Counter()
    found, _ = swept(declare(sweep=FEW), wrong_if(lambda x: calls.update([len(x)]) or (len(x) == 5 and calls[5] > 2)))
    assert first(found, "point", "repeat") == ("rows=5", 2)


def normalised(x):
    return x / x.norm(dim=-1, keepdim=True).clamp_min(1e-6)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (
            lambda f, x: f(x) * (x.abs().amax(-1, keepdim=True) / x.abs().amax(-1, keepdim=True)),
            ("non-finite", "zero rows"),
        ),
        (lambda f, x: f(x) + (not x.any()), ("values", "zeros")),
        (lambda f, x: f(x) + bool((x == 1).all()), ("values", "constant")),
    ],
)
def test_zero_rows_and_constants_are_tried_unasked(fault, expected):
    declared = declare(lambda: normalised, sweep=FEW)
    assert not swept(declared, traced)[0].findings
    assert first(swept(declared, planted(fault))[0], "kind", "point") == (expected[0], f"values={expected[1]}")


def test_they_are_passed_by_where_eager_is_not_finite_or_breaks_a_tie():
    found, sweeping = swept(declare(lambda: lambda x: x / x.norm(dim=-1, keepdim=True), sweep=FEW), traced)
    assert (found.findings, sweeping.filled) == ([], ["values=constant"])
    last_of_a_tie = planted(lambda f, x: 15 - f(x.flip(-1)))
    assert not swept(declare(lambda: lambda x: x.argmax(-1), sweep=FEW), last_of_a_tie)[0].findings


@pytest.mark.parametrize(("reach", "expected"), [(1, set()), (8, {("sweep", "values")})])
def test_the_lossy_budget_holds_across_the_sweep(reach, expected):
    def saturating(model):
        model.register_forward_pre_hook(lambda _, args: (args[0].clamp(-1, 1),))
        return model

    declared = declare(inputs=lambda: [torch.rand(8, 16)], sweep=Sweep(values=(-reach, reach), examples=3))
    assert kinds(swept(declared, Variant(traced, lossy=Lossy(saturating, Bounds(max=0.02))))[0]) == expected


@pytest.mark.parametrize(
    "space",
    [lambda seed: Sweep(**ROWS, seed=seed), lambda seed: Sweep(strategy=ANY_ROWS, seed=seed)],
    ids=["sizes", "strategy"],
)
def test_the_failing_input_is_tried_again_whatever_is_drawn_next(space, tmp_path):
    def rows(seed, condition):
        failing = swept(declare(sweep=space(seed)), wrong_if(condition), memory=tmp_path)[1].failing
        return failing and len(failing[0][0])

    assert rows(0, lambda x: len(x) > 56) == 57
    assert rows(1, lambda x: len(x) == 57) == 57
    assert rows(1, lambda x: False) is None
    assert not list(tmp_path.iterdir())


class Recurrent(nn.Module):
    total = 0

    def forward(self, x):
        self.total = self.total + x.mean()
        return x + self.total


def test_a_stateful_model_needs_a_reset():
    found, _ = swept(declare(Recurrent, sweep=FEW), traced)
    assert first(found, "kind", "status") == ("nothing compared", "incomplete")
    declared = declare(Recurrent, sweep=FEW, reset=lambda self, model: setattr(model, "total", 0))
    assert not swept(declared, traced)[0].findings


def test_running_statistics_raise_no_alarm_in_a_sweep():
    space = Sweep(sizes={"rows": [2, 5]}, axes={0: {0: "rows"}})
    assert not swept(declare(lambda: nn.BatchNorm1d(16), sweep=space), inductor(backend="eager"))[0].findings


def test_a_packages_ranges_are_swept_without_a_declaration():
    found, sweeping = swept(declare(), aoti(({0: Dim("rows", min=3, max=21)},)))
    assert not found.findings
    assert [label.rpartition("=")[2] for label in sweeping.tried[:3]] == ["13", "3", "21"]
    assert [(span.least, span.greatest) for span in sweeping.trial.artifacts[0].ranges.values()] == [(3, 21)]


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
    before = qualify(tmp_path, *UNTIMED)
    printed = shlex.split(before.result("it's wrong").rerun)
    assert (printed[0], shlex.join(printed) in before.output) == ("pytest", True)
    again = qualify(tmp_path, *printed[1:], *UNTIMED, report="again")
    assert [finding.point for finding in before.findings("it's wrong")] == ["rows=12"]
    assert again.findings("it's wrong") == before.findings("it's wrong")
