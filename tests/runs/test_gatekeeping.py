"""Ways in which a run could look green, or give something away, although no model is at fault."""

import os
import shutil
from contextlib import closing

import pytest
import torch
from projects import UNTIMED, forked, qualify, write

from torchqual.cli import main
from torchqual.report.folder import ReportFolder
from torchqual.report.secrets import Secrets
from torchqual.report.serialise import read_report
from torchqual.report.verdict import assemble, new_run

GOOD = "class Good(Net):\n    variants = {'good': inductor(backend='eager')}\n"


@pytest.fixture(scope="module")
def green(tmp_path_factory):
    folder = tmp_path_factory.mktemp("green")
    write(folder, GOOD)
    (folder / "test_other.py").write_text("def test_it(): pass")
    assert qualify(folder, *UNTIMED, report=None).status == 0
    return folder


@pytest.fixture
def project(green, tmp_path):
    """After a green run."""
    return shutil.copytree(green, tmp_path / "project")


def plain_pytest(folder, *args):
    """Without any option of ours."""
    return forked(pytest.main, ["-ptorchqual.plugin", *args], cwd=folder)[0]


def verdict(project):
    return read_report(project / "reports/latest").verdict


@pytest.mark.parametrize(
    "body",
    [
        "def test_error(self, compiled): pass",
        "test_finite = None",
        "def __init__(self): pass",
        "gradient = True",
        "bound = Bounds(max=0)",
        "variants = None\n    variant = {'v': traced}",
    ],
)
def test_a_class_that_would_prove_less_than_it_seems_is_an_error(tmp_path, body):
    write(tmp_path, f"{GOOD}\nclass Other(Good):\n    {body}")
    ran = qualify(tmp_path, *UNTIMED)
    assert (ran.status, ran.report.verdict) == (2, "incomplete")
    assert ran.report.reasons[0].startswith("test_model.py::Other ")


def test_skipped_deselected_and_renamed_checks(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\npython_functions = check_*")
    (tmp_path / "conftest.py").write_text(
        """
import pytest

def pytest_collection_modifyitems(items):
    for item in items:
        if "skipped" in item.name and "test_error" in item.name:
            item.add_marker(pytest.mark.skip)
    items[:] = [item for item in items if not ("left_out" in item.name and "test_error" in item.name)]
"""
    )
    write(
        tmp_path,
        """
        class Checked(Net):
            targets, BOUNDS = ["cat", "dog"], Bounds(max=1)
            variants = dict.fromkeys(("good", "skipped", "left_out"), traced)
            variants |= dict.fromkeys(("wrong", "left_out_wrong"), off_by(1))
        """,
    )
    ran = qualify(tmp_path, *UNTIMED)
    assert ran.verdicts == {
        "good": "qualified",
        "wrong": "failed",
        "skipped": "incomplete",
        "left_out": "qualified",
        "left_out_wrong": "failed",
    }
    assert ran.kinds("wrong") == {"error": {"values"}}
    assert [name for name in ("good", "left_out") if "check_deselected" in ran.caveats(name)] == ["left_out"]


def test_strict_admits_no_caveat_about_accuracy(tmp_path):
    write(tmp_path, GOOD + "class Blind(Net):\n    variants = {'blind': traced}\n    def golden(self, device): pass")
    lenient, strict = qualify(tmp_path, *UNTIMED), qualify(tmp_path, *UNTIMED, "--qualify-strict", report="strict")
    assert (lenient.status, "no_golden" in lenient.caveats("blind"), lenient.caveats("good")) == (
        0,
        True,
        {"other_backend"},
    )
    assert (strict.status, strict.verdicts) == (1, {"good": "qualified", "blind": "incomplete"})
    assert qualify(tmp_path, *UNTIMED, "--qualify-strict", "--qualify-allow=no_golden", report="allowed").status == 0
    assert "no_golden" in lenient.output
    assert "no_golden" in (lenient.folder / "qualification.html").read_text()


@pytest.mark.parametrize(
    ("file", "source", "args"),
    [
        ("unused.py", "", ["--no-such-option"]),
        ("unused.py", "", ["--qualify-jobs=0"]),
        ("unused.py", "", ["--qualify-device=tpu"]),
        ("unused.py", "", ["test_mistyped.py"]),
        ("conftest.py", "raise KeyboardInterrupt", []),
        ("conftest.py", "import no_such_module", []),
        ("test_model.py", "raise KeyboardInterrupt", []),
        ("test_model.py", "import os; os.kill(os.getpid(), 9)", []),
        ("test_model.py", "import pytest; pytest.importorskip('no_such_module')", []),
    ],
)
def test_an_earlier_green_report_does_not_survive_a_run_that_ends_early(project, file, source, args):
    (project / file).write_text(source)
    plain_pytest(project, *args)
    assert not (project / "reports/latest/qualification.json").exists() or verdict(project) == "incomplete"
    assert not any("may ship" in page.read_text() for page in project.glob("reports/latest/q*.html"))


@pytest.mark.parametrize(
    "args",
    [["test_other.py"], ["-k", "test_it"], ["--ignore=test_model.py"], ["--collect-only"], ["--help"], ["--markers"]],
)
def test_it_survives_a_run_that_is_about_something_else(project, args):
    before = {file.name: file.read_bytes() for file in (project / "reports/latest").iterdir()}
    assert plain_pytest(project, *args) == 0
    assert {file.name: file.read_bytes() for file in (project / "reports/latest").iterdir()} == before


def test_nor_does_it_survive_a_full_disk_or_a_refused_check(project, monkeypatch):
    monkeypatch.chdir(project)
    report = read_report(project / "reports/latest")
    assert main(["report", "reports/latest"]) == 0
    assert read_report(project / "reports/merged") == read_report(project / "reports/latest") == report
    assert main(["check", "models:build"]) == 4
    assert verdict(project) == "incomplete"

    def full(path, data):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    with closing(ReportFolder(project / "reports/merged")) as folder, pytest.raises(OSError, match=os.strerror(28)):
        folder.write(report)
    assert not list(folder.path.iterdir())


@pytest.mark.parametrize(("begun", "files"), [(False, 0), (True, 2)])
def test_an_interruption_while_the_page_is_drawn_leaves_only_this_runs_report(project, monkeypatch, begun, files):
    def interrupted(report):
        raise KeyboardInterrupt

    green = read_report(project / "reports/latest")
    with closing(ReportFolder(project / "reports/latest")) as folder:
        if begun:
            folder.write(assemble([new_run([], ["it has only begun"])], []))
        monkeypatch.setattr("torchqual.report.html.render", interrupted)
        with pytest.raises(KeyboardInterrupt):
            folder.write(green)
    assert len(list(folder.path.iterdir())) == files
    assert not begun or verdict(project) == "incomplete"


def test_overlapping_runs_keep_their_own_reports(project):
    before = read_report(project / "reports/latest")
    with closing(ReportFolder(project / "reports/latest")):
        assert qualify(project, *UNTIMED, report="reports/latest").status == pytest.ExitCode.USAGE_ERROR
        assert qualify(project, *UNTIMED, report=None).status == 0
    (beside,) = project.glob("reports/latest-*")
    assert (read_report(project / "reports/latest"), read_report(beside).verdict) == (before, "qualified")


@pytest.mark.parametrize("baseline", ["reports/latest", "reports/../reports/latest/qualification.json"])
def test_a_runs_own_report_is_no_baseline_and_is_kept(project, baseline):
    before = read_report(project / "reports/latest")
    ran = qualify(project, f"--qualify-baseline={baseline}", report=None)
    assert (ran.status, ran.report) == (pytest.ExitCode.USAGE_ERROR, before)


def test_only_a_pass_replaces_the_package_that_ships(tmp_path):
    write(
        tmp_path,
        """
        def packaged(name, offset):
            def build(model, example):
                inner = aoti(path=f"{name}.pt2")(model, example)
                return lambda x: inner(x) + offset
            return build

        class Shipping(Net):
            variants = {"right": packaged("right", 0), "wrong": packaged("wrong", 1)}
        """,
    )
    for name in ("right", "wrong"):
        (tmp_path / f"{name}.pt2").write_bytes(b"earlier")
    ran = qualify(tmp_path, *UNTIMED)
    assert ran.verdicts == {"right": "qualified", "wrong": "failed"}
    assert (ran.result("right").shipped, ran.result("wrong").shipped) == ([str(tmp_path / "right.pt2")], None)
    assert (tmp_path / "wrong.pt2").read_bytes() == b"earlier"
    with open(ran.result("right").provenance.packages[0].path, "rb") as judged:
        assert (tmp_path / "right.pt2").read_bytes() == judged.read()


def test_no_secret_weight_or_input_reaches_the_reports_folder(tmp_path):
    write(
        tmp_path,
        """
        def telling(model, example):
            raise PermissionError(f"refused {os.environ['MY_API_KEY']} and s3cr3t-of-the-hub")

        class Private(Net):
            variants = {"wrong": off_by(1), "telling": telling}

            def inputs(self, device):
                assert self.options["hf_token"] == "s3cr3t-of-the-hub"
                return super().inputs(device)
        """,
    )
    options = [
        "--qualify-option=hf_token=s3cr3t-of-the-hub",
        "--qualify-option",
        "password=s3cr3t",
        "--qualify-option=rows=5",
    ]
    ran = qualify(tmp_path, *UNTIMED, *options, "--junitxml=report/junit.xml", env={"MY_API_KEY": "s3cr3t-of-the-api"})
    assert ran.verdicts == {"wrong": "failed", "telling": "failed"}
    assert sorted(os.listdir(ran.folder)) == ["junit.xml", "qualification.html", "qualification.json"]
    assert not [file.name for file in ran.folder.iterdir() if "s3cr3t" in file.read_text()]
    assert ran.report.runs[0].options["rows"] == 5
    failures = ran.folder / ran.result("wrong").failure_folder
    assert (failures.stat().st_mode & 0o777, (failures.parent / ".gitignore").read_text()) == (0o700, "*\n")
    tensors = torch.load(failures / "tensors.pt")
    assert torch.allclose(tensors["compiled"]["output"], tensors["eager"]["output"] + 1)


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"apiKey": "k", "auth": {"user": "u"}}, {"apiKey": "[hidden]", "auth": {"user": "[hidden]"}}),
        (
            {"url": "https://me:pw@example.org/x?sig=abc&v=2"},
            {"url": "https://[hidden]@example.org/x?sig=[hidden]&v=2"},
        ),
        ({"HFTOKEN": "a", "dbpassword2": "b"}, {"HFTOKEN": "[hidden]", "dbpassword2": "[hidden]"}),
        ({"hub": "hf_" + "a" * 30}, {"hub": "[hidden]"}),
        ({"batch_tokens": 2000, "tokenizer": "bert", "monkey": "see"},) * 2,
    ],
)
def test_what_counts_as_a_secret(options, shown):
    assert Secrets(options).hide_in(options) == shown
