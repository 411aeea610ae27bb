"""Collection, verdicts and exit codes, in real pytest runs."""

import json
import subprocess

import pytest
import torch
from projects import UNTIMED, qualify, write

from torchqual.execute.environment import describe_environment
from torchqual.report.serialise import read_report

SUITE = """
class AnyName(Net):
    variants = {
        "good": traced,
        "wrong": off_by(1e-3),
        "reshaped": lambda model, example: traced(lambda x: model(x)[None], example),
        "misdeclared": "inductor",
        "elsewhere": Variant(traced, needs=Hardware("cuda")),
        "lossy": Variant(traced, lossy=Lossy(rounded, Bounds(relative_rms=0.05))),
        "too lossy": Variant(traced, lossy=Lossy(rounded, Bounds(relative_rms=1e-5))),
    }

    def inputs(self, device):
        return [torch.randn(self.options["rows"], 16)]

class Own(Net):
    variants = {"own": traced}

    def test_mine(self, eager, compiled):
        "My own words."
        x = torch.ones(1, 16)
        assert compiled is not eager and torch.equal(compiled(x), eager(x))

    def test_broken(self, compiled):
        assert compiled(torch.ones(1, 16)).shape == (2, 16)
"""
ROUNDED = """
def rounded(model):
    return model.bfloat16().float()
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, ROUNDED + SUITE)
    return qualify(folder, *UNTIMED, "-v", "--qualify-option=rows=5")


def test_each_variant_gets_its_own_verdict(ran):
    assert (ran.status, ran.report["verdict"]) == (1, "failed")
    assert ran.verdicts == {
        "good": "qualified",
        "wrong": "failed",
        "reshaped": "failed",
        "misdeclared": "incomplete",
        "elsewhere": "skipped",
        "lossy": "qualified",
        "too lossy": "failed",
        "own": "failed",
    }


def test_the_terminal_names_each_cause(ran):
    for text in (
        "test_model.py::AnyName::test_error[wrong] FAILED",
        "failed AnyName[wrong]: values: call 1, output: ",
        "is 'inductor', which is not callable",
        "needs a cuda device",
        "CPU only",
        "checks deselected: cold_start, restart",
        "torchqual: AnyName[good] build: done",
    ):
        assert text in ran.output


def test_values_that_could_not_be_compared_have_not_held(ran):
    assert [ran.check("reshaped", name)["status"] for name in ("structure", "error")] == ["failed", "not run"]


def test_options_reach_the_children(ran):
    assert ran.result("good")["outputs"][0]["shape"] == [5, 16]


def test_a_lossy_variant_is_judged_twice(ran):
    assert ran.check("too lossy", "lossy_budget")["status"] == "failed"
    assert ran.check("too lossy", "error")["status"] == "held"
    assert ran.result("lossy")["lossy"][0]["mean"] > 100 * ran.result("lossy")["outputs"][0]["mean"]


def test_a_users_own_tests_count(ran):
    assert (ran.check("own", "mine")["status"], ran.check("own", "mine")["description"]) == ("held", "My own words.")
    assert ran.check("own", "broken")["status"] == "failed"


def test_a_failure_leaves_its_tensors(ran):
    tensors = torch.load(ran.folder / ran.result("wrong")["failure_folder"] / "tensors.pt")
    assert torch.allclose(tensors["compiled"]["output"], tensors["eager"]["output"] + 1e-3)


def test_compiler_settings_reach_the_children_and_a_deselected_failure_is_named(pytester):
    pytester.makeconftest("def pytest_configure():\n import torch._dynamo\n torch._dynamo.config.recompile_limit = 64")
    write(
        pytester.path,
        """
        def checking(model, example):
            assert torch._dynamo.config.recompile_limit == 64
            return off_by(1)(model, example)

        class Configured(Net):
            variants = {"v": checking}
        """,
    )
    result = pytester.runpytest_subprocess("-k", "structure")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*a check that was left out would not have held: values: call 1*"])


def test_a_known_failure_is_excused_until_it_passes(pytester):
    write(
        pytester.path,
        """
        class Known(Net):
            variants = {
                "good": traced,
                "known": Variant(off_by(float(os.environ["OFF"])), known_failure="upstream bug"),
            }
        """,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFF", "1")
        excused = pytester.runpytest_subprocess(*UNTIMED)
        patch.setenv("OFF", "0")
        mended = pytester.runpytest_subprocess(*UNTIMED, "-k", "[known]")
    assert (excused.ret, mended.ret) == (0, 1)
    excused.stdout.fnmatch_lines(["known failure Known[[]known[]]: upstream bug"])
    mended.stdout.fnmatch_lines(["*it passes now; remove known_failure*"])


@pytest.mark.parametrize(
    ("source", "args", "reason"),
    [
        ("class A(Net): variants = {'v': Variant(traced, needs=Hardware('xpu'))}", [], "nothing was proved"),
        ("class A(Net): variants = {'v': traced}", ["-k", "no_such_test"], "nothing was proved"),
        ("class A(Net): variants = {'v': undefined}", [], "could not be collected"),
    ],
)
def test_a_run_that_proves_nothing_is_incomplete_and_replaces_a_green_report(pytester, source, args, reason):
    write(pytester.path, source)
    latest = pytester.path / "reports/latest"
    latest.mkdir(parents=True)
    (latest / "qualification.json").write_text(json.dumps({"verdict": "qualified"}))
    assert pytester.runpytest_subprocess(*args).ret in (1, 2)
    assert read_report(latest)["verdict"] == "incomplete"
    assert reason in read_report(latest)["reasons"][0]


def test_a_folder_outside_the_project_does_not_cost_it_its_settings(pytester, tmp_path):
    pytester.makeini("[pytest]\ntestpaths = wanted")
    pytester.makepyfile(**{"wanted/test_in": "def test_it(): pass", "test_out": "def test_it(): assert False"})
    result = pytester.runpytest_subprocess("--qualify-cache", tmp_path)
    result.assert_outcomes(passed=1, warnings=0)
    assert f"rootdir: {pytester.path}" in result.outlines


def test_collection_calls_neither_model_nor_inputs(pytester):
    write(pytester.path, "class A(Net):\n variants = {'v': traced}\n model = inputs = lambda *_: os.abort()")
    result = pytester.runpytest_subprocess("--collect-only", "-q")
    result.stdout.fnmatch_lines(["test_model.py::A::test_structure[[]v[]]"])
    result.stdout.no_fnmatch_line("*::Net::*")
    assert not (pytester.path / "reports").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--qualify-device=cuda:99", "is absent"),
        ("--qualify-device=tpu", "give cpu, cuda or cuda:N"),
        ("--qualify-jobs=0", "1 or more"),
        ("--qualify-timeout=nan", "positive number"),
        ("--qualify-timeout=1.2.3", "positive number"),
        ("--qualify-shard=3/2", "not a shard"),
        ("--qualify-option=size", "not KEY=VALUE"),
        ("--qualify-baseline=none.json", "does not exist"),
        ("--qualify-report=/dev/null/report", "not a folder"),
    ],
)
def test_a_wrong_option_is_a_usage_error(pytester, option, message):
    result = pytester.runpytest(option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_replacing_a_committed_report_is_no_uncommitted_change_but_editing_another_file_is(tmp_path):
    project = tmp_path / "project"
    (project / "report").mkdir(parents=True)
    write(project, "class Small(Net):\n    variants = {'good': traced}")
    for name in ("qualification.json", "qualification.html", "notes.txt"):
        (project / "report" / name).write_text("earlier")
    for command in ("init", "add .", "commit -m first"):
        subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=", *command.split()], cwd=project, check=True)

    def changed(report):
        return describe_environment(torch.device("cpu"), project, report)["uncommitted_changes"]

    facts = qualify(project, *UNTIMED).report["runs"][0]["environment"]
    assert facts["commit"]
    assert not facts["uncommitted_changes"]
    assert changed(tmp_path / "outside")
    (project / "report/notes.txt").write_text("edited")
    assert changed(project / "report")
