"""The merge gate: each kind of regression is planted in a real run."""

import json
import shutil

import pytest
from projects import qualify, write

from torchqual._util.errors import ReportError
from torchqual.cli import main
from torchqual.report import baseline
from torchqual.report.serialise import read_report

SUITE = """
AFTER = os.path.exists("after")
QUICK = inductor(backend="eager")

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


def test_an_unchanged_variant_passes(runs):
    before, after = runs
    assert (before.status, after.status) == (0, 1)
    assert (after.verdicts["same"], after.result("same")["changes"]) == ("qualified", [])


@pytest.mark.parametrize(
    ("variant", "text"),
    [
        ("loosened", "bounds.mean was loosened from 0.01 to 0.1"),
        ("crept", "error has crept up in call"),
        ("breaks", "graph breaks: 1, was 0"),
        ("slower", "the speed-up has fallen by more than the noise"),
        ("lessened", "the check mine has vanished"),
    ],
)
def test_each_regression_fails_the_baseline_check_alone(runs, variant, text):
    result = runs[1].result(variant)
    assert [check["name"] for check in result["checks"] if check["status"] == "failed"] == ["baseline"]
    assert text in result["reason"]
    assert text in (runs[1].folder / "qualification.html").read_text()


def test_a_vanished_variant_fails(runs):
    assert runs[1].report["reasons"] == ["baseline: test_model.py::Gated[gone] has vanished"]


def test_timings_from_other_hardware_are_not_compared(runs):
    old, new = runs[0].report, runs[1].report
    old["runs"][0]["environment"]["device_name"] = "another processor"
    changes = [change for change in baseline.diff(old, new) if "[slower]" in change[1] and "is failed" not in change[1]]
    assert [(worse, "were not compared" in text) for worse, text in changes] == [(False, True)]


def test_a_class_that_moved_to_another_file_is_followed(runs):
    moved = json.loads(json.dumps(runs[1].report).replace("test_model.py", "other/test_moved.py"))
    changes = [(worse, text.partition("::")[2]) for worse, text in baseline.diff(runs[0].report, moved)]
    assert changes == [(worse, text.partition("::")[2]) for worse, text in baseline.diff(*(r.report for r in runs))]


def test_a_check_that_is_now_skipped_has_vanished(runs):
    new = runs[0].report
    new["results"][0]["checks"][3]["status"] = "skipped"
    assert baseline.diff(runs[0].report, new) == [
        (True, "test_model.py::Gated[same]: the check error held, and is now skipped")
    ]


def test_an_output_that_is_no_longer_returned_has_vanished(runs):
    old = runs[0].report
    old["results"][0]["output_paths"].append("output.depth")
    assert baseline.diff(old, runs[0].report) == [
        (True, "test_model.py::Gated[same]: outputs have vanished: output.depth")
    ]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda result: result.update(calls=1), "inputs have vanished"),
        (lambda result: result.update(verdict="skipped"), "was qualified, and is now skipped"),
        (lambda result: result.update(known_failure="why"), "known_failure was loosened"),
        (lambda result: result["declared"].update(reuses_outputs=True), "reuses_outputs was loosened"),
        (lambda result: result["outputs"][0]["limits"][0].update(basis="direct"), "the check was loosened"),
    ],
)
def test_the_other_regressions(runs, change, text):
    new = runs[0].report
    change(new["results"][0])
    ((worse, found),) = baseline.diff(runs[0].report, new)
    assert worse
    assert text in found


def test_a_baseline_that_measured_nothing_is_refused(runs, pytester):
    path = pytester.makefile(".json", json.dumps(runs[0].report | {"results": []}))
    assert "measured nothing" in pytester.runpytest(f"--qualify-baseline={path}").stderr.str()


def test_diff_lists_the_same_regressions(runs, capsys):
    before, after = (str(ran.folder) for ran in runs)
    assert main(["diff", before, before]) == 0
    assert main(["diff", before, after]) == 1
    output = capsys.readouterr().out
    assert "regression  test_model.py::Gated[gone] has vanished" in output
    assert "regression  test_model.py::Gated[breaks]: graph breaks: 1, was 0" in output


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


def test_an_unchanged_run_passes_its_own_baseline_five_times(tmp_path):
    write(tmp_path, "class Steady(Net): variants = {'jit': inductor(), 'packaged': aoti()}")
    shutil.copy(qualify(tmp_path).folder / "qualification.json", tmp_path / "baseline.json")
    assert [qualify(tmp_path, "--qualify-baseline=baseline.json").status for _ in range(5)] == [0] * 5
