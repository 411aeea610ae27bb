"""The merge gate: each kind of regression is planted in a real run."""

import json
import shutil

import pytest
from msgspec.structs import replace
from projects import UNTIMED, qualify, write

from torchqual._util.errors import ReportError
from torchqual.cli import main
from torchqual.findings import Basis, Status
from torchqual.report import baseline
from torchqual.report.measured import Span
from torchqual.report.model import Verdict
from torchqual.report.serialise import read_report, to_json

SUITE = """
AFTER = os.path.exists("after")
from torchqual import Sweep
from torchqual.explain import figures

figures.MOST_OUTPUTS = 1

def changed(change):
    def build(model, example):
        compiled = traced(model, example)
        return (lambda x: change(compiled, x)) if AFTER else compiled
    return build

def breaking(model, example):
    def forward(x):
        x = x.clone()
        if AFTER:
            torch._dynamo.graph_break()
        return model(x)
    return traced(forward, example)

class Gated(Net):
    variants = {
        "same": traced,
        "loosened": Variant(traced, bounds=Bounds(mean=0.1 if AFTER else 0.01)),
        "crept": changed(lambda f, x: f(x) * (1 + 5e-7)),
        "breaks": breaking,
        "slower": changed(lambda f, x: (time.sleep(0.02), f(x))[1]),
    } | ({} if AFTER else {"gone": Variant(traced, needs=Hardware("cuda"))})

class Narrowed(Net):
    variants = {"narrowed": traced}
    sweep = Sweep(sizes={"rows": (1, 4 if AFTER else 9)}, axes={0: {0: "rows"}}, examples=1)

class Many(Net):
    variants = {"many": changed(lambda f, x: f(x) * (1 + 5e-7 * (x[0, 0] == 0)))}

    def inputs(self, device):
        return [*torch.randn(11, 8, 16), torch.randn(8, 16).index_fill(1, torch.tensor(0), 0)]

class Lessened(Net):
    variants = {"lessened": traced}
    if not AFTER:
        def test_mine(self, eager):
            assert not eager.training
"""
SELECTED = ("-k", "not start and not latency or slower")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, SUITE)
    before = qualify(folder, *SELECTED, report="before")
    (folder / "after").touch()
    return before, qualify(folder, *SELECTED, "--qualify-baseline=before/qualification.json", report="later")


def regressions(old, new):
    return [change.kind for change in baseline.diff(old, new) if change.regression]


def test_an_unchanged_variant_passes(runs):
    before, after = runs
    assert (before.status, after.status) == (0, 1)
    assert (after.verdicts["same"], after.result("same").changes) == ("qualified", [])


@pytest.mark.parametrize(
    ("variant", "topic"),
    [
        ("loosened", "limit"),
        ("crept", "error"),
        ("many", "error"),
        ("breaks", "graphs"),
        ("slower", "speed"),
        ("narrowed", "range"),
        ("lessened", "vanished"),
    ],
)
def test_each_regression_fails_the_baseline_check_alone(runs, variant, topic):
    worse = [change for change in runs[1].result(variant).changes if change.regression]
    assert (runs[1].kinds(variant), {change.kind for change in worse}) == ({"baseline": {"baseline"}}, {topic})
    assert worse[0].text in (runs[1].folder / "qualification.html").read_text()


def test_that_error_crept_up_in_an_output_whose_details_the_baseline_does_not_hold(runs):
    before = runs[0].result("many")
    assert 12 in {error.call for error in before.other_errors} - {output.call for output in before.outputs}


def test_a_vanished_variant_fails(runs):
    (reason,) = runs[1].report.reasons
    assert "test_model.py::Gated[gone]" in reason


def test_timings_from_other_hardware_are_not_compared(runs):
    old, new = runs[0].report, runs[1].report
    old.runs[0].environment.device_name = "another processor"
    assert [change.regression for change in baseline.diff(old, new) if change.kind == "speed"] == [False]


def test_a_class_that_moved_to_another_file_is_followed(runs, tmp_path):
    path = tmp_path / "moved.json"
    path.write_text((runs[1].folder / "qualification.json").read_text().replace("test_model.py", "other/test_moved.py"))
    assert regressions(runs[0].report, read_report(path)) == regressions(runs[0].report, runs[1].report)


def ranging(least, greatest):
    return {"package, x.shape[0]": Span(least=least, greatest=greatest)}


@pytest.mark.parametrize(
    ("was", "now", "topic"),
    [
        ({}, lambda result: setattr(result.checks[3], "status", Status.SKIPPED), "vanished"),
        ({"output_paths": ["output", "output.depth"]}, lambda result: None, "vanished"),
        ({"calls": 3}, lambda result: None, "vanished"),
        ({}, lambda result: setattr(result, "verdict", Verdict.SKIPPED), "vanished"),
        ({}, lambda result: setattr(result, "known_failure", "why"), "limit"),
        ({}, lambda result: setattr(result.declared, "reuses_outputs", True), "limit"),
        ({}, lambda result: setattr(result.other_errors[0], "basis", Basis.DIRECT), "limit"),
        ({"ranges": ranging(2, 64)}, lambda result: None, "range"),
        ({"ranges": ranging(2, 64)}, lambda result: result.ranges.update(ranging(2, 32)), "range"),
        ({"ranges": ranging(2, 64)}, lambda result: result.ranges.update(ranging(1, None)), None),
    ],
)
def test_the_other_regressions(runs, was, now, topic):
    old, new = runs[0].report, runs[0].report
    old.results[0] = replace(old.results[0], **was)
    now(new.results[0])
    assert regressions(old, new) == ([topic] if topic else [])


def test_a_baseline_that_measured_nothing_is_refused(runs, pytester):
    path = pytester.makefile(".json", to_json(replace(runs[0].report, results=[])))
    assert pytester.runpytest(f"--qualify-baseline={path}").ret == pytest.ExitCode.USAGE_ERROR


def test_diff_lists_the_same_regressions(runs, capsys):
    before, after = (str(ran.folder) for ran in runs)
    assert main(["diff", before, before]) == 0
    assert main(["diff", before, after]) == 1
    listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("regression")]
    assert len(listed) == len(regressions(runs[0].report, runs[1].report)) > 7


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[" * 100_000, "not readable JSON"),
        (lambda text: json.dumps({"benchmarks": []}), "not a torchqual report"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade torchqual"),
        (lambda text: text.replace('"checks"', '"cheques"'), "not a whole torchqual report"),
    ],
)
def test_a_bad_baseline_is_refused_by_cause(runs, tmp_path, spoil, message):
    path = tmp_path / "baseline.json"
    path.write_text(spoil((runs[0].folder / "qualification.json").read_text()))
    with pytest.raises(ReportError, match=message):
        read_report(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_saved_by_another_tool_reads_the_same(runs, tmp_path, encoding):
    path = tmp_path / "baseline.json"
    path.write_text((runs[0].folder / "qualification.json").read_text(), encoding, newline="\r\n")
    assert read_report(path) == runs[0].report


def test_an_unchanged_compile_passes_its_own_baseline_again_and_again(tmp_path):
    write(tmp_path, "class Steady(Net): variants = {'jit': inductor(), 'packaged': aoti()}")
    shutil.copy(qualify(tmp_path, *UNTIMED).folder / "qualification.json", tmp_path / "baseline.json")
    assert [qualify(tmp_path, *UNTIMED, "--qualify-baseline=baseline.json").status for _ in range(2)] == [0, 0]
