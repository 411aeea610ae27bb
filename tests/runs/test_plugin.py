"""Collection, verdicts and exit codes, in real pytest runs."""

import json
import subprocess
import sys

import pytest
import torch
from projects import UNTIMED, qualify, write

from torchqual.plugin.environment import describe_environment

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
        "idle step": Variant(traced, lossy=Lossy(lambda model: model, Bounds(max=0.02))),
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
    assert (ran.status, ran.report.verdict) == (1, "failed")
    assert ran.verdicts == {
        "good": "qualified",
        "wrong": "failed",
        "reshaped": "failed",
        "misdeclared": "incomplete",
        "elsewhere": "skipped",
        "lossy": "qualified",
        "too lossy": "failed",
        "idle step": "qualified",
        "own": "failed",
    }


def test_the_terminal_names_each_cause(ran):
    assert "test_model.py::AnyName::test_error[wrong] FAILED" in ran.output
    assert ran.kinds("misdeclared") == {"compiled_code_ran": {"declaration"}}
    for result in ran.report.results:
        assert (result.reason or result.variant).partition("\n")[0] in ran.output


def test_values_that_could_not_be_compared_have_not_held(ran):
    assert [ran.check("reshaped", name).status for name in ("structure", "error")] == ["failed", "not run"]


def test_options_reach_the_children(ran):
    assert ran.result("good").outputs[0].shape == (5, 16)


def test_a_lossy_variant_is_judged_twice(ran):
    assert ran.check("too lossy", "lossy_budget").status == "failed"
    assert ran.check("too lossy", "error").status == "held"
    assert ran.result("lossy").lossy[0].mean > 100 * ran.result("lossy").outputs[0].mean


def test_a_users_own_tests_count(ran):
    assert (ran.check("own", "mine").status, ran.check("own", "mine").description) == ("held", "My own words.")
    assert ran.check("own", "broken").status == "failed"


def test_a_lossy_step_that_changes_nothing_gets_a_caveat(ran):
    assert ["lossy_unchanged" in ran.caveats(name) for name in ("idle step", "lossy")] == [True, False]


def test_settings_reach_the_children_and_one_records_a_reference_ahead(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_configure():\n import torch._dynamo\n torch._dynamo.config.recompile_limit = 64\n"
        " torch.backends.cudnn.enabled = False"
    )
    write(
        tmp_path,
        """
        class First(Net):
            variants = {"first": traced}

            def model(self, device):
                while not os.path.exists("recorders"):
                    time.sleep(0.05)
                pytest.skip("only here to keep pytest's own process busy")

        class Second(First):
            variants = {"second": traced}

        class Configured(Net):
            variants = {"v": off_by(1e-3)}

            def golden(self, device):
                assert (torch._dynamo.config.recompile_limit, torch.backends.cudnn.enabled) == (64, False)
                with open("recorders", "a") as log:
                    print(os.path.basename(sys.argv[-1]), file=log)
                return super().golden(device)
        """,
    )
    ran = qualify(tmp_path, *UNTIMED, "--qualify-jobs=4", children=True)
    assert ran.verdicts == {"v": "failed", "first": "skipped", "second": "skipped"}
    assert (ran.kinds("v"), "no_golden" in ran.caveats("v")) == ({"error": {"values"}}, False)
    assert (tmp_path / "recorders").read_text().split()[0] == "reference.job"


def test_a_known_failure_is_excused_until_it_passes(tmp_path):
    write(
        tmp_path,
        """
        class Known(Net):
            variants = {
                "good": traced,
                "known": Variant(off_by(float(os.environ["OFF"])), known_failure="upstream bug"),
            }
        """,
    )
    excused = qualify(tmp_path, *UNTIMED, env={"OFF": "1"})
    mended = qualify(tmp_path, *UNTIMED, "-k", "[known]", env={"OFF": "0"}, report="mended")
    assert (excused.status, excused.report.verdict, excused.kinds("known")) == (0, "qualified", {"error": {"values"}})
    assert (mended.status, mended.kinds("known")) == (1, {"known_failure": {"known failure"}})


@pytest.mark.skipif(sys.version_info < (3, 11, 9), reason="torch compiles no candidate ahead on this Python")
def test_a_candidate_that_torch_gave_up_waiting_for_gets_a_note(tmp_path):
    write(
        tmp_path,
        """
        from torch._inductor import config

        config.freezing = True  # or a CPU has no candidate to compile

        class Product(Net):
            variants = {"hasty": inductor(options={"max_autotune": True, "precompilation_timeout_seconds": 1})}

            def model(self, device):
                return nn.Linear(16, 16).eval()
        """,
    )
    result = qualify(tmp_path, *UNTIMED, "--qualify-cache=gate").result("hasty")
    assert (result.verdict, any("max-autotune dropped" in note for note in result.notes)) == ("qualified", True)


@pytest.mark.parametrize(
    ("source", "args", "reason"),
    [
        ("class A(Net): variants = {'v': Variant(traced, needs=Hardware('xpu'))}", [], "nothing was proved"),
        ("class A(Net): variants = {'v': traced}", ["-k", "no_such_test"], "nothing was proved"),
        ("class A(Net): variants = {'v': undefined}", [], "could not be collected"),
    ],
)
def test_a_run_that_proves_nothing_is_incomplete_and_replaces_a_green_report(tmp_path, source, args, reason):
    write(tmp_path, source)
    latest = tmp_path / "reports/latest"
    latest.mkdir(parents=True)
    (latest / "qualification.json").write_text(json.dumps({"verdict": "qualified"}))
    ran = qualify(tmp_path, *args, report=None)
    assert (ran.status in (1, 2), ran.report.verdict) == (True, "incomplete")
    assert reason in ran.report.reasons[0]


def test_a_folder_outside_the_project_does_not_cost_it_its_settings(pytester, tmp_path):
    pytester.makeini("[pytest]\ntestpaths = wanted")
    pytester.makepyfile(**{"wanted/test_in": "def test_it(): pass", "test_out": "def test_it(): assert False"})
    result = pytester.runpytest_subprocess("--qualify-cache", tmp_path)
    result.assert_outcomes(passed=1, warnings=0)
    assert f"rootdir: {pytester.path}" in result.outlines


def test_collection_calls_neither_model_nor_inputs(tmp_path):
    write(tmp_path, "class A(Net):\n variants = {'v': traced}\n model = inputs = lambda *_: os.abort()")
    ran = qualify(tmp_path, "--collect-only", "-q")
    collected = [line.split("::")[1:] for line in ran.output.splitlines() if line.startswith("test_model.py::")]
    assert collected[:2] == [["A", "test_compiled_code_ran[v]"], ["A", "test_structure[v]"]]
    assert ({name for name, _ in collected}, ran.folder.exists()) == ({"A"}, False)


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
        return describe_environment(torch.device("cpu"), project, report).uncommitted_changes

    facts = qualify(project, *UNTIMED).report.runs[0].environment
    assert facts.commit
    assert not facts.uncommitted_changes
    assert changed(tmp_path / "outside")
    (project / "report/notes.txt").write_text("edited")
    assert changed(project / "report")
